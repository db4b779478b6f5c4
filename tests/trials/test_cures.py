"""Levers, the cures that are tried with them, and the causes that a trace shows."""

import re
import textwrap

import pytest

from alloclab.devices.units import GIB
from alloclab.experiments.cures.rows import cure_rows, lever_rows
from alloclab.probe.levers import LEVERS
from alloclab.traces.format import Trace
from alloclab.trials.cures.causes import causes_in
from alloclab.trials.cures.choice import Choice, Moment
from alloclab.trials.errors import BadInput
from alloclab.trials.stages.context import Context, complete
from alloclab.trials.stages.uncapped import run_uncapped

PLAIN = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(1024, 4096), nn.Linear(4096, 1024)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

with torch.device("cuda"):
    model = nn.Sequential(nn.Linear(8, 1024), *[Block() for _ in range(6)])
{after_model}
{wrapping}
optimizer = {optimizer}(model.parameters(), lr=1e-4, {arguments})
{around}
    for _ in range(2):
        {around_call}
            loss = model(torch.ones({tokens}, 8, device="cuda")).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
TRAINER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = dict(vocab_size=2048, hidden_size=1024, intermediate_size=4096, num_hidden_layers=3, num_attention_heads=8)
with torch.device("cuda"):
    model = LlamaForCausalLM(LlamaConfig(**sizes))
given = dict(optim="adamw_torch", max_steps=2, save_strategy="no", report_to="none") | dict({arguments})
row = {{"input_ids": [5] * {tokens}, "labels": [5] * {tokens}}}
trainer = Trainer(model, TrainingArguments("out", **given), train_dataset=[row] * 2)
{around}
    trainer.train()
"""
IN_TURN = """
import gc, torch
for program in {programs!r}:
    exec(program, {{"__name__": "__main__"}})
    print("\\npeak", torch.cuda.memory_stats()["requested_bytes.all.peak"])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
