"""Once a job has ended, nothing of it is in the user's folders but what a hub's client downloaded."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
from command_line import start, wait_for
from mock_server import WEIGHTS
from rehearsing import Job, files_in, fill, python, shell, tree

from alloclab.devices.units import GIB, MIB
from alloclab.trials.rehearsal import rehearsal


def test_nothing_lands_and_the_changes_are_held_back(tmp_path):
    work = fill(tmp_path / "work", {"metrics.json": "old", "log.csv": "head\n", "gone": "x"})
    before, job = tree(work), Job(work)
    job.run(shell(f"echo new > metrics.json; echo row >> log.csv; touch DONE; rm gone; echo > {tmp_path}/far"))
    notes = job.finish()
    assert tree(work) == before and not (tmp_path / "far").exists()
    held = {"metrics.json": b"new\n", "log.csv": b"head\nrow\n", "DONE": b"", f"_elsewhere{tmp_path}/far": b"\n"}
    assert files_in(job.stage / "held-back") == held
    assert "DONE, log.csv, metrics.json" in notes and "moved them: gone" in notes


def test_a_job_that_leaves_nothing_has_no_notes(tmp_path):
    job = Job(fill(tmp_path / "work", {"notes.txt": "old"}))
    job.run(shell("touch notes.txt; rm $(mktemp)"))
    assert job.finish() == ""
    assert [path.name for path in job.stage.iterdir()] == [".inputs"]


def test_a_trial_finds_nothing_of_an_earlier_one(tmp_path):
    work = fill(tmp_path / "work", {"multirun/0/spec.json": "{}"})
    first = Job(work, stage=work / "multirun/0")
    first.run(shell("echo 1 > last.pt"))
    first.finish()
    assert list(work.rglob("*.pt"))
    search = python("import glob; print(glob.glob('**/*.pt', recursive=True))")
    assert Job(work, stage=work / "multirun/1").run(search) == "[]\n"


def test_a_checkpoint_of_placeholders_takes_no_disk_and_is_not_kept(job, tmp_path):
    program = """
import os, torch, safetensors.torch
weights = {"w": torch.empty(1 << 27, device="cuda").cpu(), "b": torch.arange(9.0)}
torch.save(weights, "model.pt"), safetensors.torch.save_file(weights, "model.safetensors")
for name, load in ("model.pt", torch.load), ("model.safetensors", safetensors.torch.load_file):
    assert os.stat(name).st_size > 512 << 20 and os.stat(name).st_blocks * 512 < 8 << 20, os.stat(name)
    assert load(name)["b"].sum() == 36 and not load(name)["w"].any()
