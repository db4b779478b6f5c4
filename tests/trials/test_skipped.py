"""Whatever a rehearsal skips is a doubt, and a job that fails of what we did to it is not blamed."""

import json
import socket

import pytest
from rehearsing import fill

from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.trials.conclusion import Conclusion

slow = pytest.mark.slow
HOLD = "import torch\ndef hold(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
LOSS = HOLD + "loss = torch.randn(1 << 20, device='cuda').mean()\n"


@pytest.fixture
def script(tmp_path, trials):
    """Runs a shell script beside these files."""

    def run(text, shell="bash", **files):
        fill(tmp_path, {"job.sh": text} | {name.replace("_", "."): each for name, each in files.items()})
        (result,) = trials(f"rerun_uncapped=false -- {shell} job.sh")
        return result

    return run


def doubts_of(result, code):
    assert result["status"] == "ok", result["reason"]
    return [text for each, text in zip(result["doubt_codes"], result["doubts"], strict=True) if each == code]


def test_a_refusal_that_the_job_catches(job):
    with socket.create_server(("127.0.0.1", 0)) as database:
        result = job(f"import socket\ntry: socket.create_connection({database.getsockname()})\nexcept OSError: pass")
        assert f":{database.getsockname()[1]}" in doubts_of(result, "refused")[0]


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("python -c 'raise SystemExit(2)' --widht 9 | cat", "--widht 9` exited with code 2"),
        ("python missing.py --token s3cr3t || true", "`python missing.py --token "),
        ("python -c 'import os; os.abort()'", "was killed"),
        ("sh stage.sh", "`sh stage.sh` exited with code 3"),
        ("timeout 0.1 sleep 9", "exited with code 124"),
        ("pyhton train.py", "`pyhton`"),
        ("grep -q x /dev/null; sleep 9 & kill $!; python -c 'import os; os._exit(0)'", None),
        ("until python -c 'open(\"ready\")'; do touch ready; done", None),
    ],
)
def test_a_stage_of_a_shell_script_that_fails(script, shell, line, named):
    result = script(f"{line}\necho finished", shell, stage_sh="exit 3")
    doubts = doubts_of(result, "command_failed")
    assert [named in each for each in doubts] == ([True] if named else []), doubts
    assert "s3cr3t" not in json.dumps(result["doubts"])


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("--array=2-8:3%1\necho", "only task 2 of the array's 3 ran"),
        ("--array=7\necho", None),
        ("-n 4\nsrun true", "only task 0 of srun's 4 ran"),
        ("--gpus=1 --ntasks-per-gpu=2\nsrun true", "2 of srun's tasks share each card"),
    ],
)
def test_tasks_that_did_not_run(script, lines, said):
    doubts = doubts_of(script(f"#!/bin/bash\n#SBATCH {lines}", "sbatch"), "other_tasks")
    assert said in doubts[-1] if said else not doubts


@slow
@pytest.mark.parametrize("rank", ["auto", "0"])
@pytest.mark.parametrize(
    ("first", "held_gib", "status", "contexts"),
    [
        ("torch.cuda.mem_get_info()", 21, "oom", 7),
        ("torch.cuda.synchronize()", 2, "ok", 7),
        ("", 21, "ok", 0),
    ],
)
def test_contexts_on_card_0(tmp_path, trials, rank, first, held_gib, status, contexts):
    program = f"""{HOLD}import os
torch.cuda.is_available(), torch.cuda.get_device_name(), torch.cuda.current_device()
{first}
torch.cuda.set_device(int(os.environ["LOCAL_RANK"])), torch.distributed.init_process_group("nccl")
held = hold({held_gib} << 10)
torch.distributed.barrier(), torch.ones(9).pin_memory(), torch.cuda.empty_cache()
"""
    fill(tmp_path, {"job.py": program})
    (result,) = trials(f"device=rtx3090 rank={rank} rerun_uncapped=false -- torchrun --nproc_per_node=8 job.py")
    assert (result["status"], result.get("doubt_codes")) == (status, None)
    assert status == "ok" or result["oom"]["verdict"] == "others"
    assert result.get("other_contexts_bytes", 0) == contexts * virtual_card("rtx3090").context_bytes


