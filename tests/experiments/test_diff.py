"""`diff` and `check`."""

import json
import pickle
import shutil

import pytest
from command_line import ROOT
from in_process import alloclab_here

from alloclab.devices.units import MIB
from alloclab.experiments.comparing.baseline import read_baseline, write_baseline
from alloclab.experiments.comparing.difference import compare
from alloclab.experiments.comparing.moved_lines import Traits, moved_lines
from alloclab.experiments.comparing.peak import read_peak

STORED = ROOT / "tests/stored/v1"
JOB = """import torch
def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
a = take(100)
b = take(100)
c = take(100)
"""
CHECK = "device=rtx3090 -- python job.py"


def snapshot(path, mib_by_line, file="/work/project/train.py"):
    events = [
        {"action": "alloc", "addr": line << 32, "size": mib * MIB, "stream": 0}
        | {"frames": [{"filename": file, "line": line, "name": "<module>"}]}
        for line, mib in mib_by_line.items()
    ]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    return path


@pytest.fixture(autouse=True)
def read_in_this_process(monkeypatch):
    from alloclab.traces.formats.readers import parse

    monkeypatch.setattr("alloclab.experiments.comparing.peak.read_trace", parse)


@pytest.mark.parametrize(
    ("after", "changes"),
    [
        ({8: 1, 9: 2, 10: 4}, {}),  # a comment at the top
        ({3: 2, 4: 4, 5: 8}, {5: 4, 4: 2, 3: 1}),  # twice the batch, so each line has its neighbour's old size
        ({4: 1, 5: 9, 6: 2, 7: 4}, {5: 9}),  # a comment, and a new line
        ({3: 1, 4: 9, 5: 2, 6: 7}, {4: 9, 6: 3}),  # a new line, and a larger one under it
        ({3: 1, 4: 4}, {"4 in <module> (gone)": -2}),
    ],
)
def test_lines_of_two_recordings_match_after_an_edit(tmp_path, after, changes):
    snapshot(tmp_path / "a", {3: 1, 4: 2, 5: 4}), snapshot(tmp_path / "b", after, "/ci/build/train.py")
    answer = json.loads(alloclab_here(tmp_path, "diff --json a b").out)
    lines = [(each["line"].partition(":")[2].removesuffix(" in <module>"), each["bytes"]) for each in answer["by_line"]]
    assert lines == [(str(line), mib * MIB) for line, mib in changes.items()]
    assert answer["peak_live_bytes"] == sum(answer["by_kind"].values()) == (sum(after.values()) - 7) * MIB


@pytest.mark.parametrize(
    ("before", "after", "moves"),
    [
        ("abc", "cab", {1: 2, 2: 3, 3: 1}),
        ("abc", " aXc", {1: 2, 2: 3, 3: 4}),  # b was edited
        ("a c", "ab ", {1: 1}),  # another branch ran
        ("abb", "Xabbb", {1: 2, 2: 3, 3: 4}),
    ],
)
def test_lines_with_known_text_match_by_it(before, after, moves):
    old, new = ({("a.py", n, "f"): Traits(t) for n, t in enumerate(texts, 1) if t != " "} for texts in (before, after))
    assert {frame[1]: place[1] for frame, place in moved_lines(old, new).items()} == moves


