import os
from pathlib import Path

import pytest
from command_line import ROOT


@pytest.fixture
def layer():
    """The file in releases/ that says what a test's environment holds."""
    return "current"


@pytest.fixture
def job_environment(layer):
    folder = ROOT / ".venv/layers" / layer
    if not (folder / "installed").exists() and not os.environ.get("CI"):
        pytest.skip("needs the library itself: make integrations-check")
    return folder


@pytest.fixture
def vllm_environment(request):
    if (given := request.config.getoption("--environment")) is None:
        pytest.skip("needs an environment that has vLLM: make vllm-check")
    return request.config.invocation_params.dir / given


@pytest.fixture
def run(job_environment, tmp_path, trials):
    """Runs the text of job.py by a command, in the environment that has the library. The result gains its `log`."""

    def run_job(program, line="", command="python job.py", status="ok", **variables):
        (tmp_path / "job.py").write_text(program)
        (result,) = trials(f"workload.environment={job_environment} {line} -- {command}", **variables)
        log = (result["folder"] / "trial.log").read_text()
        assert result["status"] == status, f"{result.get('reason')}\n{log}"
        assert Path(result["environment"]).samefile(job_environment)
        return result | {"log": log}

    return run_job
