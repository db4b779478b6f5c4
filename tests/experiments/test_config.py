"""What is refused before any work, and how good input is read."""

import codecs
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hydra
import pytest
import tiny
import yaml
from command_line import alloclab, environment
from in_process import alloclab_here
from omegaconf import OmegaConf
from rehearsing import fill

from alloclab.devices import discover
from alloclab.devices.units import GIB
from alloclab.experiments.config.compose import compose_all
from alloclab.trials.errors import BadInput
from alloclab.trials.keys import Keys, card_size_notes

SMOL = "model=smollm2_135m"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chunk=0", "chunk must be a whole number from 1"),
        ("chunk=abc", "chunk must be a whole number from 1"),
        ("chunk_size=1.5", "chunk_size must be a whole number"),
        ("chunk=4096 chunk_size=128", "one key with two values"),
        ("utilization=7", "utilization must be a number above 0 and at most 1"),
        ("utilization=nan", "utilization must be"),
        ("utilization=0.001", "the context takes 371 MiB"),
        ("budget=25GiB", "budget must be a size from 373 MiB to 23.57 GiB"),
        ("budget=24", "budget=24 needs a unit, such as 24GiB"),
        ("budget=0.5", "needs a unit"),
        ("device.memory=24576", "needs a unit"),
        ("budget=20GiB utilization=0.5", "give only one"),
        ("num_gpu_blocks=-1", "num_gpu_blocks must be auto, or"),
        ("num_kv_buffers=0", "num_kv_buffers must be"),
        ("dtype=int8", "dtype must be one of bfloat16, float16, float32"),
        ("tokens=99999999999", "tokens must be a whole number from 1 to 16777216"),
        ("allocator=jemalloc", "allocator must be one of arena, async, caching"),
        ("allocator.max_split_size_mb=8", "allocator.max_split_size_mb must be"),
        ("allocator=rmm allocator.max_split_size_mb=64", "unknown key allocator.max_split_size_mb"),
        ("allocator=planned allocator.plan=nothing.zip", "allocator.plan: nothing.zip is not"),
        ("chunks=4", "unknown key chunks. Did you mean chunk?"),
        ("+extra=4", "unknown key extra"),
        ("device=cuda", "no CUDA GPU was found"),
        ("device.memory=lots", "device.memory must be a size"),
        ("chunk=1,2", "add -m"),
        ("-m chunk=range(5,5)", "a range or a glob is empty"),
        ("-m utilization=interval(0,1)", "cannot be swept"),
        ("-m hydra.sweep.dir=a,b", "cannot be swept"),
        ("--config-dir=absent", "there is no folder absent"),
        ("--config-name=other", "unknown option --config-name"),
        ("~allocator.plan", "that key is not set"),
        ("seed=${nothing}", "nothing"),
        ("chunk_size=${chunk}", "Recursive interpolation"),
        ("-m chunk=128,0", "chunk=0 is not allowed"),
        ("model=hf", "model.name must be a hub id or a folder"),
        ("model=hf model.name=./nowhere", "there is no folder ./nowhere"),
        ("prompt=hello", "prompt needs real weights"),
        (f"{SMOL} prompt_file=absent.txt", "prompt_file: cannot read absent.txt"),
        (f"{SMOL} tokens=9000", "allow_untrained_length=true"),
        (f"{SMOL} tokens=16000000 allow_untrained_length=true", "in host RAM"),
        ("device=cpu tokens=16000000", "in host RAM"),
        ("workload=script", "workload.path must be"),
        ("workload=script workload.path=absent.py", "cannot be read"),
        ("workload=snapshot workload.path=absent.pickle", "cannot be read"),
        ("batch=2", "workload=transformers takes a batch"),
        ("device.capability=7.0", "device.capability must be from 7.5 to 12.0"),
        ("device.half_share=1.2", "device.half_share must be a number above 0 and at most 1"),
        ("device=A100", "device must be one of a100_40gb, a100_80gb"),
        ("device=4060", "device=4060 is not allowed: device must be one of"),
        ("-m device=3090,4060", "device=4060 is not allowed"),
        ("model=true", "model must be one of"),
        ("experiment=null", "experiment must be one of"),
        ("tokens=0.1k", "tokens=0.1k is not allowed"),
        ("utilization=110%", "utilization must be a number above 0 and at most 1"),
        ("min_budget=true trace=false", "needs trace=true"),
    ],
)
def test_refused(plan_of, line, message):
    with pytest.raises(BadInput) as refusal:
        plan_of(line)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (
            "tokens=64k utilization=90% dtype=bf16 device=RTX3090 allocator=RMM",
            "tokens=65536 utilization=0.9 dtype=bfloat16 device=rtx3090 allocator=rmm",
        ),
        ("-m tokens=1.5K,1e3 dtype=FP16", "-m tokens=1536,1000 dtype=float16"),
        ("-m device=4090,H100 dtype=torch.float32", "-m device=rtx4090,h100_80gb dtype=float32"),
        (
            "-m chunk=range(1k,3k,1k) utilization=choice(82.5%,1) allocator=expandable_segments runtime=GPU-only",
            "-m chunk=range(1024,3072,1024) utilization=choice(0.825,1) allocator=expandable runtime=gpu_only",
        ),
        ("device=NVIDIA-A100-SXM4-80GB budget=20G", "device=a100_80gb budget=20GiB"),
    ],
)
def test_values_as_people_type_them(plan_of, typed, meant):
    assert [trial.spec for trial in plan_of(typed).trials] == [trial.spec for trial in plan_of(meant).trials]


