"""Which keys a sweep says matter, and which trials it recommends."""

import json
import re
from dataclasses import replace

import pytest
from in_process import alloclab_here
from made_up_sweeps import FITS, MAIN_SWEEP, result_like_the_main_sweeps, sweep_of

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports.effects import effects_of
from alloclab.experiments.reports.measures import least_budget_of
from alloclab.experiments.reports.recommendations import recommendations_of
from alloclab.experiments.reports.terminal_sweep import print_sweep

OOM = {"status": "oom", "device_kind": "virtual", "oom": {"verdict": "capacity", "live_bytes": 1}}


def said(sweep):
    return {effect.key: "; ".join(effect.sentences) for effect in effects_of(sweep)}


def test_the_main_sweep_names_utilization_first_and_recommends_pytorchs_allocator(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sweep = sweep_of(MAIN_SWEEP, result_like_the_main_sweeps)
    effects = said(sweep)
    assert list(effects) == ["utilization", "num_kv_buffers", "chunk_size", "allocator"]
    assert (effects["allocator"], "memory" in effects["utilization"]) == ("no effect", False)
    (best,) = recommendations_of(sweep)
    assert best.row.name == "allocator=caching chunk_size=1024 num_kv_buffers=1 utilization=0.9"

    print_sweep(sweep, [best])
    printed = capsys.readouterr().out
    assert max(len(line) for line in printed.splitlines() if best.command not in line) <= 80
    cells = [line.replace("*", "").split() for line in printed.partition("Decode in ms")[2].splitlines()[3:11]]
    shown = [line[column] for column in (3, 4, 5) for line in cells]
    assert shown == [f"{1000 * row.result['est_decode_s_per_token']:.0f}" for row in sweep.rows]


def test_an_effect_that_needs_another_setting_names_it():
    def result(params):
        return FITS | {
            "min_budget_bytes": (21 if params == {"allocator": "caching", "runtime": "concat"} else 20) * GIB
        }

    sweep = sweep_of({"allocator": ["caching", "remap"], "runtime": ["layerwise", "concat"]}, result)
    assert said(sweep)["allocator"] == (
        "memory: up to 5.0%, only with runtime=concat (least cap 20.00 GiB at remap, 21.00 GiB at caching)"
    )


def test_fit_comes_before_any_figure():
    def result(params):
        return OOM if params["chunk"] == 2 else FITS | {"est_prefill_s": 10 ** params["block_size"]}

    effects = said(sweep_of({"block_size": [1, 2], "chunk": [1, 2]}, result))
    assert list(effects) == ["chunk", "block_size"]
    assert (
        effects["chunk"] == "fit: decides it in 2 of 2 comparisons. In the first, the job fits with 1, and not with 2"
    )


@pytest.mark.parametrize(
    ("key", "results", "why"),
    [
        ("allocator", [FITS, FITS], "min_budget=true"),  # live memory cannot tell allocators apart
        ("chunk", [FITS, {"status": "failed"}], "too few"),
        ("chunk", [OOM, OOM], "min_budget=true"),
    ],
)
def test_what_was_not_measured_is_not_called_no_effect(key, results, why):
    (effect,) = effects_of(sweep_of({key: [0, 1]}, lambda params: results[params[key]]))
    assert not effect.is_none and why in effect.sentences[0]


def test_a_difference_within_the_spread_of_a_measurement_is_none():
    def measured(spread):
        timing = {"device_kind": "cuda", "tokens": 100, "prefill_spread": spread}
        return sweep_of({"chunk": [100, 103]}, lambda params: FITS | timing | {"prefill_tokens_per_s": params["chunk"]})

    assert said(measured(0.05)) == {"chunk": "no effect"}
    assert said(measured(0.005))["chunk"].startswith("prefill: 3.0%")


def test_an_allocator_is_compared_though_it_lacks_a_swept_option():
    axes = {"allocator": ["caching", "rmm"], "allocator.max_split_size_mb": [64, 128]}
    sweep = sweep_of(axes, lambda params: FITS | {"min_budget_bytes": (20 + (params["allocator"] == "rmm")) * GIB})
    sweep = replace(sweep, rows=[*sweep.rows[:2], replace(sweep.rows[2], params={"allocator": "rmm"})])
    assert [text[:18] for text in said(sweep).values()] == ["memory: up to 5.0%", "no effect"]


@pytest.mark.parametrize(("saving", "chosen"), [(0.005, "num_kv_buffers=4"), (0.02, "num_kv_buffers=2")])
@pytest.mark.parametrize("field", ["peak_live_bytes", "est_prefill_s"])
def test_the_default_is_recommended_unless_another_is_over_1_percent_better(field, saving, chosen):
    usual = FITS | {"est_prefill_s": 10}
    other = usual | {field: usual[field] * (1 - saving)}
    sweep = sweep_of({"num_kv_buffers": [2, 4]}, lambda params: usual if params["num_kv_buffers"] == 4 else other)
    assert [each.row.name for each in recommendations_of(sweep)] == [chosen]


@pytest.mark.parametrize("new_tokens", [16, 1000])
def test_prefill_and_decode_can_favour_different_trials(new_tokens):
    times = {1: (10.0, 0.30), 2: (14.05, 0.20)}

    def result(params):
        prefill, decode = times[params["chunk"]]
        return FITS | {"est_prefill_s": prefill, "est_decode_s_per_token": decode, "new_tokens": new_tokens}

    def faster_at(tokens):
        return min(times, key=lambda chunk: times[chunk][0] + (tokens - 1) * times[chunk][1])

    first, second = recommendations_of(sweep_of({"chunk": [1, 2]}, result))
    turn = int(re.search(r"\d+", second.when)[0])
    beyond = turn + (1 if second.when.startswith("up to") else -1)
    assert first.row.params["chunk"] == faster_at(new_tokens) == faster_at(beyond)
    assert second.row.params["chunk"] == faster_at(turn) != faster_at(beyond)


@pytest.mark.parametrize("change", [{"lossy": ["kv_format=k4v4"]}, {"levers": {"autocast": {"changed": True}}}])
def test_a_lossy_trial_says_so_and_is_recommended_only_if_no_exact_one_fits(capsys, change):
    lossy = FITS | {"est_prefill_s": 1} | change
    for exact, chosen in ((FITS | {"est_prefill_s": 2}, "exact"), (OOM, "k4v4")):
        results = {"exact": exact, "k4v4": lossy}
        sweep = sweep_of({"kv_format": list(results)}, lambda params, results=results: results[params["kv_format"]])
        (best,) = recommendations_of(sweep)
        assert (best.row.params["kv_format"], "is lossy" in best.text) == (chosen, chosen == "k4v4")
        print_sweep(sweep, [])
        assert re.search("k4v4 +fits, lossy", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("allocator", ["expandable", "arena"])
def test_the_least_budget_that_is_shown_can_be_given_as_budget(job, allocator):
    program = "import torch\nkept = [torch.empty(300 << 20, dtype=torch.uint8, device=0) for _ in range(5)]"
    shown = least_budget_of(job(program, f"allocator={allocator} min_budget=true")).replace(" ", "")
    assert job(program, f"allocator={allocator} budget={shown}")["status"] == "ok"
    assert 1500 * MIB + 371 * MIB <= float(shown.removesuffix("GiB")) * GIB < 1600 * MIB + 371 * MIB


@pytest.mark.slow
def test_json_is_alone_on_standard_output(tmp_path, small_log):
    job = f"workload=snapshot workload.path={small_log}"
    one = alloclab_here(tmp_path, f"--json {job} allocator=arena")
    assert json.loads(one.out) | {"folder": one.results[0]["folder"]} == one.results[0]
    sweep = alloclab_here(tmp_path, f"-m {job} allocator=arena,planned budget=1GiB,2GiB --json")
    answer = json.loads(sweep.out)
    assert [each["params"]["allocator"] for each in answer["trials"]] == ["arena"] * 2 + ["planned"] * 2
    assert (answer["recommended"], answer["no_effect"], "Recommended" in sweep.err) == ([2], ["budget"], True)
