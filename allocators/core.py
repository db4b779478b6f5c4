"""ctypes bindings for native/api.h."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from ..devices.libraries import library_path


class WrapperStats(ctypes.Structure):
    _fields_ = tuple(
        (field, c_uint64)
        for field in (
            *("live_bytes", "peak_live_bytes", "allocations"),
            *("reserved_bytes", "peak_reserved_bytes"),
            *("ooms", "oom_requested_bytes", "oom_live_bytes", "oom_reserved_bytes", "oom_largest_free_bytes"),
            *("refused_shares", "peak_foreign_bytes"),
        )
    )


class BooksEntry(ctypes.Structure):
    _fields_ = (
        *((field, c_uint64) for field in ("address", "bytes", "stream", "time_us")),
        ("site", c_uint32),
        *((field, c_uint16) for field in ("card", "is_free")),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "wrapper_use_current_card": (c_char_p,),
    "wrapper_call_backend": (c_char_p, c_void_p),
    "wrapper_can_shrink": (None, c_void_p, c_void_p),
    "wrapper_open": (None, c_void_p, c_void_p, c_void_p, c_size_t),
    "wrapper_try_allocate": (c_void_p, c_size_t, c_int, c_void_p),
    "wrapper_deallocate": (None, c_void_p, c_size_t, c_int, c_void_p),
    "wrapper_record_stream": (None, c_void_p, c_void_p),
    "wrapper_limit": (None, c_size_t),
    "wrapper_note_reserved": (None, c_size_t),
    "wrapper_ask_for_reserved": (None, c_void_p, c_int),
    "wrapper_trace": (None, c_void_p, c_size_t, c_uint32),
    "wrapper_take_events": (c_size_t, c_void_p, c_size_t),
    "overlay_switch_on": (c_char_p, c_char_p),
    "overlay_prove": (c_char_p,),
    "overlay_open_at_first_request": (None, c_void_p),
    "books_record": (None, c_void_p, c_size_t, c_int),
    "books_read": (c_void_p, c_void_p, c_void_p),
    "torch_caching_allocate": (c_void_p, c_size_t, c_int, c_void_p),
    "torch_caching_deallocate": (None, c_void_p, c_size_t, c_int, c_void_p),
    "sites_start": (None, ctypes.py_object),
    "sites_start_for_history": (None, ctypes.py_object),
    "planned_open": (c_int, c_size_t, c_void_p, c_void_p, c_size_t),
    "planned_rewind": (None, c_size_t),
    "planned_hits": (c_uint64,),
    "planned_misses": (c_uint64,),
    "remap_open": (c_char_p, c_size_t),
    "remap_prove_aliases": (c_char_p,),
    "remap_page_moves": (c_uint64,),
    "rmm_model_open": (c_int, c_size_t, c_size_t),
    "rmm_model_pool_size": (c_size_t,),
}


@functools.cache
def core() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path("allocators")))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@contextmanager
def choosing(card: int) -> Iterator[ctypes.CDLL]:
    """The library, whose functions then act on this card."""
    library = core()
    before = library.wrapper_choose_card(card)
    try:
        yield library
    finally:
        library.wrapper_choose_card(before)


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