def test_a_download_that_drops_halfway(plan_of, tmp_path, monkeypatch):
    import huggingface_hub as hub

    (tmp_path / "config.json").write_text(json.dumps(tiny.BASE))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: tmp_path / "config.json")
    http = sys.modules[hub.errors.HTTPError.__module__]
    for error in (http.RemoteProtocolError("peer closed connection"), RuntimeError("CAS service error")):
        monkeypatch.setattr(hub, "snapshot_download", mock.Mock(side_effect=error))
        with pytest.raises(BadInput, match=f"stopped partway.*{error}.*run the command again"):
            plan_of("model=hf model.name=some/dropped")


@pytest.mark.parametrize("name", ["4060", "lab-card.v2"])
def test_a_users_own_card_may_have_any_name(plan_of, tmp_path, name):
    (tmp_path / "mine/device").mkdir(parents=True)
    (tmp_path / f"mine/device/{name}.yaml").write_text("defaults: [rtx4090, _self_]\nmemory: 8GiB\n")
    (trial,) = plan_of(f"--config-dir=mine device={name} device.sms=24").trials
    assert (trial.spec.device.total_bytes, trial.spec.device.sms) == (8 << 30, 24)


@pytest.mark.parametrize("line", ["-m chunk=128,0", "~allocator"])
def test_a_refusal_is_one_line_and_exit_2_with_nothing_logged(tmp_path, line):
    done = alloclab(tmp_path, line, expect=2)
    assert (done.out, len(done.err.splitlines()), done.results) == ("", 1, [])
    assert not (tmp_path / "mlflow.db").exists()


def test_a_torch_that_cannot_host_the_virtual_gpu(plan_of, monkeypatch):
    monkeypatch.setattr(discover, "torch_build", lambda: ("2.13.0+cpu", None))
    with pytest.raises(BadInput, match=r"2.13.0\+cpu is built without CUDA.*pip install"):
        plan_of("device=rtx3090")
    spec = plan_of("allocator=arena").trials[0].spec
    assert (spec.device.kind, spec.generation.model, spec.min_budget) == (
        "cpu",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        True,
    )
    assert "ran on the CPU" in spec.notes[0]


def test_sweeps_are_named_for_what_varies(plan_of):
    plan = plan_of("-m allocator=caching,rmm allocator.max_split_size_mb=64 utilization=range(0.7,0.85,0.1) chunk=64")
    assert [trial.name for trial in plan.trials[:2]] == [f"allocator=caching utilization={u}" for u in (0.7, 0.8)]
    assert plan.trials[0].spec.allocator.options["max_split_size_mb"] == 64
    assert "allocator.max_split_size_mb is ignored" in plan.trials[-1].spec.notes[0]


def test_resident_blocks_follow_the_budget_and_never_the_allocator(plan_of):
    plan = plan_of("-m utilization=0.7,0.8,0.9 allocator=caching,arena chunk=128 num_kv_buffers=1")
    blocks = [trial.spec.options.settings.num_gpu_blocks for trial in plan.trials]
    assert blocks[::2] == blocks[1::2]
    assert blocks[0] < blocks[2] < blocks[4]
    assert plan_of("budget=20GiB").trials[0].spec.budget_bytes == 20 * GIB


