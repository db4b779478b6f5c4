"""The planner: its plans are sound and tight, and the same on every machine."""

import itertools
import random
import time
from pathlib import Path

import numpy as np
import omnimalloc
import pytest
from synthetic import (
    assert_no_overlap,
    chunk_lists,
    growing_cache,
    random_requests,
    rebinding_layers,
    trace_of,
    training_requests,
    varying_steps,
)

from alloclab.allocators.plan import REQUEST, Plan, PlanError
from alloclab.devices.libraries import library_path
from alloclab.devices.units import MIB
from alloclab.traces.format import Kind, Trace
from alloclab.traces.packing import exact, greedy, native, parameters
from alloclab.traces.packing.allowance import Allowance
from alloclab.traces.packing.blocks import UNPLACED, Blocks
from alloclab.traces.packing.periodic import repeating_offsets
from alloclab.traces.packing.planner import make_plan
from alloclab.traces.packing.searches import SEARCHES

AMPLE_STEPS = 10**9
SHAPES = {
    "random": lambda: random_requests(0, 400, 20),
    "training": lambda: training_requests(20),
    "varying steps": lambda: varying_steps(8, 24),
    "chunk lists": chunk_lists,
    "rebinding layers": rebinding_layers,
    "growing cache": lambda: growing_cache(8, 6),
}
each_search = pytest.mark.parametrize("search", SEARCHES)


def random_blocks(seed, count, longest_life):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 40) for _ in range(count)]
    ends = [min(start + rng.randint(1, longest_life), count) for start in range(count)]
    return Blocks(np.array(sizes), np.array(ends))


def blocks_of(trace):
    starts = trace.where(Kind.ALLOC)
    return Blocks(trace.events["bytes"][starts].astype(np.int64), np.searchsorted(starts, trace.ends[starts]))


def assert_sound(blocks, offsets):
    assert offsets.min() >= 0
    tops = offsets + blocks.sizes
    for block, end in enumerate(blocks.ends):
        later = slice(block + 1, end)
        assert ((tops[later] <= offsets[block]) | (tops[block] <= offsets[later])).all()


def checked_plan(trace):
    plan, addresses = make_plan(trace), np.zeros(len(trace), np.uint64)
    addresses[trace.where(Kind.ALLOC)] = plan.requests["offset"]
    assert_no_overlap(trace, addresses)
    return plan


@pytest.mark.parametrize("shape", SHAPES)
def test_plans_are_sound_by_brute_force_and_tight(shape):
    trace = trace_of(SHAPES[shape]())
    assert checked_plan(trace).size_bytes <= trace.peak_live_bytes + 4 * MIB


@pytest.mark.parametrize("steps", [0, 10**6, 10**7])
def test_plans_are_sound_wherever_the_steps_run_out(steps, monkeypatch):
    monkeypatch.setattr(parameters, "GREEDY_STEPS_A_BLOCK", 0)
    monkeypatch.setattr(parameters, "LEAST_GREEDY_STEPS", steps)
    monkeypatch.setattr(parameters, "SEARCH_STEPS", steps)
    for shape in SHAPES.values():
        trace = trace_of(shape())
        assert checked_plan(trace).size_bytes <= 1.5 * trace.peak_live_bytes


def test_traces_with_no_block_or_one():
    assert make_plan(trace_of([])).size_bytes == 0
    assert make_plan(trace_of([("only", 5)])).size_bytes == 5


def test_the_example_in_the_docs():
    trace = trace_of([("a", 2 * MIB), ("b", 2 * MIB), ("a", 0), ("c", 4 * MIB)])
    assert native.best_fit(blocks_of(trace)).tolist() == [0, 2 * MIB, 4 * MIB]
    assert make_plan(trace).requests["offset"].tolist() == [0, 4 * MIB, 0]


@pytest.mark.parametrize(
    "name",
    [
        "concat_smollm2",
        pytest.param("llama_checkpointing", marks=pytest.mark.slow),
        pytest.param("vit_accumulating", marks=pytest.mark.slow),
    ],
)
def test_searches_finish_what_greedy_packing_cannot(name):
    trace = Trace.load(Path(__file__).parents[1] / f"recorded/{name}.zip")
    enough = max(1.002 * trace.peak_live_bytes, trace.peak_live_bytes + 2 * MIB)
    assert make_plan(trace).size_bytes <= enough < make_plan(trace, searches=()).size_bytes


def hard_for_greedy_packing(search):
    if search.__name__ == "_repeat_layers":
        return blocks_of(trace_of(rebinding_layers()))
    return random_blocks(3, 60, 12)


@each_search
def test_each_search_reaches_the_peak_where_greedy_packing_does_not(search):
    blocks = hard_for_greedy_packing(search)
    start = greedy.solve(blocks, "omni")
    assert blocks.height(start) > blocks.peak()
    for offsets in search(blocks, blocks.peak(), start, Allowance(10**9)):
        assert_sound(blocks, offsets)
        if blocks.height(offsets) == blocks.peak():
            return
    pytest.fail("no packing was as low as the peak")


@each_search
def test_a_search_that_cannot_succeed_stops_when_its_steps_are_spent(search):
    blocks, allowance = blocks_of(trace_of(rebinding_layers(9))), Allowance(10**8)
    for offsets in search(blocks, blocks.peak() - 1, blocks.stacked(), allowance):
        assert_sound(blocks, offsets)
    assert -(10**7) < allowance.left < 10**8


