"""The native backends by replay, with no torch: the RMM model against RMM's own code, remap, and planned."""

import random

import numpy as np
import oracle
import pytest
import rig
from synthetic import any_size, assert_no_overlap, random_requests, trace_of, training_requests

from alloclab.allocators.arena import Arena
from alloclab.allocators.plan import Plan
from alloclab.allocators.planned import Planned
from alloclab.allocators.remap import Remap
from alloclab.allocators.rmm_pool import RmmPool
from alloclab.devices.device import PAGE_BYTES
from alloclab.devices.units import GIB, MIB
from alloclab.traces.format import Kind
from alloclab.traces.packing.planner import make_plan
from alloclab.traces.replay import Replayer


def replay(allocator, trace, cap_bytes):
    try:
        outcome = Replayer(allocator, rig.CARD).run(trace, cap_bytes)
        return outcome, outcome.addresses, allocator.details()
    finally:
        allocator.close()


def least_budget(allocator, trace):
    try:
        return Replayer(allocator, rig.CARD).min_budget(trace)
    finally:
        allocator.close()


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("initial_fraction", [1.0, 0.3, 0.0])
@pytest.mark.parametrize(("cap_bytes", "runs_out"), [(2 * GIB, False), (150 * MIB, True)])
@pytest.mark.parametrize("seed", range(3))
def test_the_rmm_model_gives_rmms_own_addresses(seed, cap_bytes, runs_out, initial_fraction, streams):
    rng = random.Random(seed)
    trace = trace_of((*step, rng.randrange(streams)) for step in random_requests(seed, 20_000))
    real, real_addresses, _ = replay(oracle.RealPool(initial_fraction), trace, cap_bytes)
    model, addresses, _ = replay(RmmPool(initial_fraction), trace, cap_bytes)
    assert (real.failed_at is not None) == runs_out
    assert (model.failed_at, model.stats) == (real.failed_at, real.stats)
    np.testing.assert_array_equal(addresses, real_addresses)


@pytest.mark.parametrize("backend", [Arena, Remap, RmmPool])
def test_the_search_gives_a_budget_that_works_where_a_page_less_does_not(backend):
    trace = trace_of(random_requests(0, 3000))
    least = least_budget(backend(), trace)
    outcome, addresses, _ = replay(backend(), trace, least)
    assert outcome.failed_at is None
    assert_no_overlap(trace, addresses)
    assert replay(backend(), trace, least - PAGE_BYTES)[0].failed_at is not None


def gaps_between(blocks, slab_bytes):
    """The size and the start of each."""
    ends = [0, *(end for _, end in sorted(blocks))]
    starts = [*(start for start, _ in sorted(blocks)), slab_bytes]
    return [(start - end, end) for end, start in zip(ends, starts, strict=True) if start > end]


