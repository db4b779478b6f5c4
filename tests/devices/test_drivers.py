"""What a command makes of the machine's driver, cards and RAM, over a stub driver."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from command_line import ROOT

from alloclab.devices import discover, host_memory
from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.experiments.config.compose import defaults
from alloclab.experiments.config.trials import check_trials
from alloclab.experiments.sweeps.local import worker_environments
from alloclab.trials.errors import BadInput
from alloclab.trials.stages.worker_process import on_its_card
from tools.card_check.install import pip_commands

RTX3090, RTX3060 = "RTX3090 8 6 82 24135", "RTX3060 8 6 28 11909"


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, library = ROOT / "tests/scripts/mock_card/driver.cpp", folder / "libcuda.so.1"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    return folder


@pytest.fixture
def machine(stub, tmp_path, monkeypatch):
    def with_driver(description):
        monkeypatch.setenv("STUB_DRIVER", description)
        discover.driver.cache_clear()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stub))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 64 * GIB)
    yield with_driver
    discover.driver.cache_clear()


def trial_of(line):
    """Composed without Hydra, which takes longer. With -m, it is one trial of a sweep."""
    changes = {key: yaml.safe_load(value) for key, value in re.findall(r"(\S+)=(\S+)", line)}
    composed = replace(defaults(Path()).changed(changes), sweep_folder=Path() if "-m" in line.split() else None)
    return check_trials([composed]).trials[0]


def spec_of(line):
    return trial_of(line).spec


@pytest.mark.parametrize(
    ("driver", "why"),
    [
        (f"12080 0; {RTX3090} 0", r"runs CUDA 12\.8.*release 580.*whl/cu126"),
        ("13000 0; V100 7 0 80 32000 0", r"no kernels for the V100, of compute capability 7\.0.*whl/cu126"),
        ("13000 803", "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH.*reboot"),
        (f"13000 0; {RTX3090} 24000", r"other processes hold 23\.44 GiB"),
    ],
)
def test_a_card_that_cannot_be_used_is_refused_by_cuda_and_passed_over_by_auto(machine, driver, why):
    machine(driver)
    with pytest.raises(BadInput, match=why) as refusal:
        spec_of("device=cuda")
    spec = spec_of("")
    assert spec.device.kind == "virtual"
    assert spec.notes[0].endswith(str(refusal.value).removeprefix("device=cuda: "))


def test_a_driver_with_no_card_is_no_gpu(machine):
    machine("13000 100")
    assert spec_of("").notes[0].startswith("no real GPU was found")


def test_a_cuda_12_torch_uses_an_older_driver_but_not_a_newer_card(machine, monkeypatch):
    monkeypatch.setattr(discover, "torch_build", lambda: ("2.14.1+cu126", "12.6"))
    machine(f"12020 0; {RTX3090} 0; RTX5090 12 0 170 32112 0")
    assert spec_of("").device.label == "RTX3090 (real GPU)"
    with pytest.raises(BadInput, match=r"no kernels for the RTX5090.*CUDA_VISIBLE_DEVICES"):
        spec_of("-m")


def test_bfloat16_on_a_card_that_lacks_it(machine):
    machine("13000 0; T4 7 5 40 14910 0")
    for device in ("cuda", "t4"):
        with pytest.raises(BadInput, match=r"compute capability 8\.0\. Use dtype=float16"):
            spec_of(f"device={device} dtype=bfloat16")
        spec = spec_of(f"device={device}")
        assert (spec.generation.dtype, "uses float16" in spec.notes[0]) == ("float16", True)


@pytest.mark.parametrize("settings", ["chunk=128", "utilization=1", "budget=20GiB"])
def test_a_preset_gives_the_cap_and_the_work_that_its_card_gets(machine, settings):
    machine(f"13000 0; {RTX3090} 0")
    card, preset = spec_of(f"device=cuda {settings}"), spec_of(f"device=rtx3090 device.memory=24135MiB {settings}")
    assert card.options == preset.options
    on_preset = preset.device.room(preset.budget_bytes, (24135 - 371) * MIB)
    for context_at_start in (255 * MIB, 371 * MIB):
        assert card.device.room(card.budget_bytes, 24135 * MIB - context_at_start) == on_preset


def test_a_context_that_is_larger_than_expected_is_left_room_to_grow():
    card = replace(virtual_card("rtx3090"), kind="cuda")
    assert card.room(card.total_bytes, 20 * GIB).cap_bytes == 20 * GIB - 256 * MIB


def test_work_is_sized_for_what_other_processes_leave(machine):
    machine(f"13000 0; {RTX3090} 4135")
    spec = spec_of("chunk=128")
    assert spec.budget_bytes == 20000 * MIB
    assert spec.options == spec_of("device=rtx3090 budget=20000MiB chunk=128").options
    assert "other processes hold 4.04 GiB" in spec.notes[0]


def test_on_mixed_cards_a_trial_takes_the_card_that_it_runs_on(machine, monkeypatch):
    machine(f"13000 0; {RTX3090} 0; {RTX3060} 0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert spec_of("").device.name == "RTX3090"
    trial = trial_of("-m")
    places = worker_environments([trial, trial], None)
    placed = [on_its_card(trial.spec, place).first_figures() for place in places]
    assert [(each["device"], each["device_bytes"] // MIB, each["budget_bytes"] // MIB) for each in placed] == [
        ("RTX3090", 24135, 21721),
        ("RTX3060", 11909, 10718),
    ]
    assert "sizes every trial's work for the RTX3060" in on_its_card(trial.spec, places[0]).notes[0]
    in_bytes = spec_of("-m budget=8GiB")
    assert [on_its_card(in_bytes, place).budget_bytes for place in places] == [8 * GIB] * 2


def test_host_ram_is_checked_for_all_trials_that_run_at_once(machine, monkeypatch):
    machine("13000 0" + f"; {RTX3090} 0" * 4)
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 20 * GIB)
    sweep = "-m tokens=65536 num_gpu_blocks=0"  # 8 GiB of KV each
    with pytest.raises(BadInput, match=r"4 trials may run at once.*Set jobs=2"):
        spec_of(sweep)
    assert spec_of(f"{sweep} jobs=2").device.kind == "cuda"


@pytest.mark.parametrize(
    ("membership", "root", "limit_file", "no_limit", "held"),
    [
        ("0::/slurm/job_7/task_0", "", "memory.max", "max", "anon"),
        ("5:cpu:/other\n4:memory:/slurm/job_7/task_0", "memory", "memory.limit_in_bytes", str(1 << 62), "total_rss"),
    ],
)
def test_the_limit_of_a_slurm_job_counts(tmp_path, monkeypatch, membership, root, limit_file, no_limit, held):
    for group, limit in (("slurm/job_7/task_0", no_limit), ("slurm/job_7", 96 * MIB), ("slurm/job_8", MIB)):
        (folder := tmp_path / root / group).mkdir(parents=True, exist_ok=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(f"{held} {32 * MIB}\nfile {50 * MIB}\n")
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.available_host_bytes() == 64 * MIB


@pytest.mark.parametrize(("driver", "said"), [("12080 0", "12"), ("13010 0", "13"), ("13000 803", "CUDA error 803")])
def test_gpu_check_installs_for_the_driver(machine, driver, said):
    machine(driver)
    program = "import runpy, sys; sys.exit(str(runpy.run_path(sys.argv[1])['drivers_cuda']()))"
    command = [sys.executable, "-S", "-c", program, ROOT / "tools/card_check/install.py"]
    assert said in subprocess.run(command, capture_output=True, text=True).stderr


def test_gpu_check_holds_packages_to_their_floors_and_can_do_without_a_network(tmp_path):
    torch, rest, _ = (" ".join(each) for each in pip_commands(12, None, download=False))
    assert "whl/cu126 torch>=2." in torch
    assert all(name in rest for name in ("transformers>=5", "rmm-cu12", "cupy-cuda12x"))
    assert not any(name in rest for name in ("cu13", "mlflow", "hydra"))
    offline = pip_commands(13, tmp_path, download=False)
    assert all("--no-index" in command for command in offline)
    saved = {each for command in pip_commands(13, tmp_path, download=True) for each in command}
    assert {*offline[0][4:], "cmake"} <= saved