"""
    result = job(program)
    assert result["status"] == "ok", result["reason"]
    assert any("1.00 GiB that the job wrote" in note for note in result["notes"])
    assert sum(path.lstat().st_size for path in result["folder"].rglob("*")) < MIB


def test_zeros_written_over_data_read_back_as_zeros(tmp_path):
    program = """
        import os
        for mode in "r+b", "ab":
            with open("data", mode, buffering=0) as file:
                assert os.writev(file.fileno(), [b"x", bytes(2 << 20)]) == 1 + (2 << 20)
        assert open("data", "rb").read() == b"x" + bytes(2 << 20) + b"a" * 9 + b"x" + bytes(2 << 20)
    """
    Job(fill(tmp_path / "work", {"data": b"a" * (2 * MIB + 10)})).run(python(program))


def test_a_job_is_stopped_before_it_fills_the_disk(job, tmp_path, monkeypatch):
    def usage(_folder):
        written = sum(path.stat().st_size for path in tmp_path.rglob("upper/**/*.ckpt"))
        return shutil._ntuple_diskusage(GIB, written, 20 * MIB - written)

    monkeypatch.setattr(rehearsal.shutil, "disk_usage", usage)
    result = job("import time\nfor n in range(99):\n    open(f'{n}.ckpt', 'wb').write(b'x' * 2**20), time.sleep(0.1)")
    assert (result["status"], result["reason"][:23]) == ("failed", "the disk is nearly full")
    assert not list(tmp_path.rglob("*.ckpt"))


def test_only_whole_and_untouched_downloads_reach_a_hubs_cache(tmp_path, mock_hub):
    program = f"""
        import os, torch
        from huggingface_hub import hf_hub_download
        hf_hub_download("me/model", "whole.bin")
        open(hf_hub_download("me/model", "overwritten.bin"), "w").write("placeholders")
        hf_hub_download("me/model", "local.bin", local_dir="here")
        folder = torch.hub.get_dir() + "/checkpoints"
        os.makedirs(folder)
        torch.hub.download_url_to_file("{mock_hub.url}/net.pth", folder + "/net.pth", progress=False)
        torch.save({{}}, folder + "/made.pth")
        os.makedirs(os.environ["HF_HOME"] + "/datasets/generator")
        open(os.environ["HF_HOME"] + "/datasets/generator/train.arrow", "w").write("placeholders")
    """
    caches = {"HF_HOME": str(tmp_path / "cache/hf"), "TORCH_HOME": str(tmp_path / "cache/torch")}
    job = Job(fill(tmp_path / "work", {}), HF_ENDPOINT=mock_hub.url, **caches)
    job.environment.pop("ALLOCLAB_TRIAL_FOLDER")  # there is no trial for torch to join
    prepare = "from alloclab.probe.in_rehearsal import prepare_process; prepare_process(None)\n"
    job.run([sys.executable, "-c", prepare + python(program)[-1]])
    assert "downloads are kept" in job.finish()
    kept = {path.name: path.read_bytes() for path in (tmp_path / "cache").rglob("*.*") if not path.is_dir()}
    assert kept == {"whole.bin": WEIGHTS, "net.pth": WEIGHTS}
    assert b"placeholders" not in files_in(tmp_path / "cache").values()
    assert (tmp_path / "cache/hf/hub/models--me--model/refs/main").read_text() == "a" * 40
    assert not list(job.work.iterdir())


def test_a_download_in_the_hubs_shared_store_is_kept_with_its_links(tmp_path, mock_hub):
    program = """
        import sys
        from alloclab.probe.in_rehearsal import prepare_process; prepare_process(None)
        from huggingface_hub import file_download as hub
        from huggingface_hub.utils import XetFileData
        hub.parse_xet_file_data_from_response = lambda *_, **__: XetFileData("ab" * 32, "")
        hub.xet_get = lambda incomplete_path, **_: incomplete_path.write_bytes(b"real weights" * 1000)
        hub.hf_hub_download(sys.argv[1], "model.bin")
    """
    cache, variables = tmp_path / "hub", {"HF_ENDPOINT": mock_hub.url, "HF_HUB_DISABLE_XET": "0"}
    variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in ("first", "second"):
        job = Job(fill(tmp_path / "work", {}), network=False, HF_HUB_CACHE=str(cache), **variables)
        job.environment.pop("ALLOCLAB_TRIAL_FOLDER")
        job.run([*python(program), f"me/{name}"])
        assert "/blobs/" not in job.finish().partition("Held back")[2]
        kept = cache / f"models--me--{name}/snapshots/{'a' * 40}/model.bin"
        assert (kept.resolve(), kept.read_bytes()) == (cache / "blobs/ab" / ("ab" * 32), WEIGHTS)
    assert len(kept.resolve().with_suffix(".refs").read_text().splitlines()) == 2


def test_a_librarys_bytecode_goes_to_our_cache(tmp_path):
    library, ours = fill(tmp_path / "site-packages", {"theirs.py": ""}), tmp_path / "cache"
    variables = {"PYTHONPATH": str(library), "ALLOCLAB_BYTECODE_FOLDER": str(ours), "PYTHONPYCACHEPREFIX": ""}
    job = Job(fill(tmp_path / "work", {"mine.py": ""}), untouched=[ours], **variables)
    job.run(python("import sys; sys.dont_write_bytecode = False; import mine, theirs"))
    assert job.finish() == ""
    (kept,) = tmp_path.rglob("*.pyc")
    assert kept.is_relative_to(ours) and kept.name.startswith("theirs")


@pytest.fixture
def project(tmp_path):
    """A repository with changes of its own, and a venv with an old package."""
    folder = fill(tmp_path / "project", {"data/a.txt": "one", "model.py": "old"})
    for version in "12":
        about = f"thing-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"thing-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("thing.py", f"print({version})")
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: thing\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    setup = f"""
        git init -qb main; git config user.name t; git config user.email t@example.invalid
        git add .; git commit -qm one; git checkout -qb other; echo new > model.py; git commit -qam two
        git checkout -q main; echo edited > data/a.txt
        {sys.executable} -m venv --without-pip env; {sys.executable} -m pip --python env install -q ../thing-1*.whl
    """
    subprocess.run(shell(setup), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    "ending", ["oom", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ok", "timeout", "interrupted"))]
)
def test_git_pip_and_mv_leave_the_tree_as_it_was(tmp_path, project, ending):
    last = {"ok": "true", "oom": "python -c 'import torch; torch.empty(1 << 40, device=0)'"}.get(ending, "sleep 600")
    script = f"""set -e; cd {project}; git stash -q; git checkout -q other; mv data moved
        python -m pip --python env install -qU --no-index --find-links .. thing
        echo now $(cat model.py moved/a.txt) $(env/bin/python -m thing); {last}"""
    before = tree(project)
    with start(tmp_path, f"timeout_s={20 if ending == 'timeout' else 600} -- bash -c", script) as process:
        log = wait_for(lambda: next(tmp_path.glob("outputs/*/*/trial.log"), None))
        wait_for(lambda: "now new one 2" in log.read_text() or process.poll() is not None)
        if ending == "interrupted":
            os.kill(process.pid, signal.SIGINT)
        said = process.communicate()[0]
    assert "now new one 2" in log.read_text(), said
    assert said.startswith("failed" if ending == "interrupted" else ending)
    assert tree(project) == before
