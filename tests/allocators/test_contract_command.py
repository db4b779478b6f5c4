"""`alloclab contract`, on plug-ins."""

import pytest
from command_line import ROOT
from in_process import alloclab_here

EXAMPLE = ROOT / "examples/first_fit_allocator"
LINE = f"contract --config-dir {EXAMPLE}/conf allocator=first_fit"


@pytest.mark.slow
def test_the_example_keeps_every_rule(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    assert "first_fit: 9 ok\n" in alloclab_here(tmp_path, LINE, PYTHONPATH=str(EXAMPLE)).out
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.slow
def test_each_fault_fails_its_own_rule_and_the_others_still_run(tmp_path, monkeypatch):
    faults = {
        "self._cuda.cudaStreamWaitEvent(c_void_p(stream), last_free[other], 0)": "pass",
        "size = -(-size //": "size == 300 << 20 and ctypes.string_at(1)\n            size = -(-size //",
        "return self._cap_bytes": "return self._cap_bytes + 1",
    }
    source = (EXAMPLE / "first_fit.py").read_text()
    for right, wrong in faults.items():
        source = source.replace(right, wrong)
    (tmp_path / "faulty.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    said = alloclab_here(tmp_path, f"{LINE} allocator.backend=faulty.FirstFit", expect=1, PYTHONPATH=str(tmp_path)).out
    assert "recovered from\n  why        it reserved more than its cap" in said
    assert "safe on another\n  why        StreamRace" in said
    assert "record_stream\n  why        its process was ended by SIGSEGV" in said and "faulty.py" in said
    assert "ok      Values survive their neighbours" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name the allocator"),
        ("-m allocator=rmm,arena", "one allocator"),
        ("allocator=rmm tokens=5", "tokens has no part"),
        ("allocator=rmm device.memory=2GiB", "at least 4.00 GiB"),
    ],
)
def test_bad_input(tmp_path, line, message):
    assert message in alloclab_here(tmp_path, f"contract {line}", expect=2).err


@pytest.mark.slow
def test_a_backend_in_python_survives_signals_and_the_collector_inside_its_calls(tmp_path, trials, monkeypatch):
    """The recorder's timer and a collection each call the allocator again, from within the backend."""
    meddling = "size == 12345 and (gc.collect(), signal.raise_signal(signal.SIGVTALRM))\n            "
    source = (EXAMPLE / "first_fit.py").read_text().replace("size = -(-size //", meddling + "size = -(-size //")
    (tmp_path / "meddling.py").write_text(source.replace("import bisect", "import bisect, gc, signal"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "job.py").write_text(
        "import gc, torch\ngc.disable()\ntake = lambda size: torch.empty(size, dtype=torch.uint8, device=0)\n"
        "cycle = [take(100 << 20)]\ncycle.append(cycle)\ndel cycle\nkept = take(12345), take(200 << 20)\n"
    )
    line = f"--config-dir={EXAMPLE}/conf allocator=first_fit allocator.backend=meddling.FirstFit timeout_s=120"
    (result,) = trials(f"{line} workload=script workload.path=job.py", PYTHONPATH=str(tmp_path))
    assert (result["status"], result["peak_live_bytes"]) == ("ok", (200 << 20) + 12345)