def test_stored_trials_differ_only_in_what_their_peaks_reached(tmp_path):
    said = alloclab_here(tmp_path, f"diff {STORED}/0/result.json {STORED}/1").out
    assert "peak live is the same, 120 MiB" in said and "under rmm (model)" in said and "the one so far" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"diff {STORED} {STORED}/1", "name one of its trials"),
        ("diff absent absent", "absent: it cannot be read"),
        ("check --baseline absent.json", "add --update"),
        ("check --baseline job.py --update", "not a whole baseline"),
        ("check --baseline no/folder.json --update", "there is no folder"),
        ("check --update", "need --baseline"),
        ("check --baseline job.py --tolerance 0.02", "not a percentage"),
        ("check --headroom 2", "needs a unit"),
        ("check --allow everything", "not one of assumed_dtype"),
        ("check --basline x", "unknown option --basline"),
        ("check -m chunk=1,2", "one trial"),
    ],
)
def test_bad_input_is_refused_and_changes_no_file(tmp_path, line, message):
    (tmp_path / "job.py").write_text(JOB)
    assert message in alloclab_here(tmp_path, line, expect=2).err
    assert (sorted(path.name for path in tmp_path.iterdir()), (tmp_path / "job.py").read_text()) == (
        ["cache", "job.py"],
        JOB,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_reads_back_however_an_editor_saved_it(tmp_path, encoding):
    peak = read_peak(snapshot(tmp_path / "a", {3: 1, 4: 2000, 5: 4}))
    write_baseline(path := tmp_path / "baseline.json", peak)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    difference = compare(read_baseline(path), peak)
    assert (difference.live_bytes, difference.by_line, len(difference.old.by_line)) == (0, [], 2)


@pytest.mark.slow
def test_two_trials_of_a_script_that_was_edited_in_between(tmp_path, trials):
    (tmp_path / "job.py").write_text(JOB)
    (before,) = trials("device=rtx3090 -- python job.py")
    (tmp_path / "job.py").write_text("# a comment\n" + JOB.replace("b = ", "new = take(100)\nb = "))
    (after,) = trials("device=rtx3090 budget=700MiB allocator=arena -- python job.py")
    answer = json.loads(alloclab_here(tmp_path, f"diff --json {before['folder']} {after['folder']}").out)
    (change,) = answer["by_line"]
    assert (after["status"], change["line"].endswith("job.py:5 in <module>"), change["bytes"]) == (
        "oom",
        True,
        100 * MIB,
    )
    assert answer["settings"].keys() == {"budget", "allocator.backend"}


@pytest.mark.slow
def test_check_names_the_line_that_keeps_an_extra_tensor(tmp_path):
    (folder := tmp_path / "project").mkdir()
    script, line = folder / "train.py", "check --baseline memory.json {} device=rtx3090 -- python train.py"
    shutil.copy(ROOT / "examples/train_gpt2.py", script)
    alloclab_here(folder, line.format("--update"))
    folder = folder.rename(tmp_path / "another checkout")
    script, baseline = folder / "train.py", (folder / "memory.json").read_text()
    assert len(baseline.splitlines()) < 60 and str(tmp_path) not in baseline

    script.write_text("# a comment\n" + script.read_text())
    assert "by line" not in alloclab_here(folder, line.format("")).out
    lines = script.read_text().splitlines()
    number = next(number for number, text in enumerate(lines, 2) if "ids.cuda(" in text)
    lines.insert(number - 1, "    kept = torch.zeros(1024, 50257, device='cuda')")
    script.write_text("\n".join(lines))
    done = alloclab_here(folder, line.format("--json"), expect=3)
    assert done.err.partition("by line")[2].splitlines()[0].endswith(f"train.py:{number} in <module>")
    assert json.loads(done.out)["peak_live_bytes"] - json.loads(baseline)["peak_live_bytes"] == 1024 * 50257 * 4
    assert sorted(path.name for path in folder.iterdir()) == ["cache", "memory.json", "train.py"]
    assert (folder / "memory.json").read_text() == baseline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "options", "code", "message"),
    [
        ("", "budget=600MiB rerun_uncapped=false", 3, "does not fit"),
        ("", "--headroom 400MiB budget=1GiB", 3, "its headroom, 352 MiB, is less"),
        ("", "--headroom 352MiB budget=1GiB", 0, "check passed"),
        ("try: take(1 << 20)\nexcept torch.OutOfMemoryError: take(1)", "", 3, "add --allow caught_oom"),
        ("try: take(1 << 20)\nexcept torch.OutOfMemoryError: take(1)", "--allow caught_oom", 0, "check passed"),
        ("print('my last words'); 1 / 0", "", 1, "my last words"),
    ],
)
def test_what_fails_a_check_writes_no_baseline(tmp_path, more, options, code, message):
    (tmp_path / "job.py").write_text(JOB + more)
    assert message in alloclab_here(tmp_path, f"check --baseline b.json --update {options} {CHECK}", expect=code).out
    assert (tmp_path / "b.json").exists() == (code == 0)
