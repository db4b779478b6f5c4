"""Which uses of a guessed value raise a doubt. `# here` marks the line that the doubt must name."""

import gc
import re
import runpy
from dataclasses import replace

import pytest
import rig

from alloclab.trials.conclusion import conclude
from alloclab.trials.records.options import JobOptions
from alloclab.trials.records.spec import AllocatorSpec, TrialSpec
from alloclab.trials.run import FINISHED, Ending, How
from alloclab.trials.stages import placeholders
from alloclab.trials.stages.context import Context, complete

PRELUDE = """
import logging, math, os, torch, numpy as np
x = torch.empty(4096, 4096, device="cuda").mul_(2)
loss = x.mean()
def grow(): return torch.empty(1 << 28, device="cuda")
"""
STOPPER = """
class Stopper:
    best, bad = 9.0, 0
    def __call__(self, value):
        if value < self.best:
            self.best, self.bad = value, 0
        else:
            self.bad += 1
        return self.bad > 2
stopper = Stopper()
"""
DOUBTFUL = [
    "if loss.item() < 0.5: grow()  # here",
    "if loss < 0.5: grow()  # here",
    "if not float(loss) > 0.5: grow()  # here",
    "if not loss: grow()  # here",
    "kept = []\nif loss < 0.5: kept.append(x.clone())  # here",
    "if loss < 0.5: y = x.double()  # here",
    "if loss.item() * 2 + 1 > 100: logp = x.log_softmax(1)  # here",
    "assert loss < 100\nif loss > 50: grow()  # here",
    "if loss < 0.5: y = x * x  # here",
    "y = grow() if loss < 0.5 else None  # here",
    "loss < 0.5 and grow()  # here",
    "if x.argmax() == 3: grow()  # here",
    "if x[0].cpu().numpy().mean() < 0.5: grow()  # here",
    "if (x.argmax(1) == torch.zeros(4096, device='cuda')).float().mean() < 0.9: grow()  # here",
    "if not torch.allclose(x[0], x[0] + 1): grow()  # here",
    "for _ in range(3):\n    value = loss.item()\n    if value < 2:  # here\n        break\n    grow()",
    "while loss.item() > 2:  # here\n    grow()",
    "kept = [x[:9].clone() for _ in range(int(loss))]  # here",
    "for _ in range((x > 5).sum()): grow()  # here",
    "n = int(x.sum())  # here\ntorch.empty(n, 4096, device='cuda')",
    "torch.zeros((x[0] > 5).sum(), 9999, device='cuda')  # here",
    "a, b = x[0, :2].long().tolist()  # here\nx[:b].clone()",
    "rows = 8\nif loss.item() < 0.5:  # here\n    rows = 64\ntorch.ones((rows, 99999), device='cuda')",
    "def evaluate(): return {'loss': loss.item()}\nif evaluate()['loss'] < 0.5: grow()  # here",
    "def step():\n    if loss < 5: return  # here\n    grow()\nstep()",
    "seen = []\nseen.append(loss.item())  # here\nif np.mean(seen) < 0.5: grow()",
    "last = 9\nfor _ in range(2):\n    if last < 0.5: grow()  # here\n    last = loss.item()",
    "x[x[:, 0] > 5]  # here",
    "rows = (x[:, 0] > 5).nonzero()[:, 0]  # here\nx.index_select(0, rows)",
]
PLAIN = [
    "if loss: grow()",
    "if loss < 0.5: y = x.float()",
    "while loss.item() > 2: pass",
    STOPPER + "for _ in range(2):\n    if stopper(loss.item()): break",
    "print(loss.item(), f'{loss:.3f}', loss, x[0, :3].tolist())",
    "total = 0\nfor _ in range(3):\n    total += loss.item()\nlogging.info('%f', math.exp(total / 3))",
    "if torch.isfinite(loss): grow()",
    "if not x.isnan().any() and not x.isinf().any(): grow()",
    "value = loss.item()\nif math.isfinite(value) and value == value and value != float('inf'): grow()",
    "assert loss.item() < 100\nassert loss < 100",
    "if loss > 100: raise RuntimeError(grow())",
    "if loss.item() > 0.5: print('high')",
    "best = 9\nbest = min(best, loss.item())\nprint(best)",
    "def estimate():\n    losses = torch.zeros(2)\n    losses[0] = loss.item()\n    return {'val': losses.mean()}\n"
    "best, losses = 1e9, estimate()\nif losses['val'] < best or False:\n    best = losses['val']\n"
    "    checkpoint = {'best': best}\n    torch.save(checkpoint, os.devnull)",
    "def step(): return loss.item(), 2\nvalue, count = step()\nfor _ in range(count): grow()",
    "state = {'step': 0}\nwhile state['step'] < 2:\n    state['loss'] = loss.item()\n    state['step'] += 1",
    "seen = []\nseen.append(loss.item())\nif seen and len(seen) < 5: grow()",
    "class Meter:\n    sum = 0\n    def update(self, v): self.sum += v\nmeter = Meter()\nmeter.update(loss.item())\n"
    "if torch.ones(2).sum() > 1: grow()",
    "if torch.arange(4, device='cuda').sum().item() == 6: grow()",
    "chosen = x[:, :8].argmax(1)\nfor e in range(8):\n    if (chosen == e).any(): x[chosen == e] * 2",
    "saved = {'step': 0}\nstep = saved['step']\nwhile step < 2:\n    step += 1\n"
    "    if loss < 2: saved = {'step': step}",
    "x[0][x[0] > 5]",
    "y = x[0].cpu()\ntorch.empty(y.shape[0], len(y), device='cuda')",
    "torch.full((3,), loss.item(), device='cuda')",
]