@pytest.mark.parametrize("sizes", [range(1, 5), range(1000, 1100), range(1, 20_000)])
@pytest.mark.parametrize("most_live", [6, 300])
def test_the_arena_takes_the_smallest_gap_that_will_do_and_the_lowest_of_equals(sizes, most_live):
    rng, steps, held = random.Random(0), [], []
    for name in range(3000):
        while len(held) > rng.randrange(most_live // 2, most_live * 2):
            steps.append((held.pop(rng.randrange(len(held))), 0))
        steps.append((name, 256 * rng.choice(sizes)))
        held.append(name)
    trace = trace_of(steps)
    outcome, addresses, _ = replay(Arena(), trace, 4 * GIB)
    assert outcome.failed_at is None
    offsets, live = addresses - addresses.min(), {}
    for (name, size, _, _, kind), offset in zip(trace.events.tolist(), offsets.tolist(), strict=True):
        if kind == Kind.ALLOC:
            room, start = min(gap for gap in gaps_between(live.values(), 4 * GIB) if gap[0] >= size)
            assert offset in (start, start + room - size)
            live[name] = offset, offset + size
        else:
            del live[name]


def test_more_streams_than_the_arena_has_lanes():
    trace = trace_of((*step, step[0] % 100) for step in random_requests(0, 2000))
    outcome, addresses, _ = replay(Arena(), trace, GIB)
    assert outcome.failed_at is None
    assert_no_overlap(trace, addresses)


@pytest.mark.parametrize("seed", range(3))
def test_remap_fits_every_cap_from_its_least_and_takes_no_more_of_a_larger_one(seed):
    trace = trace_of((*step, step[0] % 3) for step in random_requests(seed, 2000))
    least = least_budget(Remap(), trace)
    assert trace.peak_live_bytes <= least < 1.05 * trace.peak_live_bytes
    for pages in (*range(-8, 24), 4000):
        outcome, _, details = replay(Remap(), trace, least + pages * PAGE_BYTES)
        assert (outcome.failed_at is None) == (pages >= 0)
        assert pages < 0 or (outcome.stats.peak_reserved_bytes, details["page_moves"]) == (least, 0)


def test_remap_wastes_nothing_on_blocks_of_whole_pages():
    trace = trace_of(
        (name, size % 50 * PAGE_BYTES + PAGE_BYTES if size else 0) for name, size in random_requests(0, 3000)
    )
    assert least_budget(Remap(), trace) == trace.peak_live_bytes < least_budget(Arena(), trace)


def planned_for(steps):
    allocator = Planned()
    allocator.in_use = make_plan(trace_of(steps))
    return allocator


def test_a_right_plan_wastes_less_than_a_page_and_always_hits():
    trace, allocator = trace_of(training_requests()), planned_for(training_requests())
    least = least_budget(allocator, trace)
    assert least < trace.peak_live_bytes + PAGE_BYTES + 256 * 30
    assert replay(allocator, trace, least)[2]["plan_hit_rate"] == 1


def spoil(steps, how, rng):
    at = rng.choice([i for i in range(20, len(steps) - 30) if steps[i][1] and steps[i + 1][1]])
    name, size = steps[at]
    freed = steps.index((name, 0))
    if how == "extra":
        steps[at:at] = [(extra := ("extra", rng.random()), rng.choice([size, any_size(rng)])), (extra, 0)]
    elif how == "missing":
        del steps[freed], steps[at]
    elif how == "resized":
        steps[at] = name, size + rng.choice([-size // 2, 5000]) or 1
    elif how == "reordered":
        steps[at : at + 2] = steps[at + 1], steps[at]
    elif how == "freed late":
        steps.insert(freed + 12, steps.pop(freed))
    elif how == "detour":
        steps[at:at] = [((rng.random(), i), 999 + i) for i in range(50)]
    elif how == "skipped ahead":
        skipped = {name for name, size in steps[at : at + 150] if size}
        steps[:] = [step for step in steps if step[0] not in skipped]


DEVIATIONS = {
    "extra": 3,
    "missing": 3,
    "resized": 2,
    "reordered": 4,
    "freed late": 7,
    "detour": 56,
    "skipped ahead": 25,
}


@pytest.mark.parametrize(("how", "most_misses"), DEVIATIONS.items())
@pytest.mark.parametrize("seed", range(8))
def test_one_deviation_is_safe_and_the_plan_picks_up_again(seed, how, most_misses):
    steps = list(training_requests(8))
    allocator = planned_for(steps)
    spoil(steps, how, random.Random(seed))
    outcome, addresses, details = replay(allocator, trace := trace_of(steps), GIB)
    assert outcome.failed_at is None
    assert_no_overlap(trace, addresses)
    assert details["plan_misses"] <= most_misses


@pytest.mark.parametrize("seed", range(10))
def test_many_deviations_with_little_spare_room_are_safe(seed):
    steps, rng = list(training_requests(8)), random.Random(seed)
    allocator = planned_for(steps)
    for how in rng.choices(["extra", "missing", "resized", "freed late"], k=40):
        spoil(steps, how, rng)
    trace = trace_of(steps)
    outcome, addresses, details = replay(allocator, trace, least_budget(allocator, trace))
    assert outcome.failed_at is None
    assert_no_overlap(trace, addresses)
    assert 0.3 < details["plan_hit_rate"] < 1


def test_more_steps_than_were_planned():
    details = replay(planned_for(training_requests(3)), trace_of(training_requests(30)), GIB)[2]
    assert details["plan_hit_rate"] > 0.85


def test_even_a_plan_that_overlaps_itself_is_safe():
    trace, allocator = trace_of(training_requests()), planned_for(training_requests())
    assert isinstance(allocator.in_use, Plan)
    allocator.in_use.requests["offset"] = 0
    outcome, addresses, _ = replay(allocator, trace, GIB)
    assert outcome.failed_at is None
    assert_no_overlap(trace, addresses)
