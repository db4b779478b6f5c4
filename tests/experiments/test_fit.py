"""`fit`: for a user's command, and for our runtime."""

import json
import shlex

import numpy as np
import pytest
from command_line import alloclab
from in_process import alloclab_here

from alloclab.devices.units import MIB
from alloclab.experiments.fitting.extrapolate import Extrapolation
from alloclab.experiments.fitting.largest_value import Bracket
from alloclab.experiments.fitting.smallest_value import Descent
from alloclab.traces.builder import Builder
from alloclab.trials.conclusion import Conclusion

# Under caching the freed block is split by a small tensor, so twice its size is needed.
FRAGMENTS = """
import sys, torch
print("ran")
def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
size = 100 * int(sys.argv[1].partition("=")[2])
take(size)
kept = take(30)
take(size)
"""


@pytest.mark.slow
def test_the_largest_value_under_each_allocator_takes_few_runs(tmp_path):
    (tmp_path / "job.py").write_text(FRAGMENTS)
    done = alloclab(tmp_path, "fit --json allocator=caching,expandable budget=2451MiB -- python job.py --batch={}")
    # The cap is 2,080 MiB: 10 x 100 x 2 under caching, and 20 x 100 + 30 under expandable.
    assert json.loads(done.out) == {"largest": {"caching": 10, "expandable": 20}}
    assert sum(log.read_text().count("ran") for log in tmp_path.rglob("multirun/**/trial.log")) == 2 + 2 * 2
    assert "allocator=expandable budget=2451MiB value=20 -- python job.py '--batch={}'" in done.err


@pytest.mark.slow
def test_without_a_value_fit_names_the_smallest_card(tmp_path):
    (tmp_path / "job.py").write_text("import torch\ntorch.empty(30 << 30, dtype=torch.uint8, device='cuda')")
    assert json.loads(alloclab(tmp_path, "fit --json -- python job.py").out) == {
        "smallest_card": {"caching": "rtx5090"}
    }


def test_a_failed_trial_ends_the_search_for_a_card(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\ntorch.ones(1, device=0)\nassert '3060' not in torch.cuda.get_device_name()"
    )
    done = alloclab_here(tmp_path, "fit -- python job.py", expect=1)
    assert "fit has no answer, since this trial ended as failed" in done.out and "device=rtx3060" in done.out
    assert "smallest card" not in done.out


@pytest.mark.parametrize("truth", [0, 1, 7, 19, 20, 21, 22, 500])
@pytest.mark.parametrize("guess", [0, 1, 20])
def test_trials_correct_a_wrong_prediction(truth, guess):
    bracket = Bracket(None, guess)
    while values := bracket.to_try():
        assert not set(values) & set(bracket.results)
        bracket.results |= {value: Conclusion("ok" if value <= truth else "oom", {}) for value in values}
    assert (bracket.answer or 0) == truth
    assert truth + 1 in bracket.results
    assert len(bracket.results) <= (2 if guess == truth else 4 if abs(guess - truth) == 1 else 20)


def descend(guess, status_at):
    descent = Descent(None, guess)
    while values := descent.to_try():
        assert not set(values) & set(descent.results)
        descent.results |= {value: Conclusion(status_at(value), {}) for value in values}
    return descent


@pytest.mark.parametrize("truth", [1, 2, 5, 19, 20, 21, 60, 500])
@pytest.mark.parametrize("guess", [1, 5, 20])
def test_trials_find_the_smallest_value(truth, guess):
    descent = descend(guess, lambda value: "ok" if value >= truth else "oom")
    assert descent.answer == (truth if truth < 500 else None)
    assert len(descent.results) <= (2 if guess == truth else 4 if abs(guess - truth) == 1 else 14)
    assert not descent.failed


@pytest.mark.parametrize("guess", [3, 5, 7, 11])
def test_counts_that_the_job_refuses_are_passed_over(guess):
    descent = descend(guess, lambda value: "failed" if 32 % value else "ok" if value >= 5 else "oom")
    assert (descent.answer, descent.failed) == (8, [5, 6, 7])