"""
FSDP = """
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=8)
"""
WRAPPINGS = {
    "ddp": FSDP + "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp1": FSDP + "from torch.distributed.fsdp.wrap import ModuleWrapPolicy\n"
    "model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=0)",
    "fsdp2": FSDP + "for part in [*model[1:], model]: fully_shard(part)",
    "compiled_blocks": "for block in model[1:]: block.compile(fullgraph=True)",
}
UNEDITED = {
    "after_model": "",
    "wrapping": "",
    "optimizer": "torch.optim.AdamW",
    "arguments": "",
    "around": "if True:",
    "around_call": "if True:",
}


def written_in(lever, use):
    """The printed lines, by the place in a job where they go."""
    where, lines = LEVERS[lever].edit(use)
    if where.startswith("in place of"):
        return {"after_model": lines[0], "optimizer": re.search(r"= (\w+)\(", lines[1])[1]}
    places = {"in": "arguments", "around each call": "around_call", "around": "around", "once": "after_model"}
    place = next(place for words, place in places.items() if where.startswith(words))
    return {place: "\n".join(lines)}


def peaks_of(job, programs):
    """As PyTorch counts them. The programs share a process, which saves its start."""
    result = job(IN_TURN.format(programs=programs), "device=a100_80gb rank=0 trace=false")
    assert result["status"] == "ok", result
    return [
        int(each) for each in re.findall(r"^peak (\d+)$", (result["folder"] / "trial.log").read_text(), re.MULTILINE)
    ]


def levered(job, program, levers):
    """The result, and all its printed lines by their places."""
    result = job(program, f"device=a100_80gb rank=0 trace=false levers={levers}")
    assert result["status"] == "ok", result
    edits = {}
    for lever, use in result["levers"].items():
        assert use["changed"], (lever, use)
        for place, lines in written_in(lever, use).items():
            edits[place] = f"{edits[place]}\n{lines}" if place in edits else lines
    return result, edits


@pytest.mark.slow
@pytest.mark.parametrize("program", [PLAIN, TRAINER], ids=["plain", "trainer"])
def test_each_lever_gives_the_peak_of_its_lines_written_in(job, program):
    def text(levers, **edits):
        return program.format(tokens=16 if levers in ("lean_optimizer", "adam8bit") else 8192, **UNEDITED | edits)

    # test_usual_cures.py has jobs for the first two, and the others are for inference.
    others = ("fused_loss", "micro_batch", "offload_weights", "tiled_vae")
    runs = {levers: levered(job, text(levers), levers) for levers in LEVERS if levers not in others}
    edited = [text(levers, **edits) for levers, (_, edits) in runs.items()]
    of_state, of_activations, *by_hand = peaks_of(job, [text("adam8bit"), text("autocast"), *edited])
    for (levers, (result, _)), peak in zip(runs.items(), by_hand, strict=True):
        assert result["peak_live_bytes"] == pytest.approx(peak, rel=0.02), levers
        assert peak < 0.9 * (of_state if levers in ("lean_optimizer", "adam8bit") else of_activations), levers
        assert all(use.get("trainer", False) == (program is TRAINER) for use in result["levers"].values())


@pytest.mark.slow
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_levers_reach_a_model_that_is_wrapped(job, wrapping):
    def text(**edits):
        return PLAIN.format(tokens=32768, **UNEDITED | edits | {"wrapping": WRAPPINGS[wrapping]})

    result, edits = levered(job, text(), "lean_optimizer+checkpointing+autocast")
    (by_hand,) = peaks_of(job, [text(**edits)])
    assert result["peak_live_bytes"] == pytest.approx(by_hand, rel=0.02)
    assert by_hand < 6 * 32768 * 4096 * 2 + 2 * GIB  # less than the blocks' hidden layers alone take in float32


@pytest.mark.slow
def test_an_oom_ends_in_the_cures_that_were_tried(job):
    """Its passes run inside the optimizer's step, as under Lightning. Reading the loss back calls for a whole trial."""
    loop = "optimizer.step(lambda: (loss := model(batch).mean()).backward() or loss.item()); optimizer.zero_grad()"
    program = PLAIN.partition("{around}")[0] + 'batch = torch.ones(98304, 8, device="cuda")\n' + f"{loop}\n" * 2
    result = job(program.format(**UNEDITED), "device=rtx3060")
    best, *others = result["cures"]
    assert (result["status"], best["levers"], best["fits"]) == ("oom", "checkpointing", True)
    assert len(list(result["folder"].glob("cures/*/trial/result.json"))) == sum(
        each["fits"] for each in result["cures"]
    )
    assert len(others) <= 1 and "With levers=checkpointing it fits" in result["remedy"]
    assert 1.1 < best["est_step_s"] / result["oom"]["uncapped"]["est_step_s"] < 1.4  # one more forward pass in three
    edited = program.format(**UNEDITED | written_in("checkpointing", best["used"]["checkpointing"]))
    by_hand = job(edited, "device=rtx3060")
    assert (by_hand["status"], by_hand["peak_live_bytes"]) == ("ok", pytest.approx(best["peak_live_bytes"], rel=0.02))


LIKE_LIGHTNING = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*[nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 8)) for _ in "abc"])

    def training_step(self, rows):
        return self.blocks(torch.ones(rows, 8, device="cuda")).mean()

    validation_step = test_step = predict_step = training_step

model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters())
model.training_step(8).backward()
optimizer.step()
with torch.no_grad():
    model.eval().validation_step(1 << 19)
