"""Hand-written Triton kernels, CUDA graphs and tensor subclasses, with shapes only."""

import pytest
import rig
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from alloclab.devices.units import MIB
from alloclab.probe.capture import Refusal
from alloclab.probe.values.value_store import Certainty, certainty_of


@triton.jit
def add_one(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, mask=offsets < count) + 1, mask=offsets < count)


def peak_over(work):
    rig.allocator.reset_peak()
    before = rig.allocator.stats().live_bytes
    work()
    return rig.allocator.stats().peak_live_bytes - before


def test_what_a_kernel_writes_is_a_placeholder_and_what_it_reads_stays_exact():
    with rig.watching() as result:
        source, target = torch.arange(8, device="cuda"), torch.full((8,), 5, device="cuda")
        launches = rig.gpu.counters.launches
        add_one[(1,)](source, target, 8, BLOCK=8)
        assert rig.gpu.counters.launches == launches + 1
        assert source.tolist() == list(range(8))
        assert certainty_of(target) == Certainty.UNKNOWN and target.tolist() == [0] * 8
    assert "(1x)" in result["inexact"][0] and "doubts" not in result


def test_a_size_that_comes_of_a_kernel_is_a_doubt():
    with rig.watching() as result:
        target = torch.ones(8, dtype=torch.int64, device="cuda")
        add_one[(1,)](target, target, 8, BLOCK=8)
        target.nonzero()
    assert ["decided a size at on_device/test_kernels.py" in doubt for doubt in result["doubts"]] == [True]


def test_kernels_and_graphs_are_refused_where_numbers_must_be_real():
    values = torch.empty(8, device="cuda")
    with rig.watching(shapes_only=False):
        with pytest.raises(Refusal, match="kernels_compute_nothing"):
            add_one[(1,)](values, values, 8, BLOCK=8)
        with pytest.raises(Refusal, match="graphs_compute_nothing"):
            torch.cuda.CUDAGraph().capture_begin()


def test_a_kernel_that_would_not_compile_fails():
    with rig.watching(), pytest.raises(triton.CompilationError, match="power of 2"):
        add_one[(1,)](torch.empty(8, device="cuda"), torch.empty(8, device="cuda"), 8, BLOCK=7)


def test_autotuning_takes_its_memory_once_and_passes_over_a_configuration_that_fails():
    @triton.jit
    def double(values, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 16)
        tl.store(values + tl.arange(0, BLOCK), 2 * tl.load(values + tl.arange(0, BLOCK)))

    with rig.watching():
        configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
        tuned = triton.autotune(configs, key=[], restore_value=["values"])(double)
        values = torch.empty(10 * MIB, dtype=torch.uint8, device="cuda")
        assert peak_over(lambda: tuned[(1,)](values)) == (256 + 10) * MIB  # Triton's flush buffer, and the copy
        assert peak_over(lambda: tuned[(1,)](values)) == 0
    assert tuned.best_config is configs[1]


def test_what_a_graph_writes_is_unknown_after_each_replay_and_its_pool_stays():
    with rig.watching():
        step, count = torch.ones((), dtype=torch.int64, device="cuda"), torch.zeros((), device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            count += step
            torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        assert not torch.cuda.is_current_stream_capturing()
        count.zero_()
        assert certainty_of(count) == Certainty.EXACT
        graph.replay()
        assert (certainty_of(count), certainty_of(step)) == (Certainty.UNKNOWN, Certainty.EXACT)
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        del graph
        torch.cuda.empty_cache()
        assert held - torch.cuda.memory_reserved() >= 100 * MIB


def test_values_are_followed_inside_a_tensor_subclass_and_fake_tensors_are_left_alone():
    with rig.watching() as result:
        pair = TwoTensor(torch.arange(3, device="cuda"), torch.arange(3, device="cuda") * 2) + 1
        assert (pair.a.tolist(), pair.b.tolist()) == ([1, 2, 3], [1, 3, 5])
        with FakeTensorMode():
            assert peak_over(lambda: torch.ones(MIB, device="cuda").argmax()) == 0
    assert result["findings"] == []


def test_values_steer_a_cond_and_are_followed_inside_it():
    with rig.watching():
        x = torch.arange(3, device="cuda")
        assert torch.ops.higher_order.cond(x.sum() > 2, lambda x: x + 1, lambda x: x - 1, (x,)).tolist() == [1, 2, 3]