@slow
@pytest.mark.parametrize(("cache_size", "codes"), [(4096, ["fft_plans"]), (8, None)])
def test_cuffts_plans_are_a_doubt_where_they_may_not_fit(job, cache_size, codes):
    program = f"""held, torch.backends.cuda.cufft_plan_cache.max_size = hold(11_000), {cache_size}
for length in range(70_000, 71_500): torch.fft.rfft(torch.empty(length, device="cuda"))"""
    assert job(HOLD + program, "device=rtx3060").get("doubt_codes") == codes


@slow
@pytest.mark.parametrize(
    ("size", "codes"),
    [
        ("32 * int(torch.bincount(chosen).max())", ["even_routing"]),
        ("32 * max(len(scores[chosen == expert]) for expert in range(32))", ["even_routing"]),
        ("max(torch.bincount(chosen).tolist())", None),
    ],
)
def test_a_size_from_even_routing_is_a_doubt_if_the_worst_routing_does_not_fit(job, size, codes):
    result = job(f"{HOLD}scores = torch.randn(4096, 32, device='cuda')\nchosen = scores.argmax(-1)\nhold({size})")
    assert (result["status"], result.get("doubt_codes")) == ("ok", codes)
    assert codes or "still fits, and peaks at 3.97 GiB" in result["inexact"][-1]


@slow
@pytest.mark.parametrize(
    "check",
    [
        "for _ in range(9): assert loss < 0.5",
        "value = loss.item()\nassert loss.item() < 9\nif value > 0.5: raise SystemExit('diverged')",
        "torch.testing.assert_close(loss, torch.zeros((), device='cuda'))",
        "torch.testing.assert_close(loss.repeat(8, 8), torch.zeros(8, 8, device='cuda'))",
    ],
)
def test_a_job_that_fails_on_a_placeholder_gets_the_other_answer_in_every_run(job, check):
    result = job(f"{LOSS}{check}\nhold(30_000)")
    assert (result["status"], result.get("doubt_codes")) == ("oom", ["guessed_branch"]), result["reason"]
    assert result["oom"]["uncapped"]["peak_live_bytes"] == pytest.approx(30_000 * MIB, abs=20 * MIB)


@slow
@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        ("assert abs(loss.item() - 10.8) < 1, 'not near chance'", "unsupported", "job.py:4, and failed"),
        ("print(loss.item())\nprnit(1)", "failed", "NameError"),
        ("print(f'{loss.item():.2f}', loss)\nassert 0, 'own'", "failed", "AssertionError: own"),
        ("try: 1 / 0\nexcept Exception as error: raise error from error", "failed", "ZeroDivisionError"),
    ],
)
def test_a_job_that_fails_under_either_answer(job, program, status, said):
    result = job(LOSS + program, "timeout_s=120")
    assert result["status"] == status and said in result["reason"]


@slow
@pytest.mark.parametrize(
    "handler", ["", "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), signal.raise_signal(15)))"]
)
def test_a_process_that_gets_sigterm_keeps_its_figures_and_its_oom(script, handler):
    server = f"""{HOLD}import signal, time
{handler}
held = hold(1024)
try: hold(50_000)
except torch.OutOfMemoryError: open("ready", "w")
time.sleep(600)
"""
    result = script("python server.py & until [ -e ready ]; do sleep 0.1; done; kill $!; wait", server_py=server)
    assert (result["peak_live_bytes"], result["doubt_codes"]) == (GIB, ["caught_oom", "process_unseen"])
    assert "fits" not in Conclusion.of(result).headline and "SIGTERM" in result["doubts"][1]
