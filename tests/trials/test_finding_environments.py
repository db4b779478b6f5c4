"""Which Python environment a command runs in. These have only the file from which torch's version is read."""

import os
import sysconfig
import venv
from pathlib import Path

import pytest

from alloclab.trials.errors import BadInput
from alloclab.trials.job.environment import find_environment


def environment_with(folder, torch=None, cuda=None):
    venv.create(folder, symlinks=True)
    if torch:
        package = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "torch")
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('it must not be imported')")
        (package / "version.py").write_text(f"__version__, cuda = {torch!r}, {cuda!r}")
    return folder


def test_the_path_a_pythons_own_path_a_launcher_and_uv_lead_to_the_users(tmp_path, monkeypatch):
    folder = environment_with(tmp_path / ".venv", "2.6.0+cu124", "12.4")
    (launcher := tmp_path / "launch").write_text(f"#!{folder}/bin/python\n")
    launcher.chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UV_PROJECT_ENVIRONMENT", raising=False)
    for command in ([f"{folder}/bin/python"], [str(launcher)], ["uv", "run", "train.py"]):
        assert find_environment("auto", command, "virtual").folder == str(folder)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.defpath}")
    for command in (["python"], ["env", "A=1", "python"], ["bash", "job.sh"], ["env", "sbatch", "job.sh"]):
        assert find_environment("auto", command, "virtual").torch_build == ("2.6.0+cu124", "12.4")
    assert find_environment("own", ["python"], "virtual").folder == ""


@pytest.mark.parametrize(("torch", "is_doubtful", "words"), [(None, False, "has no torch"), ("2.8.0+cpu", True, "pip")])
def test_one_that_cannot_host_the_virtual_gpu_gives_way_unless_it_was_asked_for(tmp_path, torch, is_doubtful, words):
    folder = environment_with(tmp_path, torch)
    found = find_environment("auto", [f"{folder}/bin/python"], "virtual")
    assert (found.folder, found.is_doubtful, words in found.why_own) == ("", is_doubtful, True)
    with pytest.raises(BadInput, match=words):
        find_environment(str(folder), ["python"], "virtual")