"""


@pytest.mark.slow
def test_an_oom_in_evaluation_names_its_batch_and_tries_only_what_acts_there(job):
    result = job(LIKE_LIGHTNING, "device=rtx3060")
    assert "One batch of the evaluation takes 16.0" in result["remedy"]  # two tensors of 2**19 x 4096 floats
    (cure,) = result["cures"]
    assert (cure["levers"], cure["fits"]) == ("autocast", True)
    assert cure["peak_live_bytes"] == pytest.approx(8 * GIB, rel=0.02)


@pytest.mark.slow
def test_a_lever_that_finds_nothing_says_why(job):
    program = "import torch\nnet = torch.nn.Linear(4, 4).cuda().half()\ntorch.optim.LBFGS(net.parameters())"
    result = job(program, "device=l4 levers=lean_optimizer+checkpointing+autocast+adam8bit")
    assert [text for _, text in lever_rows(result)] == [
        "lean_optimizer changed nothing: it does not apply to LBFGS",
        "checkpointing changed nothing: Linear has no switch for it, and no blocks that repeat",
        "autocast changed nothing: the weights are in 16 bits already",
        "adam8bit changed nothing: it does not apply to LBFGS",
    ]


@pytest.mark.slow
def test_autocast_yields_to_the_jobs_own_and_batch_norms_are_named(job):
    norms = "for block in model[1:]: block.up = nn.Sequential(block.up, nn.BatchNorm1d(4096).cuda())"
    program = PLAIN.format(tokens=16, **UNEDITED | {"after_model": norms, "around": 'with torch.autocast("cuda"):'})
    said = [text for _, text in lever_rows(job(program, "device=l4 levers=checkpointing+autocast"))]
    assert said[-2:] == [
        "with checkpointing, the blocks update their buffers or counters, such as running statistics, twice a step",
        "autocast changed nothing: the job does this already",
    ]


STATEFUL = """
import random, numpy, torch
from torch import nn
rng = numpy.random.default_rng()
class Block(nn.Linear):
    def forward(self, x):
        {line}
        return super().forward(x).tanh()
model = nn.Sequential(*[Block(8, 8) for _ in range(3)])
for block in model:
    block.register_buffer("mean", torch.zeros(8)); block.calls = 0
optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
model(torch.ones(4, 8, device="cuda") * random.random()).sum().backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("self.mean.data.lerp_(x.detach().mean(0), 0.1)", {"updates_statistics"}),
        ("self.mean = self.mean + 1", {"updates_statistics"}),
        ("self.calls += 1", {"updates_statistics"}),
        ("x = x * random.random()", {"draws_again"}),
        ("x = x * rng.random()", {"draws_again"}),
        ("x = nn.functional.dropout(x) - self.mean", set()),
    ],
)
def test_what_a_block_changes_by_running_twice_is_found_by_running(job, line, found):
    use = job(STATEFUL.format(line=line), "levers=checkpointing")["levers"]["checkpointing"]
    assert use["changed"] and use.keys() & {"updates_statistics", "draws_again"} == found


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("device=l4 levers=lora -- python job.py", "any of lean_optimizer, fused_loss"),
        ("device=l4 levers=micro_batch+micro_batch_4 -- python job.py", "divides the batch twice"),
        ("device=l4 levers=autocast+ -- python job.py", "joined by"),
        ("device=cpu levers=autocast -- python job.py", "only in a rehearsal"),
        ("device=l4 workload.files=direct levers=autocast -- python job.py", "only in a rehearsal"),
        ("device=l4 levers=autocast", "give its command after --"),
    ],
)
def test_levers_that_cannot_be_meant_are_refused(plan_of, line, said):
    with pytest.raises(BadInput, match=said):
        plan_of(line)


def test_levers_sweep_like_any_key(plan_of):
    trials = plan_of("-m device=l4 levers=none,adam8bit+checkpointing -- python job.py").trials
    assert [trial.spec.options.levers for trial in trials] == [[], ["checkpointing", "adam8bit"]]


def first_choice(cap_bytes, *moments, is_last=False):
    return Choice(cap_bytes, {frozenset(): moments}).next_levers(is_last=is_last)


def test_what_holds_the_peak_picks_the_levers():
    backward, step = Moment(100, activation_bytes=70, state_bytes=20), Moment(50, state_bytes=20, temporary_bytes=10)
    assert first_choice(60, backward, step) == {"checkpointing"}
    assert first_choice(45, backward, step) == {"lean_optimizer", "checkpointing"}
    assert first_choice(30, backward, step) == {"checkpointing", "adam8bit"}
    assert first_choice(45, step) == {"lean_optimizer"}
    assert first_choice(45, Moment(100)) is None
    everything = {"checkpointing", "offload_activations", "autocast", "adam8bit"}
    assert first_choice(5, backward, step) == first_choice(60, backward, step, is_last=True) == everything