def test_sizes_in_bytes_and_in_gb(plan_of, tmp_path):
    assert plan_of(f"budget={20 * GIB} device.l2_cache=65536").trials[0].spec.budget_bytes == 20 * GIB
    (note,), none = (card_size_notes(Keys({"device": {"memory": size}}, (), tmp_path)) for size in ("24GB", "24GiB"))
    assert ('24GB is 22.35 GiB, and a card sold as "24 GB" has more' in note, none) == (True, [])


def test_an_overlong_prompt_is_refused_from_its_beginning(plan_of, tmp_path):
    (tmp_path / "book.txt").write_text("Call me long. " * 1_000_000)
    with pytest.raises(BadInput, match="first 65,536 of 14,000,000 characters go past the 8192 tokens"):
        plan_of(f"{SMOL} prompt_file=book.txt")


@pytest.mark.parametrize(
    "text", ['"Hello, world"', "'so'", 'it\'s "so" [a]=b', "${oc.env:HOME} \\${x}", "12", "end\\", "a\nb é"]
)
def test_a_prompt_stays_text(plan_of, text):
    assert plan_of(f"-m {SMOL}", f"prompt={text}").trials[0].spec.generation.prompt == text


@pytest.mark.parametrize(
    "data",
    [
        "café\nau lait".encode(),
        codecs.BOM_UTF8 + "café\r\nau lait".encode(),
        "café\r\nau lait".encode("utf-16"),
        "café\rau lait".encode("cp1252"),
    ],
)
def test_a_prompt_file_as_people_save_it(plan_of, tmp_path, data):
    (tmp_path / "my prompt (1).txt").write_bytes(data)
    assert plan_of(SMOL, "prompt_file=my prompt (1).txt").trials[0].spec.generation.prompt == "café\nau lait"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": "big"}, "hidden_size"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(plan_of, tmp_path, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(tiny.BASE | changes))
    with pytest.raises(BadInput, match=named):
        plan_of("model=hf model.weights=random", f"model.name={tmp_path}")


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "is gated: accept"), ("RepositoryNotFoundError", "was not found")]
)
def test_a_gated_model_and_a_missing_one_are_told_apart(plan_of, monkeypatch, error, message):
    import huggingface_hub as hub

    def refuse(*_):
        kind = getattr(hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(BadInput, match=message):
        plan_of("model=hf model.name=some/model")


def test_a_checkpoint_must_match_its_config(plan_of, tmp_path):
    tiny.save("llama_biased", tmp_path / "m")
    config = json.loads((path := tmp_path / "m/config.json").read_text())
    for changes, message in (
        ({"mlp_bias": False}, "does not explain"),
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3"),
        ({"intermediate_size": 80}, "but the config makes"),
    ):
        path.write_text(json.dumps(config | changes))
        with pytest.raises(BadInput, match=message):
            plan_of("model=hf model.name=m")
    shard = min((tmp_path / "m").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(BadInput, match="cut short"):
        plan_of("model=hf model.name=m")


def test_cfg_job_shows_what_would_run_and_leaves_nothing(tmp_path):
    (one,) = yaml.safe_load_all(alloclab_here(tmp_path, "chunk=128 device=t4 --cfg job").out)
    assert (one["chunk"], one["chunk_size"], one["dtype"]) == (128, 128, "float16")
    swept = alloclab_here(tmp_path, "-m chunk=1k,2k --cfg job --package chunk_size").out
    assert list(yaml.safe_load_all(swept)) == [1024, 2048]
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m hydra/sweeper=optuna chunk=1,2", "hydra/sweeper=optuna is not supported"),
        ("-m hydra.sweeper._target_=their.Sweeper chunk=1,2", "is not supported"),
        ("+hydra.job.env_set.A=1", "export the variables"),
        ("hydra.job.chdir=true", "hydra.job.chdir is not supported"),
        ("+hydra.callbacks.mine._target_=their.Callback", "hydra.callbacks is not supported"),
        ("fit hydra/launcher=submitit_local", "only for a sweep"),
        ("-m chunk=1,2 --info", "describe one trial"),
        ("--resolve", "goes with --cfg"),
        ("-sc install=csh", "bash, zsh or fish"),
    ],
)
def test_hydras_habits_that_cannot_work_are_refused_in_words(tmp_path, line, message):
    assert message in alloclab_here(tmp_path, line, expect=2).err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("alloclab d", "diff device. device= dtype="),
        ("python run.py -m allocator=caching,r", "allocator=caching,remap allocator=caching,rmm"),
        ("alloclab fit tokens=64k allocator=rmm allocator.i", "allocator.initial_fraction="),
        ("alloclab -- python tr", ""),
    ],
)
def test_what_tab_offers(tmp_path, typed, offered):
    assert alloclab_here(tmp_path, "-sc query=bash", COMP_LINE=typed).out.strip() == offered


