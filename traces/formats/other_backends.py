"""Reads the figures in the messages of allocators that are not PyTorch's for CUDA. programs.py has their wordings."""

from __future__ import annotations

from ...devices.units import GIB, format_bytes
from ..oom_record import OomRecord, oom_record
from . import torch_messages
from .log_text import Message, pattern, size_in

_LARGEST_XPU_BLOCK_BYTES = 4 * GIB  # on Arc's A series
_TORCH_BACKENDS = {"xpu": "XPU", "npu": "NPU", "mlu": "MLU", "musa": "MUSA", "hip": "HIP"}


def caching(message: Message) -> OomRecord:
    """Every backend of PyTorch words its message as CUDA's does, after its own name."""
    oom = torch_messages.caching(message)
    if not (name := next((name for word, name in _TORCH_BACKENDS.items() if message.before(4).endswith(word)), None)):
        return oom
    is_one_block = oom.get("obstacle") == "driver" and oom.get("requested_bytes", 0) >= _LARGEST_XPU_BLOCK_BYTES
    if name == "XPU" and is_one_block:
        oom["obstacle"] = "xpu block"
        oom["cause"] = "the card has room, but Intel's Arc cards refuse any single block of 4 GiB or more"
    return oom | {"backend": name}


def mps(message: Message) -> OomRecord:
    """Older releases write GB for GiB."""
    text = pattern(r"(?<=\d[kmg])b").sub("ib", message.text[:300])
    live, other = size_in(text, "mps allocated #"), size_in(text, "other allocations #")
    limit, requested = size_in(text, "max allowed #"), size_in(text, "tried to allocate #")
    oom = oom_record({"requested_bytes": requested})
    if live is None or other is None or limit is None or requested is None:
        return oom
    total = format_bytes(live + other + requested)
    oom["cause"] = (
        f"with this request PyTorch's MPS allocator would hold {total}, and its limit is {format_bytes(limit)}"
    )
    if other > live:
        oom["remarks"] = [f"{format_bytes(other)} of that is not tensors, but Metal's own, such as cached graphs"]
    return oom | {"live_bytes": live + other, "cap_bytes": limit}


def xla(message: Message) -> OomRecord:
    requested = size_in(message.text[:200], "(?:trying|attempting) to (?:allocate|reserve) #", "allocating #")
    return oom_record({"requested_bytes": requested})


def tensorflow(message: Message) -> OomRecord:
    """Its allocator logs the size, and the error then gives the shape."""
    logged = "ran out of memory trying to allocate #"
    requested = size_in(message.text[:100], logged) or size_in(
        message.before(60_000).rpartition("allocator(")[2], logged
    )
    return oom_record({"requested_bytes": requested})


def onnx_runtime(message: Message) -> OomRecord:
    size = pattern(r"(?:requested bytes of|buffer of size) (\d{1,20})").search(message.text[:100])
    return {"requested_bytes": int(size[1])} if size else {}


def on_chip(message: Message) -> OomRecord | None:
    """Triton says the same of registers and threads."""
    sizes = pattern(r"required (\d{1,9}),? hardware limit (\d{1,9})").search(message.text[:300])
    if not sizes or pattern("^out of resource (threads|registers|tensor memory)").match(message.text):
        return None
    needs = f"{int(sizes[1]):,} bytes of on-chip shared memory, and this card gives a block {int(sizes[2]):,}"
    return {"cause": f"a Triton kernel needs {needs}. The card's own memory is not the cause"}
