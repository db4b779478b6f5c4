import ctypes

import pytest
import rig
import tiny
import torch

from alloclab.probe.values.real_numbers import on_host
from alloclab.runtime import Engine, Settings, load_model


def test_torch_sees_the_card():
    card = torch.cuda.get_device_properties(0)
    assert (card.name, card.total_memory, card.major, card.minor) == ("virtual test", rig.CARD.total_bytes, 8, 6)


@pytest.mark.parametrize(("library", "call"), [(None, "cudaMallocMipmappedArray"), ("libcuda.so.1", "cuMemAlloc_v2")])
def test_an_unknown_call_fails_loudly(library, call, capfd):
    assert getattr(ctypes.CDLL(library), call)() == 801
    assert f"does not support {call}" in capfd.readouterr().err
    ctypes.CDLL(None).cudaGetLastError()


def test_results_are_written_at_the_allocated_address():
    with rig.computing():
        x = torch.arange(8, device="cuda", dtype=torch.float32) * 2
    assert list((ctypes.c_float * 8).from_address(x.data_ptr())) == list(range(0, 16, 2))
    on_host(x)[0] = 100  # as a tensor that overlapped it would
    with rig.computing():
        assert x.sum().item() == 156


def test_the_runtime_counts_the_copies_that_the_card_sees():
    model = load_model(tiny.BASE, triton=False)
    engine = Engine(model, Settings(chunk=16, block_size=4, num_gpu_blocks=2), 50)
    counters = rig.gpu.counters
    h2d, d2h = counters.h2d_bytes, counters.d2h_bytes
    engine.prefill(range(45))
    engine.generate(6)
    token = 3 * 2 * 2 * 16 * 2  # KV bytes in all layers
    assert model.traffic.d2h_bytes == (37 + 4) * token == counters.d2h_bytes - d2h - 6 * 8  # less the new ids
    assert model.traffic.h2d_bytes == (4 * 37 + 41) * token == counters.h2d_bytes - h2d - 45 * 8
    assert engine.caches[0].host_bytes == 42 * token
