"""Whole trials that believe they have a real card, which is the virtual GPU under them."""

import json
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from command_line import ROOT

from alloclab.devices import discover, host_memory
from alloclab.devices.libraries import library_path
from alloclab.devices.list_cards import Driver
from alloclab.devices.presets import choices_of, virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.experiments.config.compose import defaults
from alloclab.experiments.config.resolve import resolve
from alloclab.trials.stages import worker_process
from alloclab.trials.stages.template import Template
from alloclab.trials.trial_process import TrialProcess
from alloclab.trials.workloads.timing import measure_speed
from tools.card_check import gpu_check

CARD = replace(virtual_card("rtx3090"), kind="cuda")
JOB = {"model.config.num_hidden_layers": 4, "tokens": 2048, "chunk": 1024, "num_gpu_blocks": 0, "new_tokens": 2}


@pytest.fixture(scope="module")
def mock_folder(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests/scripts/mock_card", tmp_path_factory.mktemp("mock") / "card")
    (folder / "rmm/librmm").mkdir()
    for output, *inputs in (
        ("host.so", folder / "pin_limit.cpp", ROOT / "tests/native/mock_pool.cpp", "-ldl"),
        ("rmm/librmm/_torch_allocator.so", folder / "rmm/plugin.cpp", library_path("allocators")),
    ):
        subprocess.run(["c++", "-shared", "-fPIC", "-o", folder / output, *inputs], check=True)
    return folder


@pytest.fixture
def on_card(mock_folder, tmp_path, monkeypatch):
    def run(changes):
        spec = resolve(defaults(tmp_path).changed({"device": "cuda", "rerun_uncapped": False} | JOB | changes))
        return TrialProcess(spec, tmp_path / "trial").wait()

    def start(folder, environment):
        """Unlike a driver, the mock survives a fork, which saves the imports. Those choose `async`, though."""
        environment = {key: value for key, value in environment.items() if key != "PYTEST_CURRENT_TEST"}
        is_async = json.loads((folder / "spec.json").read_text())["allocator"]["name"] == "async"
        return spawn(folder, environment) if is_async else Template.fork(folder, environment)

    spawn = worker_process._Spawned
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker_process, "_Spawned", start)
    monkeypatch.setattr(discover, "driver", lambda: Driver(13000, [CARD]))
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 64 * GIB)
    monkeypatch.setenv("PYTHONPATH", str(mock_folder))
    monkeypatch.setenv("MOCK_LIBRARY", str(mock_folder / "host.so"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(mock_folder / "cache"))
    return run


@pytest.mark.parametrize("allocator", sorted(choices_of("allocator"), key="async".__eq__))
def test_every_allocator_runs_and_is_timed(on_card, allocator):
    result = on_card({"allocator": allocator, "budget": "6GiB", "repeats": 2})
    assert (result["status"], result["allocator"], result["allocator_source"]) == ("ok", allocator, "real"), result
    assert result["cap_bytes"] == (6 * 1024 - 372) * MIB  # the preset's context, in whole pages
    assert [len(result["timing"][f"{phase}_tokens_per_s"]) for phase in ("prefill", "decode")] == [2, 2]
    assert result["peak_live_bytes"] > result["weight_bytes"]


@pytest.mark.parametrize("runtime", ["layerwise", "concat"])
def test_timed_passes_follow_a_plan_that_has_no_room_to_spare(on_card, runtime):
    planned = {"allocator": "planned", "runtime": runtime}
    plan_bytes = on_card(planned | {"repeats": 0})["plan_bytes"]
    result = on_card(planned | {"budget": plan_bytes + CARD.context_bytes + 2 * MIB})
    assert (result["status"], result["notes"], result["timing"]["repeats"]) == ("ok", [], 3)


def test_an_oom_while_timing_is_a_note():
    import torch

    def generate(prefilled):
        if next(passes):
            raise torch.OutOfMemoryError("CUDA out of memory")
        prefilled()
        return [1, 2]

    passes = iter(range(3))
    session = SimpleNamespace(device=CARD, allocator=object(), findings=[])
    session.report = session.synchronize = lambda *_: None
    fields = measure_speed(session, SimpleNamespace(warmup=1, repeats=3), 8, generate)
    assert (fields["timing"]["repeats"], "status" in fields, session.allocator) == (1, False, None)
    assert "the job fitted, but pass 3 ran out of memory" in session.findings[0].sentence()


@pytest.mark.parametrize(("layers", "pinned_mib", "refused"), [(3, 96, None), (5, 64, "96 MiB")])
def test_a_host_that_caps_its_pins(on_card, layers, pinned_mib, refused):
    """A layer's KV is 32 MiB. The mock host pins at most 40 MiB at once, and 100 MiB in all."""
    result = on_card({"model.config.num_hidden_layers": layers, "tokens": 8191, "repeats": 0})
    assert (result["status"], result["host_pinned_bytes"]) == ("ok", pinned_mib * MIB)
    assert [f"refused to pin {refused}" in note for note in result["notes"]] == ([True] if refused else [])


@pytest.mark.slow
def test_gpu_check_saves_a_side_that_a_machine_without_a_card_compares(on_card, tmp_path, monkeypatch, capsys):
    assert gpu_check.main(["arena-layerwise", "remap-layerwise"]) == 0
    assert "The context is 371 MiB" in capsys.readouterr().out

    (saved,) = tmp_path.glob("outputs/*/card.json")
    side = json.loads(saved.read_text())
    side["trials"]["arena-layerwise"]["cap_bytes"] -= 200 * MIB  # as if the card's context had been larger
    side["trials"]["arena-layerwise"]["peak_reserved_bytes"] -= 200 * MIB
    saved.write_text(json.dumps(side))
    monkeypatch.setattr(discover, "driver", Driver)
    assert gpu_check.main(["--compare", str(saved)]) == 0
    assert capsys.readouterr().out.count("(+0.0)") == 8

    del side["trials"]["remap-layerwise"]
    side["trials"]["arena-layerwise"]["peak_live_bytes"] = int(
        side["trials"]["arena-layerwise"]["peak_live_bytes"] * 1.02
    )
    saved.write_text(json.dumps(side))
    assert gpu_check.main(["--compare", str(saved)]) == 1
    assert "over 1% from the card's" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "{}", '{"device": 1}', "nvidia-smi"])
def test_gpu_check_refuses_a_file_that_is_not_its_own(tmp_path, capsys, text):
    (tmp_path / "card.json").write_text(text)
    assert gpu_check.main(["--compare", str(tmp_path / "card.json")]) == 2
    assert "is not a file that make gpu-check saved" in capsys.readouterr().err
