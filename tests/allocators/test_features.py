"""All that jobs ask of PyTorch's allocator, under each of ours: on the mock card in this environment or another, and on
a real one."""

import os
import subprocess
import sys

import mock_exec
import pytest
from command_line import ROOT
from synthetic import trace_of, training_requests

from alloclab.traces.packing.planner import make_plan

EXAMPLE = ROOT / "examples/first_fit_allocator"
BACKENDS = ("remap", "arena", "rmm", "planned", "first_fit")
FEATURES = 15


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return mock_exec.build(tmp_path_factory.mktemp("mock"))


def check_features(backend, python, environment, folder):
    keys = [f"--config-dir={EXAMPLE}/conf", f"allocator={backend}", "budget=6GiB"]
    if backend == "planned":
        make_plan(trace_of(training_requests())).save(folder / "plan.zip")
        keys.append(f"allocator.plan={folder}/plan.zip")
    path = os.pathsep.join(filter(None, (environment.get("PYTHONPATH"), str(EXAMPLE))))
    command = [*mock_exec.EXEC, *keys, "--", python, ROOT / "tests/scripts/torch_features.py"]
    done = subprocess.run(command, env=environment | {"PYTHONPATH": path}, cwd=folder, capture_output=True, text=True)
    passed = [line for line in done.stdout.splitlines() if line.startswith("ok ")]
    assert (done.returncode, len(passed)) == (0, FEATURES), done.stdout + done.stderr[-3000:]


@pytest.mark.parametrize("backend", ["remap", *(pytest.param(each, marks=pytest.mark.slow) for each in BACKENDS[1:])])
def test_on_the_mock_card(backend, mock, tmp_path):
    check_features(backend, sys.executable, mock, tmp_path)


@pytest.mark.environment
@pytest.mark.parametrize("backend", BACKENDS)
def test_in_an_environment_that_has_only_torch(backend, mock, tmp_path, request):
    if (given := request.config.getoption("--environment")) is None:
        pytest.skip("needs an environment to run in: make environment-check")
    python = request.config.invocation_params.dir / given / "bin/python"
    check_features(backend, python, mock | {"MOCK_ANY_RELEASE": "1"}, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_on_a_real_gpu(backend, tmp_path):
    check_features(backend, sys.executable, dict(os.environ), tmp_path)
