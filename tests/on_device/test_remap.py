"""What remap does beyond the contract, through PyTorch."""

import ctypes

import pytest
import rig
import torch

from alloclab.allocators.core import core
from alloclab.devices.device import PAGE_BYTES as PAGE
from alloclab.devices.units import MIB

allocator, driver = rig.allocator, rig.gpu.library


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def page_moves():
    return allocator.details()["page_moves"]


def taken_from_the_card():
    free, total = torch.cuda.mem_get_info()
    return total - free - rig.CARD.context_bytes


@pytest.fixture(autouse=True)
def start_empty():
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    allocator.reset_peak()
    assert allocator.stats().reserved_bytes == 0


def with_every_other_block_freed():
    """The whole cap is mapped, and half of it is free, in pieces of 64 MiB."""
    blocks = [take(64 * MIB) for _ in range(allocator.room.cap_bytes // (64 * MIB))]
    blocks.append(take(allocator.room.cap_bytes % (64 * MIB)))
    return blocks[1::2]


def test_it_takes_memory_as_needed_and_gives_back_what_is_free():
    first, second, small = take(100 * MIB), take(31 * MIB), take(1)
    assert torch.cuda.memory_reserved() == taken_from_the_card() == (100 + 32 + 2) * MIB
    del first, small
    assert taken_from_the_card() == 134 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == taken_from_the_card() == 32 * MIB
    take(500 * MIB)
    torch.accelerator.empty_cache()
    assert (taken_from_the_card(), torch.cuda.max_memory_reserved()) == (second.nbytes + MIB, 532 * MIB)


def test_a_warm_training_step_makes_no_driver_call():
    layer = torch.nn.TransformerEncoderLayer(320, 5, 1280, batch_first=True, device="cuda")
    optimizer, calls = torch.optim.SGD(layer.parameters(), momentum=0.9), []
    for _ in range(5):
        layer(torch.empty(8, 512, 320, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        calls.append(rig.gpu.counters.mapping_calls)
    assert len(set(calls[1:])) == 1


def test_scattered_free_memory_serves_one_request_to_the_last_page():
    kept, before = with_every_other_block_freed(), page_moves()
    spare = allocator.room.cap_bytes - sum(block.nbytes for block in kept)
    with pytest.raises(torch.OutOfMemoryError):
        take(spare + 1)
    assert (allocator.last_oom().largest_free_bytes, page_moves()) == (spare, before)
    kept.append(take(spare - 1000))
    assert page_moves() - before == spare // PAGE
    assert taken_from_the_card() == allocator.room.cap_bytes


def test_it_moves_pages_when_others_have_filled_the_card():
    take(100 * MIB)
    before, theirs = page_moves(), ctypes.c_void_p()
    assert driver.cudaMalloc(ctypes.byref(theirs), ctypes.c_size_t(torch.cuda.mem_get_info()[0] - 11 * MIB)) == 0
    try:
        with pytest.raises(torch.OutOfMemoryError):
            take(111 * MIB)
        assert allocator.stats().peak_reserved_bytes == 100 * MIB
        take(109 * MIB)
        assert page_moves() - before == 50
    finally:
        driver.cudaFree(theirs)


@pytest.mark.parametrize("unmap", [lambda: take(99 * MIB), torch.cuda.empty_cache], ids=["move", "empty_cache"])
def test_a_page_is_unmapped_only_after_every_stream_is_done_with_it(unmap):
    ballast, side = take(allocator.room.cap_bytes - 100 * MIB), torch.cuda.Stream()
    with rig.stream_check():
        block = take(100 * MIB)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            block.fill_(1)  # and no record_stream
        calls = rig.gpu.counters.mapping_calls
        del block
        unmap()
    assert rig.gpu.counters.mapping_calls >= calls + 100
    del ballast


def test_nothing_waits_or_moves_during_a_capture():
    kept, side = with_every_other_block_freed(), torch.cuda.Stream()
    calls = rig.gpu.counters.mapping_calls
    with rig.stream_check():
        with torch.cuda.stream(side):
            kept[0].fill_(1)
        core().wrapper_capture_begins()
        try:
            with pytest.raises(torch.OutOfMemoryError):
                take(99 * MIB)
            torch.cuda.empty_cache()
        finally:
            core().wrapper_capture_ends()
        assert not side.query()
    assert rig.gpu.counters.mapping_calls == calls
    assert take(99 * MIB).nbytes


def test_the_timeline_charges_for_each_page_that_moves():
    kept, before = with_every_other_block_freed(), page_moves()
    driver.vgpu_seconds.restype = ctypes.c_double
    driver.vgpu_start_timeline((ctypes.c_double * 4)(1e12, 1e12, 1e9, 1e9))
    kept.append(take(99 * MIB))
    assert page_moves() - before == 50
    assert driver.vgpu_seconds() == pytest.approx(50 * (34 + 2 + 38) * 1e-6)  # unmap, map and set access
