"""However a command is cut short, and whatever its terminal can show, it prints no traceback."""

import os
import signal
import subprocess
import time

import pytest
from command_line import RUN, alloclab, environment, start

MESSAGE = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8 GiB of which 1 GiB is free."


@pytest.mark.parametrize("flags", [["--json"], []])
def test_a_reader_that_has_gone(tmp_path, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*RUN, "explain", *flags]
    done = subprocess.run(
        command, input=MESSAGE, text=True, stdout=writing, stderr=subprocess.PIPE, env=environment(tmp_path)
    )
    assert done.stderr == "" and done.returncode in (1, 141)


def test_a_locale_that_has_only_ascii(tmp_path, small_log):
    path = small_log.rename(tmp_path / "café.csv")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = alloclab(tmp_path, f"-m workload=snapshot workload.path={path} allocator=arena,rmm", **ascii_only)
    assert (done.err, [result["status"] for result in done.results]) == ("", ["ok", "ok"])
    said = alloclab(tmp_path, "explain", stdin="ValueError: größer", **ascii_only).out
    assert "gr\\xf6\\xdfer" in said


@pytest.mark.parametrize("seconds", [0.15, 0.4, 0.9])
def test_an_early_ctrl_c(tmp_path, seconds):
    with start(tmp_path, "-m chunk=range(1,300)") as process:
        time.sleep(seconds)
        process.send_signal(signal.SIGINT)
        assert "alloclab/" not in (said := process.communicate()[0]) and "experiments/" not in said
    assert process.returncode in (130, -signal.SIGINT)
