"""Wherever a conclusion is shown, so is what could overturn it."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from alloclab.experiments.commands import explain
from alloclab.experiments.reports.build import build_report
from alloclab.experiments.reports.measures import PREFILL
from alloclab.experiments.reports.recommendations import frontier, recommend
from alloclab.experiments.reports.sweep_data import Row
from alloclab.experiments.reports.tables import conclusion_words
from alloclab.trials.conclusion import Conclusion

DOUBT = "The job caught an <OOM>."


@pytest.fixture
def sweep_with(tmp_path):
    """The stored sweep, with changes to the result of its one trial that fits."""

    def change(**fields):
        folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path / "v1")
        path = folder / "1/result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        return folder

    return change


def explained(path, capsys):
    capsys.readouterr()
    explain.main([str(path)])
    text = capsys.readouterr().out
    explain.main(["--json", str(path)])
    return text, json.loads(capsys.readouterr().out)


def test_the_report_the_csv_and_explain_carry_doubts(sweep_with, capsys):
    page, table = build_report(folder := sweep_with(doubts=[DOUBT], inexact=["a", "b"]))
    printed, html = capsys.readouterr().out, page.read_text()
    for text in (printed, html):
        assert "the least memory that fits, with doubts" in text
    assert "1 of 1, 1 with doubts" in html
    assert DOUBT in printed
    assert re.search('<td class="doubted"><a [^>]*>fits, with doubts', html)
    assert "Doubt: The job caught an &lt;OOM&gt;." in html
    rows = [(row["outcome"], row["doubts"], row["inexact"]) for row in csv.DictReader(table.read_text().splitlines())]
    assert rows == [("OOM: fragmentation (model)", "", ""), ("fits, with doubts", DOUBT, "a; b")]
    for path in (folder / "1", folder / "1/trace.zip"):
        text, answer = explained(path, capsys)
        assert text.startswith("No OOM, with doubts")
        assert DOUBT in text
        assert (answer["doubts"], answer["inexact"]) == ([DOUBT], ["a", "b"])


@pytest.mark.parametrize(("status", "reason"), [("timeout", "late"), ("failed", "interrupted")])
def test_a_trial_that_was_cut_short_shows_its_peak_so_far_and_never_fits(sweep_with, capsys, status, reason):
    page, _ = build_report(folder := sweep_with(status=status, reason=reason))
    assert "nothing fits" in capsys.readouterr().out
    assert f"{status}, live 120 MiB so far" in page.read_text()
    text, answer = explained(folder / "1", capsys)
    assert ("No OOM so far" in text, "120 MiB so far" in text, answer["so_far"]) == (True, True, True)


@pytest.mark.parametrize("timed", [False, True])
def test_a_trial_with_doubts_is_never_recommended_over_one_without(timed):
    def trial(cost, **fields):
        result = {"status": "ok", "peak_live_bytes": cost, **({"est_prefill_s": cost} if timed else {}), **fields}
        return Row(str(cost), {}, [], Path(), result)

    rows = [trial(1, doubts=[DOUBT]), trial(3), trial(2)]
    assert recommend("", rows).row is rows[2]
    assert "fits without doubts" in recommend("", rows).text
    assert frontier(rows, PREFILL) == [rows[2]]


def test_a_job_that_was_stopped_says_so(trials, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\nx = torch.ones(9, device=0, requires_grad=True)\noptimizer = torch.optim.SGD([x])\n"
        "for _ in range(5):\n    x.sum().backward(), optimizer.step()"
    )
    stopped, whole = trials("-m steps=3,null -- python job.py")
    assert (stopped["doubt_codes"], Conclusion.of(stopped).headline) == (
        ["stopped_early"],
        "ok: fits for the first 3 steps",
    )
    assert conclusion_words(stopped) == "fits for the first 3 steps"
    assert ("doubts" in whole, Conclusion.of(whole).headline) == (False, "ok: fits")


def test_escape_codes_stay_out_of_the_report(sweep_with):
    for path in build_report(sweep_with(status="failed", reason="\x1b[1;31mValueError\x1b[0m: \x07no")):
        assert "ValueError: ?no" in path.read_text() and "\x1b" not in path.read_text()
