"""The rules that turn runs into a status, a headline and doubts. Every run is made up, and no process starts."""

import dataclasses
import json
import subprocess

import pytest

from alloclab.devices.units import GIB, MIB
from alloclab.trials.conclusion import Conclusion, conclude
from alloclab.trials.conclusion.ranks import held_by_others, together
from alloclab.trials.findings import read_record
from alloclab.trials.findings.base import Room
from alloclab.trials.findings.guessed import OtherAnswer
from alloclab.trials.findings.libraries import AssumedDtype, RecurrentLayers
from alloclab.trials.findings.unseen import (
    CaughtOom,
    FailedAfterShortening,
    Growth,
    NoEnd,
    OneStep,
    Refused,
    StoppedEarly,
)
from alloclab.trials.records.result_shape import is_result
from alloclab.trials.run import (
    FINISHED,
    STOPPED_BY_USER,
    Ending,
    Guess,
    How,
    Purpose,
    Run,
    Suspect,
    hand_over,
    take_over,
)

CARD = {"workload": "script", "device": "t", "device_kind": "virtual", "device_bytes": 11 * GIB, "cap_bytes": 10 * GIB}
OOM = Ending(How.OUT_OF_MEMORY, "no room", {"verdict": "capacity", "live_bytes": 9 * GIB, "requested_bytes": 3 * GIB})
CRASH, TIMEOUT = Ending(How.FAILED, "AssertionError: no"), Ending(How.TIMED_OUT, "too slow")
BRANCH, SIZE, ROUTING = (Guess("job.py:7", kind, GIB) for kind in ("branch", "size", "routing"))


