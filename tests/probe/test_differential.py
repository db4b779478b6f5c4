"""A trial that leaps gives the answer of the same job run in full."""

import pytest
from differential import compare

from alloclab.devices import discover


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 15])
def test_generated_jobs_get_no_wrong_fits_and_no_false_oom(first, tmp_path, monkeypatch):
    monkeypatch.setattr(discover, "real_gpus", list)
    outcomes = compare(range(first, first + 15), tmp_path)
    assert [each for each in outcomes if each.verdict.isupper()] == []
    verdicts = [each.verdict for each in outcomes]
    assert verdicts.count("oom") >= 3 and verdicts.count("fits") >= 3 * max(verdicts.count("fits, with doubts"), 1)
