"""However a command is cut short, and whatever its terminal can show, it prints no traceback and loses no line."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from command_line import RUN, alloclab, environment, start, wait_for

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


@pytest.mark.slow
def test_a_sweep_in_a_terminal_of_80_columns_keeps_every_line_and_no_bar(tmp_path, small_log):
    if not shutil.which("tmux") and not os.environ.get("CI"):
        pytest.skip("needs tmux")
    sweep = [*RUN, "-v", "-m", "workload=snapshot", "workload.path=rmm.csv"]
    sweep += ["allocator=rmm,arena", "budget=130MiB,1GiB"]
    tmux, env = ["tmux", "-S", str(tmp_path / "tmux"), "-f", os.devnull, "-u"], environment(tmp_path)
    env.pop("COLUMNS", None)
    inside = f"{shlex.join(sweep)}; echo ended with $?; sleep 600"
    subprocess.run([*tmux, "new", "-d", "-x", "80", "-y", "24", inside], cwd=tmp_path, env=env, check=True)
    seen = []

    def screen():
        seen.append(subprocess.check_output([*tmux, "capture-pane", "-p", "-J", "-S", "-200"], text=True))
        return "ended with" in seen[-1]

    try:
        wait_for(screen)
    finally:
        subprocess.run([*tmux, "kill-server"])
    lines = [line.rstrip() for line in seen[-1].splitlines()]
    assert any("of 4 done" in each for each in seen)
    assert "ended with 0" in lines and "of 4 done" not in seen[-1] and "\u2501" not in seen[-1]
    assert sum(line.startswith(("ok ", "oom ")) for line in lines) == seen[-1].count(", need 1.") == 4
    assert sum(bool(re.match(r"\d\d:\d\d:\d\d starting allocator=", line)) for line in lines) == 4
    to_paste = (RUN[1], str(tmp_path), "http://")
    assert [line for line in lines if len(line) > 80 and not any(each in line for each in to_paste)] == []