@pytest.fixture(autouse=True)
def _no_process(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")


NO_END = NoEnd("a.py:7", 500)


def run(ending=FINISHED, *findings, gib=4, purpose=Purpose.MEASURED, guesses=(), suspect=None, **figures):
    figures = CARD | {"peak_live_bytes": int(gib * GIB)} | figures
    return Run(ending, figures, findings, tuple(guesses), suspect, purpose=purpose)


def of(*runs):
    return conclude(None, runs)


@pytest.mark.parametrize(
    ("one", "headline", "codes"),
    [
        (run(), "ok: fits", []),
        (run(FINISHED, RecurrentLayers()), "ok: fits", []),
        (run(FINISHED, StoppedEarly(3), steps=3), "ok: fits for the first 3 steps", ["stopped_early"]),
        (run(FINISHED, NO_END, steps=9, shortened_at=4), "ok: fits for the first 4 steps", ["stopped_early"]),
        (run(FINISHED, StoppedEarly(3)), "ok, with doubts: it may not fit", ["stopped_early"]),
        (
            run(FINISHED, OneStep(), StoppedEarly(1), steps=1),
            "ok, with doubts: it may not fit",
            ["one_step", "stopped_early"],
        ),
        (
            run(CRASH, FailedAfterShortening("no")),
            "ok, with doubts: the job failed after we shortened it",
            ["failed_after_shortening"],
        ),
        (run(STOPPED_BY_USER, FailedAfterShortening("no")), "failed", ["failed_after_shortening"]),
        (run(FINISHED, Growth(MIB, "a.py:1", 99_999)), "ok, with doubts: it may not fit", ["growth"]),
        (run(FINISHED, Growth(MIB, "a.py:1")), "ok: fits", []),
        (run(FINISHED, AssumedDtype()), "ok: fits", []),
        (run(OOM, AssumedDtype()), "oom: does not fit, with doubts", ["assumed_dtype"]),
        (run(OOM, StoppedEarly(3), CaughtOom(GIB, "", 0)), "oom: does not fit", []),
        (run(OOM._replace(oom=OOM.oom | {"caveats": ["a"]})), "oom: does not fit, with doubts", ["unclear_message"]),
        (run(CRASH), "failed", []),
        (run(TIMEOUT), "timeout", []),
        (run(Ending(How.REFUSED, "two cards")), "unsupported", []),
    ],
)
def test_one_run_has_the_same_headline_and_doubts_before_and_after_it_is_stored(one, headline, codes):
    result = json.loads(json.dumps(of(one).to_result()))
    assert is_result(result)
    for conclusion in (of(one), Conclusion.of(result)):
        assert (conclusion.headline, conclusion.doubt_codes) == (headline, codes)
    assert [each["code"] for each in result["findings"] if each["weight"] == "doubt"] == codes
    assert ("reason" in result) == (result["status"] != "ok")


def test_a_stored_doubt_without_a_code_is_still_a_doubt():
    assert Conclusion.of({"status": "ok", "steps": 3, "doubts": ["old"]}).headline == "ok, with doubts: it may not fit"


def test_findings_are_stored_with_their_weight_and_data():
    result = of(run(FINISHED, NO_END, NO_END, AssumedDtype(), Growth(MIB, "a.py:1"))).to_result()
    assert result["findings"] == [
        {"code": "stopped_early", "weight": "doubt", "data": {"line": "a.py:7", "step": 500, "kind": "no_end"}},
        {"code": "assumed_dtype", "weight": "inexact", "data": {}},
        {"code": "growth", "weight": "note", "data": {"step_bytes": MIB, "line": "a.py:1"}},
    ]
    assert [len(result[key]) for key in ("doubts", "inexact", "notes")] == [1, 1, 1]


def test_a_job_that_caught_an_oom_did_not_fit_as_it_was_given():
    caught = of(run(FINISHED, CaughtOom(GIB, "a.py:1", 0)))
    assert (caught.fits, caught.fits_as_given, of(run()).fits_as_given) == (True, False, True)


@pytest.mark.parametrize(("findings", "seen"), [((), True), ((OneStep(),), True), ((Refused(["x"]),), False)])
def test_the_end_is_seen_only_if_nothing_cut_the_job_short(findings, seen):
    assert ("end" in of(run(FINISHED, *findings, steps=5)).figures.get("seen", ())) == seen


def other_side(*arguments, guess=BRANCH, **figures):
    return run(*arguments, purpose=Purpose.OTHER_SIDE, guesses=[guess], **figures)


@pytest.mark.parametrize(
    ("first", "others", "code", "said"),
    [
        (FINISHED, [], "guessed_branch", "was not run with other answers"),
        (FINISHED, [other_side(TIMEOUT)], "guessed_branch", "did not finish with other answers"),
        (FINISHED, [other_side(gib=4.07)], None, ""),
        (FINISHED, [other_side(gib=1)], None, ""),
        (FINISHED, [other_side(gib=4.1)], "guessed_branch", "still fits, and peaks at 4.10 GiB"),
        (FINISHED, [other_side(OOM, guess=SIZE)], "guessed_size", "needs at least 12.00 GiB"),
        (OOM, [other_side(gib=5)], "guessed_branch", "the job fits, and peaks at 5.00 GiB"),
        (OOM, [other_side(OOM)], None, ""),
    ],
)
def test_a_guess_is_a_doubt_until_another_answer_shows_that_it_is_harmless(first, others, code, said):
    conclusion = of(run(first, guesses=[BRANCH]), *others)
    assert conclusion.doubt_codes == ([code] if code else [])
    assert all(said in doubt and "job.py:7" in doubt for doubt in conclusion.doubts)


@pytest.mark.parametrize(
    ("worst", "weight"), [(FINISHED, "inexact"), (OOM, "doubt"), (CRASH, "doubt"), (None, "doubt")]
)
def test_even_routing_is_a_doubt_unless_the_worst_fits_too(worst, weight):
    later = [run(worst, purpose=Purpose.WORST_ROUTING)] if worst else []
    (remark,) = of(run(guesses=[ROUTING]), *later).remarks
    assert (remark.code, remark.weight) == ("even_routing", weight)


@pytest.mark.parametrize(
    ("error", "retry", "status", "codes"),
    [
        ("AssertionError", FINISHED, "ok", ["guessed_branch"]),
        ("AssertionError", OOM, "oom", ["guessed_branch"]),
        ("AssertionError", CRASH, "unsupported", []),
        ("NameError", CRASH, "failed", []),
        ("NameError", Ending(How.FAILED, "another error"), "unsupported", []),
        ("AssertionError", STOPPED_BY_USER, "failed", []),
    ],
)
def test_a_failure_on_a_placeholder_is_not_blamed_on_the_job(error, retry, status, codes):
    first = run(CRASH, suspect=Suspect("job.py:7", error))
    conclusion = of(first, run(retry, OtherAnswer("job.py:7", "no"), purpose=Purpose.OTHER_ANSWER))
    assert (conclusion.status, conclusion.doubt_codes) == (status, codes)


@pytest.mark.parametrize(
    ("ending", "gib", "uncapped", "note"),
    [
        (FINISHED, 15, {"peak_live_bytes": 15 * GIB, "perfect_allocator_finishes": False}, None),
        (FINISHED, 5, None, "not the same job"),
        (TIMEOUT, 15, None, "the uncapped run ended as timeout: too slow"),
    ],
)
def test_an_uncapped_run_counts_only_if_it_shows_the_whole_job(ending, gib, uncapped, note):
    conclusion = of(run(OOM), run(ending, gib=gib, purpose=Purpose.UNCAPPED))
    assert (conclusion.status, conclusion.oom.get("uncapped")) == ("oom", uncapped)
    assert [note in each for each in conclusion.sentences("note")] == ([True] if note else [])
    assert "uncapped" not in OOM.oom


def test_what_only_the_uncapped_run_found_is_a_note():
    uncapped = run(FINISHED, RecurrentLayers(), OneStep(), gib=15, purpose=Purpose.UNCAPPED)
    conclusion = of(run(OOM, RecurrentLayers()), uncapped)
    assert conclusion.sentences("note") == [f"in the uncapped run: {OneStep().sentence()}"]
    assert (conclusion.headline, len(conclusion.sentences("inexact"))) == ("oom: does not fit", 1)


def test_the_fullest_rank_stands_for_all_and_the_others_add_their_doubts():
    whole = of(together({0: run(FINISHED, OneStep(), gib=2), 7: run(gib=5), 3: run(CRASH, gib=9)}))
    assert (whole.figures["peak_live_bytes"], whole.figures["rank_peaks"]) == (5 * GIB, {"0": 2 * GIB, "7": 5 * GIB})
    assert whole.doubt_codes == ["one_step", "ranks_differ"]
    assert whole.doubts[0].startswith("on rank 0, ") and whole.doubts[1].startswith("rank 3 ended as failed")
    assert of(together({0: run(FINISHED, OneStep(), gib=9), 1: run(OOM, gib=1)})).headline == "oom: does not fit"


@pytest.mark.parametrize(("cards", "shared"), [("0", [0]), ("0123", [0, 3])])
def test_other_ranks_share_card_0_or_every_card(cards, shared):
    first = run(machine_ranks=4, card_peaks=dict.fromkeys(cards, 0))
    assert held_by_others({0: first, 3: run(other_contexts_bytes=2 * GIB)}) == dict.fromkeys(shared, 2 * GIB)
    assert not held_by_others({0: first, 3: run()})


@pytest.mark.parametrize(("lasts_cards", "doubts"), [("17", ["processes_together"]), ("16", [])])
def test_a_spare_card_that_all_ranks_use_needs_room_for_all(lasts_cards, doubts):
    def rank(cards):
        return run(machine_ranks=2, outside_allocator_bytes=0, card_peaks=dict.fromkeys(cards, 6 * GIB))

    assert of(together({0: rank("07"), 1: rank(lasts_cards)})).doubt_codes == doubts


@pytest.mark.parametrize(
    ("tokens", "layers", "cards", "headline"),
    [
        (40_000, 0, 1, "ok: vLLM starts, with 40,000 tokens of KV: 1.22 requests of 32,768 at once"),
        (40_000, 80, 1, "ok, with doubts: vLLM starts"),
        (40_000, 0, 2, "ok, with doubts: vLLM starts"),
        (33_000, 0, 1, "ok, with doubts: vLLM starts"),
    ],
)
def test_vllm_starts_plainly_only_with_room_for_what_a_card_takes_more(tokens, layers, cards, headline):
    sizes = {"context": 32_768, "kv_bytes": tokens << 17, "cards": cards}
    near = read_record({"code": "vllm_near", "tokens": tokens, "graph_layers": layers, **sizes}, Room())
    assert of(run(FINISHED, *near, kv_cache_tokens=tokens, vllm=sizes | {"starts": True})).headline.startswith(headline)


FULL_CARD = {"code": "vllm_full_card", "cards": 1, "graph_layers": 0}
CONVOLUTION = {"code": "operators", "names": ["aten::convolution"]}


@pytest.mark.parametrize(
    ("record", "peak_mib", "codes"),
    [
        (CONVOLUTION | {"cudnn_answers": False}, 910, ["cudnn_workspaces"]),
        (CONVOLUTION | {"cudnn_answers": False}, 890, []),
        (CONVOLUTION | {"cudnn_answers": True}, 1000, []),
        ({"code": "fft_plans", "plans": 9, "size_bytes": 100 * MIB}, 901, ["fft_plans"]),
        ({"code": "fft_plans", "plans": 9, "size_bytes": 100 * MIB}, 900, []),
        ({"code": "nccl", "size_bytes": 100 * MIB, "kept_bytes": 0}, 901, ["nccl_buffers"]),
        ({"code": "nccl", "size_bytes": 100 * MIB, "kept_bytes": 0}, 900, []),
        ({"code": "nccl", "size_bytes": 100 * MIB, "kept_bytes": 100 * MIB}, 801, ["nccl_buffers"]),
        ({"code": "managed_memory", "size_bytes": 100 * MIB, "room_bytes": 1000 * MIB}, 901, ["managed_memory"]),
        ({"code": "managed_memory", "size_bytes": 100 * MIB, "room_bytes": 1000 * MIB}, 900, []),
        (FULL_CARD | {"spare_bytes": 255 * MIB}, 0, ["vllm_full_card"]),
        (FULL_CARD | {"spare_bytes": 256 * MIB}, 0, []),
        (FULL_CARD | {"spare_bytes": 256 * MIB, "batch_bytes": MIB}, 0, ["vllm_full_card"]),
        ({"code": "bytes_at_stake", "lines": [("a.py:1", 10 * MIB)]}, 500, ["guessed_size"]),
        ({"code": "bytes_at_stake", "lines": [("a.py:1", 10 * MIB)]}, 501, []),
    ],
)
def test_what_the_probe_found_is_weighed_against_the_room_that_is_left(record, peak_mib, codes):
    findings = read_record(record, Room(peak_mib * MIB, peak_mib * MIB, cap_bytes=1000 * MIB))
    assert of(run(FINISHED, *findings)).doubt_codes == codes


def test_a_record_that_no_finding_reads_is_not_dropped_in_silence():
    with pytest.raises(LookupError, match="new_thing"):
        list(read_record({"code": "new_thing"}, Room()))


def test_a_run_cannot_be_changed_and_reaches_the_parent_whole(tmp_path):
    one = run(OOM, Growth(MIB, "a.py:1"), Refused(["x"]), guesses=[SIZE], suspect=Suspect("a.py:2", "E"))
    with pytest.raises(TypeError):
        one.figures["peak_live_bytes"] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.findings[0].line = ""
    hand_over(one, tmp_path)
    assert (take_over(tmp_path), take_over(tmp_path)) == (one, None)
