"""The stream check: that it sees races, that the runtime has none, and that each of the runtime's waits is needed."""

import gc
import re
import sys
from pathlib import Path

import pytest
import rig
import tiny
import torch
from sizes import sized

import alloclab.runtime
from alloclab.probe.values.stream_check import StreamRace
from alloclab.runtime import Engine, Settings, load_model
from alloclab.runtime.settings import SCHEDULES

RUNTIME = Path(alloclab.runtime.__file__).parent


def on_side_stream(work, wait=True):
    side = torch.cuda.Stream()
    if wait:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    return side


def test_overlapping_slices_race_and_interleaved_ones_do_not():
    x = torch.empty(64, 64, device="cuda")
    with rig.stream_check():
        on_side_stream(lambda: x[:, :32].fill_(1))
        x[:, 32:].fill_(2)
    with pytest.raises(StreamRace, match=r"sum.* reads on stream .* while aten.fill_.* writes"), rig.stream_check():
        on_side_stream(lambda: x[:40].fill_(1))
        x[39:].sum()


def test_the_host_must_wait_before_it_reads_pinned_memory():
    x, host = torch.empty(64, device="cuda"), torch.empty(64, pin_memory=True)
    with pytest.raises(StreamRace, match="reads on the host"), rig.stream_check():
        host.copy_(x, non_blocking=True)
        host.sum()
    with rig.stream_check():
        host.copy_(x)
        host.sum()


def test_an_event_is_pending_until_something_waits():
    with rig.stream_check():
        event = on_side_stream(lambda: torch.ones(4, device="cuda")).record_event()
        assert not event.query()
        event.synchronize()
        assert event.query()


def go_on(engine, tokens):
    """As `generate` does. The tokens that it would choose are whatever was in memory, and may be in no table."""
    for token in range(tokens - 1):
        engine.decode(token)


def exercise(name="llama3", num_gpu_layers=None, new_tokens=12, appended=0, loading=None, prompts=2, **settings):
    with rig.stream_check():  # which sees what the references touch, and cannot look into a Triton kernel
        model = load_model(tiny.config_of(name), num_gpu_layers=num_gpu_layers, triton=False, **loading or {})
        defaults = {"chunk": 16, "num_kv_buffers": 2, "block_size": 4, "slot_tokens": 12}
        engine = Engine(model, Settings(**defaults | settings), 60 + 2 * appended)
        for _ in range(prompts):
            engine.prefill(range(45))
            go_on(engine, new_tokens)
            if appended:
                engine.append(range(appended))
                go_on(engine, 2)
        del engine, model
        gc.collect(0)


@pytest.mark.parametrize("num_gpu_layers", [None, 1])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", sized(["llama3", "qwen2"], ["llama3", "mistral", "qwen2", "qwen3"]))
def test_the_runtime_has_no_race(name, schedule, num_gpu_layers):
    before = rig.gpu.counters.launches
    exercise(name, num_gpu_layers, 6, schedule=schedule, num_gpu_blocks=1)
    assert rig.gpu.counters.launches > before


@pytest.mark.slow
@pytest.mark.parametrize("kv_format", ["exact", "k8v4"])
@pytest.mark.parametrize("settings", [{"schedule": "streaming"}, {}, {"borrow_kv": True}], ids=str)
@pytest.mark.parametrize("name", sized(["gemma3", "qwen3_moe"], ["llama3", "gemma3", "mixtral", "qwen3_moe"]))
def test_turns_formats_windows_and_experts_have_no_race(name, settings, kv_format):
    loading = {"weight_format": "exact" if kv_format == "exact" else "int8", "num_gpu_experts": 2}
    before = rig.gpu.counters.h2d_bytes
    exercise(name, 2, 6, 20, loading, kv_format=kv_format, num_gpu_blocks=2, **settings)
    assert rig.gpu.counters.h2d_bytes > before


@pytest.mark.slow
@pytest.mark.parametrize("buffers", [1, 3, 4])
@pytest.mark.parametrize("schedule", ["layerwise", "streaming"])
def test_the_ring_has_no_race_at_any_size(schedule, buffers):
    before = rig.gpu.counters.d2h_bytes
    exercise(schedule=schedule, num_kv_buffers=buffers)
    assert rig.gpu.counters.d2h_bytes > before


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.ADAPTED)
def test_transformers_layers_have_no_race(name):
    kv_format = "k8v4" if name in ("gpt_oss", "glm4") else "exact"
    before = rig.gpu.counters.d2h_bytes
    exercise(name, 1, 6, 20, {"num_gpu_experts": 1}, 1, schedule="streaming", num_gpu_blocks=2, kv_format=kv_format)
    assert rig.gpu.counters.d2h_bytes > before


class Waits:
    """Notes each wait by its line and by the two lines of the runtime that led to it; can leave one out."""

    def __init__(self, monkeypatch):
        self.seen, self.removed = set(), None
        for owner, name in ((torch.cuda.Stream, "wait_event"), (torch.cuda, "synchronize")):
            monkeypatch.setattr(owner, name, self.wrap(getattr(owner, name)))

    def wrap(self, wait):
        def maybe_wait(*args):
            frame, path = sys._getframe(1), []
            while frame:
                if (file := Path(frame.f_code.co_filename)).parent == RUNTIME:
                    path.append((file.name, frame.f_lineno, frame.f_code.co_name))
                frame = frame.f_back
            key = tuple(path[: {"_unpin": 1, "computing": 2}.get(path[0][2], 3)])
            self.seen.add(key)
            return None if key == self.removed else wait(*args)

        return maybe_wait


SCENARIOS = (
    {"schedule": "layerwise", "new_tokens": 0},
    {"schedule": "layerwise", "block_size": 1, "name": "mistral", "new_tokens": 3},
    {"schedule": "streaming", "chunk": 45, "new_tokens": 0},
    {"schedule": "streaming", "num_gpu_layers": 1, "new_tokens": 6},
    {"schedule": "layerwise", "block_size": 1, "num_gpu_blocks": 45, "new_tokens": 2},
    {"schedule": "layerwise", "borrow_kv": True, "num_gpu_blocks": 15, "new_tokens": 0},
    {"schedule": "gpu_only", "name": "mixtral", "loading": {"num_gpu_experts": 0}, "new_tokens": 0},
)


def races(scenario):
    try:
        exercise(**scenario)
    except StreamRace:
        return True
    return False


@pytest.mark.slow
def test_removing_any_one_wait_is_caught(monkeypatch):
    waits = Waits(monkeypatch)
    assert not any(map(races, SCENARIOS))
    in_source = {
        (file.name, number)
        for file in RUNTIME.glob("*.py")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"\.(wait\w*|synchronize|record_stream)\(", line)
    }
    assert {key[0][:2] for key in waits.seen} == in_source
    missed = []
    for waits.removed in sorted(waits.seen):  # noqa: B020
        if not any(map(races, SCENARIOS)):
            missed.append(waits.removed)
    assert not missed