@pytest.mark.slow
def test_tab_completion_installs_in_bash(tmp_path):
    script = """eval "$(alloclab -sc install=bash)"
        complete -p alloclab
        COMP_LINE="alloclab runtime=s" COMP_CWORD=1 hydra_bash_completion; echo "${COMPREPLY[@]}"
    """
    env = environment(tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    said = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=env, text=True)
    assert said.endswith("hydra_bash_completion alloclab\nruntime=streaming\n")


def test_a_card_file_that_is_not_yaml_is_named(plan_of, tmp_path):
    (tmp_path / "mine/device").mkdir(parents=True)
    (tmp_path / "mine/device/own.yaml").write_text("defaults:\n\t- rtx4090\n")
    for line in ("device=own", "-m device=t4,own"):
        with pytest.raises(BadInput, match=r"not valid YAML.*own\.yaml.*line 2"):
            plan_of(f"--config-dir=mine {line}")


@pytest.mark.parametrize("line", ["seed=range(0,1000) chunk=range(1,1001)", "seed=range(0,1000000000000)"])
def test_a_sweep_past_the_limit_is_refused(plan_of, line):
    with pytest.raises(BadInput, match="up to 10,000 trials"):
        plan_of(f"-m {line}")


OWN_FILES = {
    "experiment/mine.yaml": "# @package _global_\nnew_tokens: ${chunk_size}\nruntime:\n  offload_weights: true\n",
    "experiment/typo.yaml": "# @package _global_\nruntime:\n  ofload_weights: true\n",
    "device/wide.yaml": "# @package _global_\ndefaults: [/device/t4@device, _self_]\nseed: 5\n",
    "model/named.yaml": "name: ${.weights}-${dtype}\nweights: random\ntokens: ${chunk}\n",
}


@pytest.mark.parametrize(
    "line",
    [
        "allocator=caching,rmm device=t4,wide model=llama3_8b,named chunk_size=64",
        "experiment=mine runtime=concat,streaming chunk_size=64,128",
        "model.config={vocab_size:9},{rope_parameters:{factor:2.0}} ~model.config.head_dim seed=${model.tokens}",
        "model=glob([named,hf])",
    ],
)
def test_each_trial_of_a_sweep_is_what_hydra_composes_for_it_alone(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "conf", OWN_FILES)
    trials = compose_all(["-m", "--config-dir=conf", *line.split()])
    assert len(trials) > 1
    for trial in [*trials, trials[0].changed({"chunk_size": 32, "runtime": "gpu_only"})]:
        overrides = [f"hydra.searchpath=[file://{tmp_path}/conf]", *trial.overrides[:-1]]
        with hydra.initialize_config_module("alloclab.conf", version_base="1.3"):
            assert trial.config == OmegaConf.to_container(hydra.compose("config", overrides), resolve=True)


def test_an_option_that_an_experiment_misspells_is_refused(plan_of, tmp_path):
    fill(tmp_path / "conf", OWN_FILES)
    with pytest.raises(BadInput, match=r"Did you mean runtime\.offload_weights"):
        plan_of("--config-dir=conf experiment=typo")


def test_a_users_config_file_can_use_hydras_own_settings(plan_of, tmp_path):
    (tmp_path / "job.py").touch()
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /workload: script\n"
        "mlflow:\n  experiment: ${hydra:job.name}-2\nworkload:\n  path: ${hydra:runtime.cwd}/job.py\n"
    )
    plan = plan_of("--config-dir conf experiment=mine")
    assert (plan.experiment, plan.trials[0].spec.job.path) == ("alloclab-2", str(tmp_path / "job.py"))
