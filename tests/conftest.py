import gc
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
from command_line import environment

from alloclab.devices import discover

# torch, transformers and MLflow leave millions of objects here, which the collector would go over again and again.
# The suites of `on_device/` keep Python's own setting, since their tensors' lifetimes depend on it.
if "ALLOCLAB_TEST_ON" not in os.environ:
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not discover.real_gpus():
            item.add_marker(pytest.mark.skip(reason="needs a real CUDA card"))


@pytest.fixture(scope="session", autouse=True)
def _one_blank_store(tmp_path_factory):
    os.environ["ALLOCLAB_TEST_STORES"] = str(tmp_path_factory.mktemp("stores"))


@pytest.fixture(scope="session", autouse=True)
def _children_hear_ctrl_c():
    """A suite that a script started in the background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--environment", type=Path, help="a venv or conda environment with a CUDA build of torch")
    parser.addoption("--snapshots", type=Path, help="a folder of real PyTorch snapshots with an INDEX.tsv")
    parser.addoption("--write-notebooks", action="store_true", help="keep the outputs of the notebooks that are run")


@pytest.fixture
def snapshots(request):
    if (folder := request.config.getoption("--snapshots")) is None:
        pytest.skip("real snapshots are not part of the project: pass --snapshots=FOLDER")
    return request.config.invocation_params.dir / folder


@pytest.fixture
def small_log(tmp_path):
    """An RMM log, whose replay under a pool starts in a fraction of a second."""
    rows = [f"1,0:0:0.0,allocate,{index:#x},{30 << 20},0" for index in range(1, 5)]
    rows += [f"1,0:0:0.0,free,{index:#x},{30 << 20},0" for index in (1, 4)] + [f"1,0:0:0.0,allocate,0x9,{50 << 20},0"]
    (path := tmp_path / "rmm.csv").write_text("\n".join(["Thread,Time,Action,Pointer,Size,Stream", *rows, ""]))
    return path


@pytest.fixture
def trials(tmp_path, tmp_path_factory, monkeypatch):
    """The results of a command line, without the seconds that MLflow takes to start."""
    from alloclab.experiments.api import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(discover, "real_gpus", list)

    def run_line(line, *more, **variables):
        # The same environment for every test, so that they share a template process.
        shared = environment(tmp_path_factory.getbasetemp(), PYTEST_CURRENT_TEST="", **variables)
        with mock.patch.dict(os.environ, shared, clear=True):
            return [result | {"folder": Path(result["folder"])} for result in run(*line.split(), *map(str, more))]

    return run_line


@pytest.fixture
def plan_of(tmp_path, monkeypatch):
    """Composes and checks a command in this process, as if the machine had no GPU."""
    from alloclab.experiments.config.compose import compose_all
    from alloclab.experiments.config.trials import check_trials

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(discover, "real_gpus", list)
    return lambda line, *more: check_trials(compose_all([*line.split(), *more]))


@pytest.fixture
def job(tmp_path, trials, plan_of):
    """Runs the text of a script. `job.sweep` gives several results, and `job.spec` only resolves it."""

    def line_for(program, line):
        path = tmp_path / "job.py"
        if not path.exists() or path.read_text() != program:  # its time is part of a plan's fingerprint
            path.write_text(program)
        return f"workload=script workload.path=job.py {line}"

    def run(program, line=""):
        (result,) = trials(line_for(program, line))
        return result

    run.sweep = lambda program, line: trials("-m " + line_for(program, line))
    run.spec = lambda program, line="": plan_of(line_for(program, line)).trials[0].spec
    return run


@pytest.fixture
def mock_hub():
    from mock_server import serving

    with serving() as server:
        yield server
