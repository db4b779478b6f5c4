"""The virtual GPU holds a program to the rules that cuda.h gives for virtual and managed memory."""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest
import rig
import torch

from alloclab.devices.device import PAGE_BYTES as PAGE
from alloclab.probe.values.stream_check import StreamRace

cuda = rig.gpu.library
INVALID_VALUE, OUT_OF_MEMORY = 1, 2
READ, READ_WRITE = 1, 3
ON_THE_CARD = (c_int * 8)(1, 0, 1, 0)  # CUmemAllocationProp: pinned, not shared, on device 0


def call(name, *arguments):
    return getattr(cuda, name)(*(c_uint64(each) if isinstance(each, int) else each for each in arguments))


def make(name, *arguments):
    made = c_uint64()
    assert call(name, byref(made), *arguments) == 0
    return made.value


def create(size=PAGE):
    return make("cuMemCreate", size, ON_THE_CARD, 0)


def grant(address, size=PAGE, access=READ_WRITE):
    return call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, access), 1)


def back(address, size=PAGE, access=READ_WRITE):
    handle = create(size)
    assert call("cuMemMap", address, size, 0, handle, 0) == 0
    assert access is None or grant(address, size, access) == 0
    return handle


def tensor_at(address, size=PAGE):
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", 0), size)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)


def would_fault(address):
    """Asks the kernel to read the byte, which is an error there and would be a crash here."""
    read_end, write_end = os.pipe()
    failed = ctypes.CDLL(None).write(write_end, c_void_p(address), c_size_t(1)) != 1
    os.close(read_end)
    os.close(write_end)
    return failed


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def start():
    yield make("cuMemAddressReserve", 8 * PAGE, 0, 0, 0)
    cuda.cudaGetLastError()


def test_a_page_under_two_blocks_corrupts_them(start):
    assert call("cuMemMap", start + PAGE, PAGE, 0, back(start), 0) == grant(start + PAGE) == 0
    back(start + 2 * PAGE)
    blocks = [tensor_at(start + page * PAGE, 100) for page in range(3)]
    with rig.computing():
        for value, block in enumerate(blocks):
            block.fill_(value)
        assert [block[50].item() for block in blocks] == [1, 1, 2]


def test_a_page_takes_its_bytes_along_when_it_moves(start):
    handle = back(start)
    ctypes.memset(start, 7, PAGE)
    assert call("cuMemUnmap", start, PAGE) == call("cuMemMap", start + PAGE, PAGE, 0, handle, 0) == 0
    assert would_fault(start)
    assert would_fault(start + PAGE)  # access does not come along
    assert grant(start + PAGE) == 0
    assert ctypes.string_at(start + PAGE, PAGE) == b"\7" * PAGE


def test_a_page_must_not_move_while_any_stream_uses_it(start):
    def unmap_after(wait):
        back(start)
        block, side = tensor_at(start), torch.cuda.Stream()
        with rig.stream_check():
            with torch.cuda.stream(side):
                block.fill_(1)
            wait(side)
            assert call("cuMemUnmap", start, PAGE) == 0

    unmap_after(torch.cuda.Stream.synchronize)
    for too_little in (lambda _: torch.cuda.current_stream().synchronize(), torch.cuda.current_stream().wait_stream):
        with pytest.raises(StreamRace, match=r"unmapping .* while aten\.fill_"):
            unmap_after(too_little)


@pytest.mark.parametrize("second_page", ["unmapped", "without access", "read-only"])
def test_a_page_cannot_be_written_without_access(start, second_page):
    back(start)
    if second_page != "unmapped":
        back(start + PAGE, access=READ if second_page == "read-only" else None)
    assert would_fault(start + PAGE) == (second_page != "read-only")
    assert call("cudaMemset", start, 0, PAGE) == 0
    assert call("cudaMemset", start, 0, PAGE + 1) == call("cudaMemcpy", start + PAGE, start, 1, 3) == INVALID_VALUE
    cuda.cudaGetLastError()
    block = tensor_at(start, PAGE + 1)
    with pytest.raises(StreamRace, match="without access"), rig.stream_check():
        block.fill_(1)


@pytest.mark.parametrize("order", [("release", "unmap"), ("unmap", "release")])
def test_memory_returns_once_it_is_both_released_and_unmapped(start, order):
    before, handle = free_bytes(), back(start)
    steps = {"release": ("cuMemRelease", handle), "unmap": ("cuMemUnmap", start, PAGE)}
    for step, taken in zip(order, (PAGE, 0), strict=True):
        assert call(*steps[step]) == 0
        assert before - free_bytes() == taken


def test_calls_that_the_driver_refuses(start):
    back(start, 2 * PAGE)
    spare, released, out = create(), create(), byref(c_uint64())
    call("cuMemRelease", released)
    refused = {
        "a size that is not whole pages": ("cuMemCreate", out, PAGE // 2, ON_THE_CARD, 0),
        "no properties": ("cuMemCreate", out, PAGE, (c_int * 8)(), 0),
        "an alignment that is no power of two": ("cuMemAddressReserve", out, PAGE, 3 * PAGE, 0, 0),
        "over another mapping": ("cuMemMap", start + PAGE, PAGE, 0, spare, 0),
        "not on a page's edge": ("cuMemMap", start + 2 * PAGE + 4096, PAGE, 0, spare, 0),
        "past the reservation": ("cuMemMap", start + 7 * PAGE, 2 * PAGE, 0, create(2 * PAGE), 0),
        "more than the handle has": ("cuMemMap", start + 2 * PAGE, 2 * PAGE, 0, spare, 0),
        "from an offset": ("cuMemMap", start + 2 * PAGE, PAGE, PAGE, create(2 * PAGE), 0),
        "a released handle": ("cuMemMap", start + 2 * PAGE, PAGE, 0, released, 0),
        "a second release": ("cuMemRelease", released),
        "part of a mapping": ("cuMemUnmap", start, PAGE),
        "more than is mapped": ("cuMemUnmap", start, 3 * PAGE),
        "addresses that are still mapped": ("cuMemAddressFree", start, 8 * PAGE),
        "part of a reservation": ("cuMemAddressFree", make("cuMemAddressReserve", 2 * PAGE, 0, 0, 0), PAGE),
    }
    assert {why: call(*wrong) for why, wrong in refused.items()} == dict.fromkeys(refused, INVALID_VALUE)
    assert grant(start, 3 * PAGE) == INVALID_VALUE
    assert call("cuMemCreate", out, rig.CARD.total_bytes, ON_THE_CARD, 0) == OUT_OF_MEMORY
    assert call("cuMemUnmap", start, 2 * PAGE) == call("cuMemAddressFree", start, 8 * PAGE) == 0
    assert make("cuMemAddressReserve", PAGE, 64 * PAGE, 0, 0) % (64 * PAGE) == 0


def test_managed_memory_is_counted_apart_from_the_card(start):
    cuda.vgpu_peak_managed_bytes.restype = c_uint64
    before, size, card = free_bytes(), 2 * rig.CARD.total_bytes, 1  # cudaMemLocation, by value
    for _ in range(2):
        managed = make("cudaMallocManaged", size, 1)
        assert free_bytes() == before
        assert call("cudaMemPrefetchAsync", managed + 1, size - 1, card, 0, 0) == 0
        assert call("cudaMemAdvise", managed, size, 1, card) == 0
        assert call("cudaMemPrefetchAsync_v2", managed + 1, size, card, 0, 0) == INVALID_VALUE
        assert [call("cudaFree", managed) for _ in range(2)] == [0, INVALID_VALUE]
    assert cuda.vgpu_peak_managed_bytes() == size
