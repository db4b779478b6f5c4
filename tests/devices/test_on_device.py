"""Runs the suites in on_device/. A process has one device and one allocator for life, so each gets its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ALLOCATORS = ("caching", "expandable", "rmm", "arena", "remap", "planned")
# These share the process of an allocator's contract suite, since each process takes seconds to import torch.
FURTHER_SUITES = {
    "caching": ("test_streams.py", "test_watching.py"),
    "remap": ("test_remap.py",),
    # The rig's plan is wrong, and the numbers must be right even so.
    "planned": ("test_logits.py", "test_attention.py", "test_virtual_gpu.py", "test_virtual_memory.py"),
}


def run_suites(rig, *suites, chosen="not slow"):
    folder = Path(__file__).parents[1] / "on_device"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen]
    command += [str(folder / suite) for suite in suites]
    environment = os.environ | {"ALLOCLAB_TEST_ON": rig, "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert rig.startswith("cuda") or "skipped" not in done.stdout


@pytest.mark.slow
def test_cpu():
    run_suites("cpu", "test_logits.py", "test_attention.py", "test_turns.py", "test_checkpoints.py")


@pytest.mark.slow
def test_turns_on_the_virtual_gpu():
    run_suites("virtual:arena", "test_turns.py")


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["cpu", "virtual:arena"])
def test_families_that_are_not_written_out(rig):
    run_suites(rig, "test_adapted.py")


@pytest.mark.slow
def test_graphs_against_eager_decode():
    run_suites("virtual:caching", "test_graphs.py")


def test_virtual_gpu_with_shapes_only(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that kernels are compiled anew
    run_suites("shapes:caching", "test_host_values.py", "test_doubts.py", "test_watching.py", "test_kernels.py")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_virtual_gpu_allocator(allocator):
    run_suites(f"virtual:{allocator}", "test_contract.py", *FURTHER_SUITES.get(allocator, ()))


@pytest.mark.slow
def test_the_slow_stream_checks():
    run_suites("virtual:caching", "test_streams.py", chosen="slow")


def test_no_two_blocks_share_memory():
    run_suites("virtual:remap", "test_shared_memory.py")


@pytest.mark.gpu
def test_no_two_blocks_share_memory_on_a_real_gpu():
    run_suites("cuda:remap", "test_shared_memory.py")


@pytest.mark.slow
def test_smollm2_in_scattered_memory():
    run_suites("virtual:remap", "test_scattered_model.py")


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_real_gpu(allocator):
    run_suites(f"cuda:{allocator}", "test_contract.py", "test_logits.py", "test_attention.py", "test_graphs.py")


@pytest.mark.gpu
def test_turns_on_a_real_gpu():
    run_suites("cuda:caching", "test_turns.py", "test_adapted.py")


def test_pools_and_our_wrapper_over_rmms_own_pool():
    run_suites("none", "test_pools.py")
    run_suites("virtual:oracle", "test_contract.py")
