"""When a replay is shown beside its recording, and when their difference is a doubt."""

import pytest

from alloclab.devices.units import GIB
from alloclab.trials.workloads.replay_fidelity import Comparison, Course


def run(fits, cap, peak):
    return Course(fits, cap * GIB, peak * GIB)


FINISHED, FAILED = run(True, 200, 100), run(False, 100, 100)


def test_a_difference_is_shown_with_both_figures():
    assert Comparison(FINISHED, FINISHED, FINISHED, GIB).notes() == []
    high = run(True, 200, 107)
    (note,) = (each.sentence() for each in Comparison(FINISHED, high, high, GIB).notes())
    assert note == "the replay's peak reserved is 107.00 GiB and the recording's is 100.00 GiB: 7.0% more"
    own, error = (each.sentence() for each in Comparison(FINISHED, run(True, 90, 90), high, GIB).notes())
    assert own.startswith("with this trial's settings") and own.endswith("10.0% less")
    assert error.startswith("with the recording's settings") and error.endswith("7.0% more")


@pytest.mark.parametrize(
    ("recording", "trial", "control", "least", "doubt"),
    [
        (FINISHED, run(True, 200, 107), run(True, 200, 107), 95, None),
        (FINISHED, run(True, 95, 93), run(True, 200, 93), 90, "7.00 GiB less"),
        (FINISHED, run(True, 98, 93), run(True, 200, 93), 90, None),
        (FINISHED, run(False, 92, 92), run(True, 200, 107), 95, "7.00 GiB more"),
        (FINISHED, run(False, 80, 80), run(True, 200, 107), 95, None),
        (FINISHED, run(False, 94, 94), FINISHED, 95, None),
        (FINISHED, run(False, 101, 101), FINISHED, 103, "the recorded job finished"),
        (FINISHED, run(False, 101, 101), None, 103, None),
        (FAILED, run(True, 100, 100), run(True, 100, 100), 90, "the recorded job ran out"),
        (FAILED, run(True, 120, 110), FAILED, 105, None),
        (FAILED, FAILED, FAILED, 105, None),
    ],
)
def test_only_a_difference_that_could_overturn_the_conclusion_is_a_doubt(recording, trial, control, least, doubt):
    found = Comparison(recording, trial, control, least * GIB).difference_that_matters()
    assert doubt in found.sentence() if doubt else found is None
