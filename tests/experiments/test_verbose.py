"""-v logs on standard error, and changes nothing else."""

import json
import logging
import re

import pytest
from in_process import alloclab_here

from alloclab.experiments.verbose import logging_if_asked


def logged(text):
    return re.findall(r"^\d\d:\d\d:\d\d (.*)", text, re.MULTILINE)


def test_a_sweep_logs_what_it_starts_and_reuses_and_its_json_stays_whole(tmp_path, small_log):
    line = f"-m --json workload=snapshot workload.path={small_log} allocator=rmm,arena"
    (tmp_path / "mlflow.db").write_text("no store, so the sweep stays unfinished")
    first = alloclab_here(tmp_path, f"-v {line}")
    assert len(json.loads(first.out)["trials"]) == 2
    assert f"starting allocator=arena in {first.results[1]['folder']}" in logged(first.err)
    again = logged(alloclab_here(tmp_path, f"{line} --verbose").err)
    assert f"reusing the result of allocator=rmm from {first.results[0]['folder'].relative_to(tmp_path)}" in again
    assert not any(each.startswith("starting") for each in again)
    assert logged(alloclab_here(tmp_path, line).err) == []


@pytest.mark.parametrize("command", ["", "check"])
def test_a_flag_after_the_separator_is_the_jobs(tmp_path, command):
    (tmp_path / "job.py").write_text("import sys, torch\nassert sys.argv[1:] == ['-v']\ntorch.ones(1, device='cuda')\n")
    done = alloclab_here(tmp_path, f"{command} -v --json -- python job.py -v")
    assert json.loads(done.out)["status"] == "ok"
    assert any(each.startswith("starting -- python job.py -v") for each in logged(done.err))


def test_only_our_own_flag_turns_the_log_on(capsys):
    for ours in ([], ["-v"]):
        with logging_if_asked([*ours, "chunk=1", "--", "job", "--verbose"]) as rest:
            logging.getLogger("alloclab.trials").info("with %s \x1b[2J", ours)
            logging.getLogger("alloclab.trials").debug("detail")
            logging.getLogger("another").info("theirs")
        assert rest == ["chunk=1", "--", "job", "--verbose"]
    assert logged(capsys.readouterr().err) == ["with ['-v'] "]


@pytest.mark.parametrize("command", ["", "fit", "check"])
def test_the_help_names_it(tmp_path, command):
    assert "--verbose" in alloclab_here(tmp_path, f"{command} --help").out
