"""The tutorial, and the guides with examples of their own, show what their commands print."""

import pytest
from following import first_missing, follow


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    follow("docs/tutorial.md", tmp_path)
    reports = tmp_path.glob("alloclab-tutorial/multirun/*/*/report.html")
    assert list(reports), "the page's last step, the sweep, did not run"


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "commands"), [("serving", 4), ("notebooks", 1)])
def test_a_guides_commands_print_what_it_shows(tmp_path, guide, commands):
    assert follow(f"docs/guides/{guide}.md", tmp_path) == commands


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("ok: fits\n...\nlive 6.40 GiB, 3 steps", True),
        ("live 6.42 GiB", True),
        ("live 6.50 GiB", False),
        ("live 6.40 s", False),
        ("4 steps", False),
        ("oom: does not fit", False),
        ("ok: fits live 6.40 GiB", False),
        ("3 steps ... ok: fits", False),
    ],
)
def test_only_small_changes_of_a_figure_pass(shown, matches):
    printed = "ok: fits\n  device  rtx3060\n  memory  live 6.40 GiB,\n          3 steps\n"
    assert (first_missing(shown, printed) is None) == matches