def test_runs_add_levers_until_one_fits_and_then_try_others():
    choice = Choice(60, {frozenset(): [Moment(100, activation_bytes=70)]})
    choice.too_large[frozenset(["checkpointing"])] = [Moment(70, activation_bytes=40)]
    both = choice.next_levers(is_last=False)
    assert both == {"checkpointing", "offload_activations"}
    choice.fitting.append(both)
    assert choice.next_levers(is_last=False) == {"offload_activations"}


def test_where_nothing_fits_the_best_is_shown_and_fit_is_named():
    used = {"autocast": {"changed": True, "trainer": True}}
    best = {"levers": "autocast", "fits": False, "peak_live_bytes": 30 * GIB, "changes_results": True, "used": used}
    broken = {"levers": "adam8bit", "fits": False, "reason": "the run ended as failed: KeyError", "used": {}}
    rows = cure_rows([best | {"est_step_s": 1.0}, broken], {"est_step_s": 2.0})
    assert [label for label, _ in rows] == ["best", "tried", "next"]
    assert "not fit: live 30.00 GiB (virtual GPU); 1 s a step (-50%), estimated; changes the results" in rows[0][1]
    assert "`fit`" in rows[-1][1]
    assert (cure_rows([], {}), cure_rows(None, {})) == (rows[-1:], [])


NET = """
import torch
from torch import nn
net = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(4)]).cuda()
def batch(rows=8192): return torch.ones(rows, 1024, device="cuda")
"""
HABITS = {
    "no backward pass, and yet autograd keeps 1.54 GiB": "kept = [net(batch()).mean() for _ in range(12)]",
    "GiB for their graph": "net(batch(8)).sum().backward()\nkept = [net(batch()).mean() for _ in range(12)]",
    "Outputs pile up on the card": "with torch.no_grad(): kept = [net(batch()) for _ in range(12)]",
    "pile up on the card: 992 MiB": """
        kept = torch.empty(0, 1024, device="cuda")
        for _ in range(16):
            with torch.no_grad(): kept = torch.cat([kept, net(torch.ones(8192, 1024, device="cuda"))])""",
    "fell back to the math kernel": """
        query = torch.ones(1, 8, 4096, 64, dtype=torch.float64, device="cuda", requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()""",
    "A checkpoint was loaded onto the card": """
        torch.save(net.state_dict(), "net.pt")
        net.load_state_dict(state := torch.load("net.pt"))""",
    "of unsharded gradients": FSDP
    + "for part in [*net, net]: fully_shard(part)\nfor last in (False, True):\n"
    + "    net.set_requires_gradient_sync(last)\n    net(batch(8)).sum().backward()",
    "was gathered on the card": FSDP
    + "net = FullyShardedDataParallel(net, device_id=0)\nheld = batch()\nnet.state_dict()",
    None: "for _ in range(8): net(batch()).sum().backward()\nwith torch.no_grad(): net(batch(16384))",
}


@pytest.mark.slow
@pytest.mark.parametrize(("said", "habit"), HABITS.items(), ids=range(len(HABITS)))
def test_the_trace_shows_the_cause(job, tmp_path, monkeypatch, said, habit):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # the sizes include a workspace, which torch 2.16 frees
    spec = job.spec(NET + textwrap.dedent(habit), "device=rtx3060 rank=0")
    run = complete(run_uncapped(Context.starting(spec, tmp_path / "trial")))
    assert run.ending.how == "finished", run
    causes = [cause.words for cause in causes_in(Trace.load(run.trace))]
    assert [said in words for words in causes] == ([True] if said else []), causes


@pytest.mark.slow
def test_a_parametrized_layer_is_not_taken_for_a_block(job):
    normed = "[nn.utils.parametrizations.spectral_norm(each) for block in model[1:] for each in block.children()]"
    program = PLAIN.format(tokens=16, **UNEDITED | {"after_model": normed})
    use = job(program, "levers=checkpointing")["levers"]["checkpointing"]
    assert (use["name"], use["count"], use["updates_statistics"]) == ("Block", 6, True)