SHARDED = """
import sys, torch
ranks = int(sys.argv[1])
assert ranks != 3, "3 does not divide the heads"
torch.empty((100 << 30) // ranks, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.slow
def test_fit_counts_the_cards_of_each_kind(tmp_path):
    (tmp_path / "job.py").write_text(SHARDED)
    done = alloclab(tmp_path, "fit --json device=rtx3090,a100_40gb -- python job.py {}")
    answers = {"rtx3090": {"smallest": {"caching": 5}}, "a100_40gb": {"smallest": {"caching": 4}}}
    assert json.loads(done.out) == {"devices": answers}
    printed = " ".join(done.err.split())
    assert "the job failed at 3, so those are passed over" in printed
    assert "card caching rtx3090 5 a100_40gb 4" in printed


def trace_at(batch, *, workspace=False):
    builder = Builder()
    weights, forward = (builder.site([("job.py", line, "main")]) for line in (1, 2))
    backward = builder.site([("job.py", 3, "main")])
    builder.alloc(1, 50 * MIB, 0, weights)
    builder.alloc(2, (3 * batch + 1) * MIB, 0, forward)
    builder.alloc(3, 50 * MIB, 0, backward)
    builder.alloc(4, batch * MIB, 0, backward)
    if workspace:  # as when a larger batch takes another kernel
        builder.alloc(5, 50 * MIB, 0, backward)
    builder.free(2, 0, 0)
    return builder.build()


def test_a_trace_is_extrapolated_request_by_request():
    line = Extrapolation(trace_at(16, workspace=True), 16, trace_at(4), 4)
    assert np.array_equal(line.at(40).events, trace_at(40, workspace=True).events)


def commands_in(out):
    return [shlex.split(line)[2:] for line in out.splitlines() if line.strip().startswith("python ")]


SMALL = "model.config.num_hidden_layers=2 model.config.vocab_size=1024 new_tokens=2"


@pytest.mark.slow
def test_fit_gives_settings_that_fit(tmp_path):
    done = alloclab(tmp_path, f"fit {SMALL} tokens=16384 device.memory=2GiB")
    (result,) = alloclab(tmp_path, "", *commands_in(done.out)[-1]).results
    assert result["status"] == "ok"
    assert "lossy" not in result
    gains = done.out.partition("Lossy formats change the model's answers")[2]
    assert all(keys in gains for keys in ("kv_format=k8v8", "kv_format=k4v4", "weight_format=int8", "x the speed"))


@pytest.mark.slow
def test_the_longest_context_fits_and_a_longer_one_does_not(tmp_path, trials):
    fixed = f"{SMALL} runtime=gpu_only runtime.offload_weights=false chunk=1024 allocator=arena device.memory=1700MiB"
    done = alloclab(tmp_path, f"fit --longest {fixed}")
    longest = done.results[-1]
    assert f"The longest context that fits is {longest['tokens']:,} tokens" in done.out
    assert longest["status"] == "ok"
    (longer,) = trials(f"{fixed} rerun_uncapped=false tokens={longest['tokens'] + 8192}")
    assert longer["status"] == "oom"


@pytest.mark.slow
def test_fit_says_what_is_missing(tmp_path):
    done = alloclab(tmp_path, f"fit {SMALL} tokens=65536 runtime=gpu_only chunk=1024 device.memory=1200MiB")
    assert "is missing" in done.out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("value=3 -- python job.py", "which has none"),
        ("-- python job.py {}", "give value="),
        ("workload=snapshot -- python job.py", "give only one"),
        ("-- no-such-program", "was not found"),
        ("steps=0 -- python job.py", "steps=0 is not allowed"),
    ],
)
def test_a_command_that_cannot_be_meant_is_refused(plan_of, line, said):
    with pytest.raises(Exception, match=said) as refusal:
        plan_of(line)
    assert refusal.typename == "BadInput"


def test_a_command_is_untouched_by_hydra(plan_of):
    words = ["python", "-m", "my.train", "--cfg=${a},b", "x='[1, 2]'", "--", "-m", "--lr={}"]
    first, second = plan_of("-m value=4,8 --", *words).trials
    assert first.spec.options.command[1:] == [*words[1:-1], "--lr=4"]
    assert (first.spec.options.steps, second.overrides) == (3, ["value=8", "--", *words])
