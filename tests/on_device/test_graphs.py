"""Decode from graphs against eager decode.

A graph computes nothing on the virtual GPU. There, a tape stands in for it: it notes each operator and kernel with its
very arguments, and runs them again at a replay. So a number that the host has baked in is as stale as on a card.
"""

import os
import types

import pytest
import rig
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from alloclab.runtime import Engine, Settings, load_model, runner
from alloclab.runtime.graph_decoder import GraphDecoder
from alloclab.runtime.model import Model
from alloclab.runtime.rounding import reference

if rig.gpu:
    os.environ["TRITON_INTERPRET"] = "1"


class Tape(TorchDispatchMode):
    recording = None

    def capture_begin(self, *_, **__):
        self.calls, Tape.recording = [], self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Tape.recording = None

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if Tape.recording is None:
            return operator(*args, **kwargs or {})
        outputs = self.record(operator, args, kwargs or {})
        assert all(each.is_cuda for each in tree_leaves(outputs)), f"{operator} cannot be captured"
        return outputs

    def record(self, work, args, kwargs):
        Tape.recording = None
        outputs = work(*args, **kwargs)
        Tape.recording = self
        self.calls.append((work, args, kwargs, outputs))
        return outputs

    def replay(self):
        for work, args, kwargs, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(work(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def on_tape(kernels):
    def taped(kernel):
        return lambda *args: Tape.recording.record(kernel, args, {}) if Tape.recording else kernel(*args)

    return types.SimpleNamespace(**{name: taped(getattr(kernels, name)) for name in kernels.__all__})


@pytest.fixture
def capture_with(monkeypatch):
    def patch(kernels):
        if rig.gpu:
            monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
            monkeypatch.setattr(Model, "can_be_captured", True)
            monkeypatch.setattr(runner, "_graph_decoder", lambda *parts: GraphDecoder(*parts, on_tape(kernels)))

    return patch


def compare(folder, tokens, settings, loading):
    """Returns how many graphs a token replays."""
    with rig.computing():
        model, seen = load_model(folder, device="cuda", dtype=torch.float32, **loading), []
        for graphs in (False, True):
            engine = Engine(model, Settings(chunk=16, block_size=4, graphs=graphs, **settings), 40 + tokens)
            logits = [engine.prefill(range(26)), *map(engine.decode, range(tokens))]
            logits += [engine.append(range(9)), engine.decode(1), engine.prefill([5]), engine.decode(2)]
            seen.append(torch.stack(logits).cpu())
    # A number between two codes may get either.
    torch.testing.assert_close(seen[1], seen[0], atol=0.1 if "kv_format" in settings else 1e-4, rtol=0)
    return engine.graphs


@pytest.mark.parametrize("name", tiny.MODELS)
def test_one_graph_serves_every_token_where_all_is_on_the_card(saved, capture_with, name):
    capture_with(reference)
    assert compare(saved(name)[0], 8, {"schedule": "gpu_only"}, {}) == 1


@pytest.mark.parametrize(
    ("name", "settings", "loading", "graphs"),
    [
        ("llama3", {"num_gpu_blocks": 7, "borrow_kv": True}, {}, 6),
        ("gemma3", {"schedule": "streaming", "num_gpu_blocks": 3}, {}, 2),  # only its one full layer leaves the card
        ("qwen2", {"num_gpu_blocks": 5, "kv_format": "k8v8"}, {"weight_format": "int8"}, 2),
        ("qwen3_moe", {"schedule": "gpu_only"}, {"num_gpu_experts": 2}, 4),
    ],
)
def test_graphs_span_the_stretches_between_copies(saved, capture_with, name, settings, loading, graphs):
    capture_with(reference)
    assert compare(saved(name)[0], 8, settings, loading) == graphs


@pytest.mark.parametrize(
    ("name", "settings", "loading"),
    [("gemma3", {}, {}), ("qwen3_moe", {"kv_format": "k8v8"}, {"weight_format": "int8"})],
)
def test_with_tritons_own_kernels(tmp_path, capture_with, name, settings, loading):
    from alloclab.runtime.rounding import triton_kernels

    capture_with(triton_kernels)
    tiny.save(
        name, tmp_path, num_hidden_layers=1, layer_types=["sliding_attention" if name == "gemma3" else "full_attention"]
    )
    assert compare(tmp_path, 1, {"schedule": "gpu_only"} | settings, loading) == 1
