"""Private pools in snapshots, in traces and in what a replay is asked for."""

import pytest

from alloclab.devices.units import MIB
from alloclab.traces.format import Kind, Trace
from alloclab.traces.formats.export import to_snapshot
from alloclab.traces.formats.private_pools import private_streams, with_pools_held
from alloclab.traces.formats.snapshot import from_snapshot

POOL, COMMON = 1 << 40, 1 << 41


def event(action, address, mib, named):
    pool = {"pool_id": (0, int(address == POOL))} if named else {}
    return {"action": action, "addr": address, "size": mib * MIB, "stream": 0, **pool}


def segment(address, mib):
    blocks = [{"size": mib * MIB, "state": "inactive"}]
    return {"address": address, "total_size": mib * MIB, "segment_pool_id": (0, int(address == POOL)), "blocks": blocks}


def use(address, mib, named):
    return [event(action, address, mib, named) for action in ("segment_alloc", "alloc", "free_completed")]


@pytest.mark.parametrize("skipped", [0, 1, 3])  # the recording began before, in and after the use of the pool
@pytest.mark.parametrize("named", [True, False])  # older releases name no pool in events
def test_a_pool_keeps_its_segment_after_its_tensor_is_freed(tmp_path, named, skipped):
    events = (use(POOL, 100, named) + use(COMMON, 60, named))[skipped:]
    trace = from_snapshot({"segments": [segment(POOL, 100), segment(COMMON, 60)], "device_traces": [events]}, None)
    trace.save(tmp_path / "trace.zip")
    for each in (Trace.load(tmp_path / "trace.zip"), from_snapshot(to_snapshot(trace), None)):
        held = with_pools_held(each)
        assert (each.peak_live_bytes, held.peak_live_bytes) == ((60 if skipped == 3 else 100) * MIB, 160 * MIB)
        assert held.live_before(len(held))["bytes"].tolist() == [100 * MIB]
    assert len(with_pools_held(trace).live_before(with_pools_held(trace).start_events)) == min(skipped, 1)


def test_a_pool_that_is_given_back_holds_nothing_and_phases_keep_their_place():
    events = [*use(POOL, 100, True), event("segment_free", POOL, 100, True), *use(COMMON, 60, True)]
    trace = from_snapshot({"segments": [segment(COMMON, 60)], "device_traces": [events]}, None)
    trace.phases = [(int(trace.where(Kind.ALLOC)[-1]), "second")]
    held = with_pools_held(trace)
    assert held.peak_live_bytes == 100 * MIB and not len(held.live_before(len(held)))
    assert held.phases == [(held.where(Kind.ALLOC)[-1], "second")]


def test_a_trace_without_pools_is_left_as_it_is():
    trace = from_snapshot({"segments": [segment(COMMON, 60)], "device_traces": [use(COMMON, 60, True)]}, None)
    assert not len(private_streams(trace)) and with_pools_held(trace) is trace


@pytest.mark.parametrize("allocator", ["caching", "remap", pytest.param("expandable", marks=pytest.mark.slow)])
def test_the_least_budget_has_room_for_the_pool(job, allocator):
    program = (
        "import torch\ntake = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
        "with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):\n    take(1000), take(1)\ntake(600)"
    )
    result = job(program, f"allocator={allocator} min_budget=true")
    assert result["min_budget_bytes"] == result["peak_reserved_bytes"] == 1602 * MIB