def test_more_steps_continue_the_same_search():
    blocks = blocks_of(trace_of(rebinding_layers()))
    none, short, long = (
        [each.tolist() for each in repeating_offsets(blocks, blocks.peak(), Allowance(steps))]
        for steps in (0, 5 * 10**7, 2 * 10**8)
    )
    assert 0 == len(none) < len(short) < len(long) and long[: len(short)] == short


def test_planning_reads_no_clock_and_does_not_depend_on_threads(monkeypatch):
    """One trace is long enough for omnimalloc to use threads. In the other, searches are cut off by their steps."""
    trace, plans, limits = trace_of(rebinding_layers(64)), [], set()
    hard = trace_of(random_requests(3, 400, 100))
    monkeypatch.setattr(parameters, "LEAST_GREEDY_STEPS", 10**8)
    monkeypatch.setattr(parameters, "SEARCH_STEPS", 8 * 10**8)

    def noting_limits(function):
        def call(*arguments, **options):
            limits.add((function.__name__, options["timeout"], options["num_threads"]))
            return function(*arguments, **options)

        return call

    for name in ("greedy_pack_portfolio", "try_solve_many"):
        monkeypatch.setattr(exact, name, noting_limits(getattr(exact, name)))
    most_threads = omnimalloc.common.parallel.max_threads()
    for threads in (1, most_threads):
        omnimalloc.common.parallel.set_max_threads(threads)
        with monkeypatch.context() as clocks:
            for name, unit in itertools.product(("time", "monotonic", "perf_counter", "process_time"), ("", "_ns")):
                clocks.delattr(time, name + unit)
            plans.append([make_plan(each).requests.tobytes() for each in (trace, hard)])
    assert plans[0] == plans[1]
    assert limits == {("greedy_pack_portfolio", None, 1), ("try_solve_many", None, 1)}
    library = library_path("traces").read_bytes()  # has the name of every function that it calls elsewhere
    assert b"pack_reinsert" in library
    assert not [name for name in (b"_clock3now", b"clock_gettime", b"gettimeofday") if name in library]


def first_fit_by_brute_force(blocks, order, pinned):
    offsets, sizes, ends = pinned.tolist(), blocks.sizes.tolist(), blocks.ends.tolist()
    for block in (each for each in order if pinned[each] == UNPLACED):
        met = [
            other for other, at in enumerate(offsets) if at != UNPLACED and other < ends[block] and block < ends[other]
        ]
        taken = {address for other in met for address in range(offsets[other], offsets[other] + sizes[other])}
        offsets[block] = next(at for at in itertools.count() if taken.isdisjoint(range(at, at + sizes[block])))
    return offsets


def test_native_first_fit_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    for seed in range(120):
        blocks = random_blocks(seed, count=1 + seed % 50, longest_life=1 + seed % 37)
        order, best_fit = rng.permutation(len(blocks)), native.best_fit(blocks)
        assert_sound(blocks, best_fit)
        pinned = np.where(rng.random(len(blocks)) < 0.2, best_fit, UNPLACED)
        offsets = native.first_fit(blocks, order, pinned, 1 << 60, Allowance(AMPLE_STEPS))
        assert offsets.tolist() == first_fit_by_brute_force(blocks, order, pinned)


def test_native_first_fit_gives_up_when_too_high_or_out_of_steps():
    blocks, order, free = random_blocks(0, 200, 20), np.arange(200), np.full(200, UNPLACED)
    height = blocks.height(native.first_fit(blocks, order, free, 1 << 60, Allowance(AMPLE_STEPS)))
    assert native.first_fit(blocks, order, free, height + 1, Allowance(AMPLE_STEPS)) is not None
    assert native.first_fit(blocks, order, free, height, Allowance(AMPLE_STEPS)) is None
    assert native.first_fit(blocks, order, free, height + 1, Allowance(1000)) is None


def test_what_is_too_large_for_omnimalloc_is_packed_as_low_without_it(monkeypatch):
    problems = [random_blocks(seed, 500, 60) for seed in range(10)]
    theirs = sum(blocks.height(greedy.solve(blocks, "omni")) for blocks in problems)
    monkeypatch.setattr(parameters, "MOST_OMNIMALLOC_PAIRS", 0)
    monkeypatch.delattr(greedy, "solve")
    ours = sum(blocks.height(greedy.pack_greedily(blocks, 0, Allowance(AMPLE_STEPS))) for blocks in problems)
    assert ours <= 1.005 * theirs


def test_the_validator_agrees_with_brute_force():
    rng, verdicts = random.Random(0), set()
    for _ in range(2000):
        rows = [(rng.randint(1, 600), 256 * rng.randrange(8), start, start + rng.randint(1, 3)) for start in range(5)]
        clash = any(
            a[1] < b[1] + b[0] and b[1] < a[1] + a[0] and b[2] < a[3] for a, b in itertools.combinations(rows, 2)
        )
        verdicts.add(clash)
        if clash:
            with pytest.raises(PlanError, match="another block is using"):
                Plan(np.array(rows, REQUEST))
        else:
            assert Plan(np.array(rows, REQUEST)).size_bytes == max(size + offset for size, offset, *_ in rows)
    assert verdicts == {True, False}


def test_a_saved_plan_is_checked_again_on_loading(tmp_path):
    plan = make_plan(trace_of(training_requests()))
    plan.save(tmp_path / "plan.zip")
    np.testing.assert_array_equal(Plan.load(tmp_path / "plan.zip").requests, plan.requests)
    plan.requests["offset"] = 0
    plan.save(tmp_path / "plan.zip")
    with pytest.raises(PlanError):
        Plan.load(tmp_path / "plan.zip")
