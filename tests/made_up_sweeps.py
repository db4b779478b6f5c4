"""Sweeps whose results are a function of their settings, for tests of what is said about them."""

import itertools
from pathlib import Path

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports.sweep_data import Row, Sweep

MAIN_SWEEP = {
    "allocator": ["caching", "expandable", "rmm"],
    "chunk_size": [1024, 4096],
    "num_kv_buffers": [1, 4],
    "utilization": [0.75, 0.9],
}
FITS = {"status": "ok", "device_kind": "virtual", "allocator": "caching", "peak_live_bytes": 20 * GIB}


def result_like_the_main_sweeps(params):
    """RMM needs 14 MiB less. Whatever leaves less KV on the card slows decode."""
    working = 16 * GIB + params["num_kv_buffers"] * 256 * MIB + params["chunk_size"] // 1024 * 64 * MIB
    live = int(params["utilization"] * 23) * GIB
    least = live + (0 if params["allocator"] == "rmm" else 14 * MIB)
    return FITS | {
        "allocator": params["allocator"],
        "allocator_source": "model" if params["allocator"] == "rmm" else "real",
        "peak_live_bytes": live,
        "resident_kv_bytes": live - working,
        "min_budget_bytes": least,
        "need": least / live,
        "new_tokens": 16,
        "est_prefill_s": 30.7,
        "est_decode_s_per_token": (8 * GIB - live + working) / 25e9,
    }


def sweep_of(axes, result_of):
    rows = []
    for values in itertools.product(*axes.values()):
        params = dict(zip(axes, values, strict=True))
        overrides = [f"{key}={value}" for key, value in params.items()]
        rows.append(Row(" ".join(overrides), params, overrides, Path(), result_of(params)))
    return Sweep("", "", "", list(axes), rows, len(rows))
