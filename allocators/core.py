"""ctypes bindings for native/api.h."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from ..devices.libraries import library_path


class WrapperStats(ctypes.Structure):
    _fields_ = tuple(
        (field, c_uint64)
        for field in (
            *("live_bytes", "peak_live_bytes", "allocations"),
            *("ooms", "oom_requested_bytes", "oom_live_bytes", "oom_largest_free_bytes"),
            "refused_cards",
        )
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "wrapper_use_current_card": (c_char_p,),
    "wrapper_open_at_first_request": (None, c_void_p),
    "wrapper_on_empty_cache": (None, c_void_p),
    "wrapper_open": (None, c_void_p, c_void_p, c_void_p, c_size_t),
    "wrapper_try_allocate": (c_void_p, c_size_t, c_int, c_void_p),
    "wrapper_deallocate": (None, c_void_p, c_size_t, c_int, c_void_p),
    "wrapper_record_stream": (None, c_void_p, c_void_p),
    "wrapper_observe_ooms": (None, c_void_p),
    "wrapper_observe_allocations": (None, c_void_p),
    "wrapper_trace": (None, c_void_p, c_size_t),
    "wrapper_take_events": (c_size_t, c_void_p, c_size_t),
    "torch_caching_allocate": (c_void_p, c_size_t, c_int, c_void_p),
    "torch_caching_deallocate": (None, c_void_p, c_size_t, c_int, c_void_p),
    "sites_start": (None, ctypes.py_object),
    "planned_open": (c_int, c_size_t, c_void_p, c_void_p, c_size_t),
    "planned_rewind": (None, c_size_t),
    "planned_hits": (c_uint64,),
    "planned_misses": (c_uint64,),
    "remap_open": (c_char_p, c_size_t),
    "remap_reserved_bytes": (c_uint64,),
    "remap_peak_reserved_bytes": (c_uint64,),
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


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
