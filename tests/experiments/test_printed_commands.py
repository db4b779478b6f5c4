"""A printed command runs the trial that it stands for."""

import os
import subprocess

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from rehearsing import fill

from alloclab.experiments.config.compose import compose_all
from alloclab.experiments.config.overrides import prepare
from alloclab.experiments.config.quoting import NAME_KEYS, TEXT_KEYS, command_line, override_for
from alloclab.experiments.reports.terminal import say
from alloclab.trials.keys import lookup

PIECES = [*"'\"\\,${}[]()=:! ~#*`\n\t\r\x1b\x85é-a1", "${", "${seed}", "null", "','"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
KEYS = ("prompt", "workload.args", "workload.path")


def pasted(arguments, capsys):
    """What a program receives once the command has been printed, and read by a shell."""
    capsys.readouterr()
    say(command_line(arguments))
    (line,) = capsys.readouterr().out.splitlines()
    show = "alloclab() { printf '%s\\0' \"$@\"; }\n"
    received = subprocess.run(["bash", "-c", show + line], capture_output=True, check=True).stdout
    return [os.fsdecode(each) for each in received.split(b"\0")[:-1]]


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["alloclab"])


@settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(KEYS), TEXTS, st.booleans())
def test_any_text_survives_a_shell_and_hydras_grammar(capsys, key, text, sweep):
    arguments = [*(["-m"] if sweep else []), "device=cpu", override_for(key, text, sweep=sweep)]
    override = OverridesParser.create().parse_override(prepare(pasted(arguments, capsys))[-1])
    assert not override.is_sweep_override()
    assert OmegaConf.create({"value": override.value()}).value == text


@pytest.mark.parametrize("text", ['"Yes","no"', "'a \\${b}, ${c\\\\'", "null"])
def test_a_sweeps_trial_is_run_alone_with_the_same_text(capsys, text):
    sweep = ["-m", "workload=script", *(override_for(key, text, sweep=True) for key in KEYS)]
    (job,) = compose_all(pasted(sweep, capsys))
    (again,) = compose_all(pasted(job.overrides, capsys))
    assert [lookup(each.config, key) for each in (job, again) for key in KEYS] == [text] * 6


def test_other_values_keep_hydras_quotes_and_escapes(capsys):
    jobs = compose_all(["-m", "workload=script", "workload.args=['a,b','\\${c}']", "device.name='x, \\${y}',z"])
    for job, name in zip(jobs, ["x, ${y}", "z"], strict=True):
        config = compose_all(pasted(job.overrides, capsys))[0].config
        assert (config["workload"]["args"], config["device"]["name"]) == (["a,b", "${c}"], name)


@pytest.mark.parametrize("key", TEXT_KEYS + NAME_KEYS)
def test_ordinary_text_is_printed_plainly(key):
    assert command_line([override_for(key, "a, b")]) == f"alloclab '{key}=a, b'"


def test_bytes_that_are_not_utf_8_survive_the_shell(capsys):
    arguments = [os.fsdecode(b"workload.path=caf\xe9.py")]
    assert pasted(arguments, capsys) == arguments


@pytest.mark.parametrize(
    "line",
    [
        "experiment=mine --config-dir conf",
        "experiment=oom_64k",
        "-m -cd conf experiment=mine device=own,l4 runtime=streaming,layerwise tokens=64,128",
        "-m experiment=mine,other chunk=64,128 hydra.searchpath=[file://conf]",
        "-m device=own device.memory=9GiB,10GiB allocator=rmm,caching allocator.max_split_size_mb=64 --config-dir=conf",
        "-m model=smollm2_135m,llama3_8b model.weights=random chunk_size=64,128",
        "-m chunk=64,128 hydra.sweep.subdir=${hydra.job.override_dirname}",
        "-m value=1,2 allocator=arena,remap -- python -V {}",
    ],
)
def test_each_trials_command_composes_to_its_settings(tmp_path, plan_of, capsys, line):
    experiment = "# @package _global_\nnew_tokens: 7\nruntime:\n  offload_weights: true\n"
    fill(
        tmp_path / "conf",
        {
            "experiment/mine.yaml": experiment,
            "experiment/other.yaml": experiment.replace("7", "9"),
            "device/own.yaml": "defaults: [t4, _self_]\nname: own",
        },
    )
    trials = plan_of(line).trials
    assert len({trial.folder for trial in trials}) == len(trials) == len({str(trial.params) for trial in trials})
    for trial in trials:
        (again,) = plan_of("", *pasted(trial.overrides, capsys)).trials
        assert again.params | {"min_budget": None} == trial.params | {"min_budget": None}


def test_a_trial_of_an_experiment_with_a_launcher_runs_alone_and_here(tmp_path, capsys):
    experiment = "# @package _global_\ndefaults:\n  - override /hydra/launcher: submitit_slurm\n"
    fill(tmp_path / "conf", {"experiment/mine.yaml": experiment})
    (trial,) = compose_all(["-m", "experiment=mine", "--config-dir", "conf"], may_launch=True)
    (again,) = compose_all(pasted(trial.overrides, capsys), may_launch=True)
    assert (trial.remote, again.remote, again.config) == (True, False, trial.config)


def test_a_command_that_fit_derives_composes_to_its_settings(tmp_path, capsys):
    fill(tmp_path / "conf", {"experiment/mine.yaml": "# @package _global_\nruntime:\n  offload_weights: true\n"})
    (composed,) = compose_all(["experiment=mine", "--config-dir", "conf"])
    derived = composed.changed({"runtime": "streaming", "chunk": 128})
    assert compose_all(pasted(derived.overrides, capsys))[0].config == derived.config