def run_once(path, left_alone=None, uneven=False):
    gc.collect()
    rig.allocator.reset_peak()

    def peak_bytes():
        return rig.allocator.stats().peak_live_bytes

    ending = FINISHED
    with rig.watching(peak_bytes=peak_bytes, left_alone=left_alone, uneven=uneven) as result:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except (AssertionError, RuntimeError):
            ending = Ending(How.FAILED)
    return replace(result["run"], ending=ending).with_figures({"wall_s": 1})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each run is in this process, and the stage that compares them is the real one."""

    def run_here(context, purpose, _deadline):
        return replace(
            run_once(tmp_path / "job.py", context.spec.job.other_side_but, context.spec.uneven_routing), purpose=purpose
        )
        yield

    def run_source(source):
        (tmp_path / "job.py").write_text(PRELUDE + source + "\n")
        spec = TrialSpec(rig.CARD, AllocatorSpec.named("caching"), None, "script", JobOptions(""))
        first = run_once(tmp_path / "job.py")
        stages = placeholders.try_other_side, placeholders.try_worst_routing
        others = [complete(stage(Context.starting(spec, tmp_path), first)) for stage in stages]
        result = conclude(spec, [first, *filter(None, others)]).to_result()
        assert result["status"] == "ok"
        return result

    monkeypatch.setattr(placeholders, "run_shared", run_here)
    return run_source


@pytest.mark.parametrize("source", DOUBTFUL)
def test_a_guess_that_moves_the_peak_is_a_doubt(run, source):
    line = (PRELUDE + source).partition("# here")[0].count("\n") + 1
    (doubt,) = run(source)["doubts"]
    assert re.search(rf"job.py:{line}\b", doubt)


def test_a_large_mask_that_nobody_computed_keeps_everything(run):
    result = run("assert len(x.masked_select(x > 0)) == x.numel()")
    assert result.get("doubts") is None and any("taken to keep everything" in each for each in result["inexact"])


@pytest.mark.parametrize("source", PLAIN)
def test_ordinary_habits_are_no_doubt(run, source):
    assert run(source).get("doubts") is None


def test_a_value_is_followed_into_the_users_other_files(run, tmp_path, monkeypatch):
    (tmp_path / "patience.py").write_text(STOPPER)
    monkeypatch.syspath_prepend(tmp_path)
    result = run("from patience import Stopper\nstopper = Stopper()\nstopper.bad = 2\nif stopper(loss.item()): grow()")
    assert "patience.py:5. With another answer the job still fits, and peaks at 1.0" in result["doubts"][0]


def test_a_value_that_is_only_formatted_costs_no_second_run(tmp_path):
    (tmp_path / "job.py").write_text(PRELUDE + "print(f'{loss:.3f} {loss.item():.3f} {loss.item()}', loss)")
    assert not run_once(tmp_path / "job.py").guesses


def test_a_job_that_no_other_answer_lets_finish_is_a_doubt(run):
    assert "their effect is not known" in run("assert loss < 9\n" * 5)["doubts"][0]
