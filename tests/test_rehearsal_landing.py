"""What reaches the user's folders once a job has ended, and what stays with the trial."""

import gzip
import io
import pickle
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from rehearsing import Job, fill, python, shell, tree

from alloclab.experiments.rehearsal import placing


def torch_file():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


def writing(job, files):
    source = fill(job.work.parent / f"source-{job.stage.name}", files)
    job.run(["cp", "-r", f"{source}/.", "."])
    return job


def files_in(folder):
    return {name: contents for name, (contents, _, _) in tree(folder).items() if contents is not None}


def test_only_what_no_run_could_resume_from_lands(tmp_path):
    earlier = {"plot.png": b"\0old", "metrics.json": "old", "base/config.json": "{}", "base/model.safetensors": b"\0"}
    landing = {"metrics.json": b"new", "train.log": b"saved last.pt", "plots/loss.png": b"\0png", "run/log.txt": b"1"}
    held = {
        "plot.png": b"\0new",
        "plot.json": b"{}",
        "last.pt": b"",
        "last.json": b"{}",
        "trainer_state.json": b"{}",
        "pointer": b"last.pt\n",
        "own/weights.raw": b"\0",
        "own/checkpoints/epoch.txt": b"3",
        "unnamed": torch_file(),
        "packed": gzip.compress(torch_file()),
        "optimizer.pkl": pickle.dumps([1.0]),
        "base/README.md": b"new",
        "base/config.json": b"new",
        "run/latest": b"x",
        "run/final/.tmpA1": b'\x10\0\0\0\0\0\0\0{"w":',
        "run/final/card.md": b"beside",
        "cut/checkpoint-2/config.json": b"{}",
    }
    work = fill(tmp_path / "work", earlier)
    expected = files_in(work) | landing
    job = writing(Job(work), landing | held)
    job.run(shell("mkdir -p empty/checkpoint-4 samples; ln -s final run/newest; rm base/model.safetensors"))
    notes = job.finish()
    assert files_in(work) == expected
    assert {path.name for path in work.iterdir() if path.is_dir()} == {"base", "plots", "run", "samples"}
    assert files_in(job.stage / "held-back") == held | {"run/newest": "final"}
    assert files_in(job.stage / "replaced") == {"metrics.json": b"old"}
    for said in (
        "wrote plots/loss.png",
        "changed metrics.json",
        str(job.stage / "held-back"),
        "base/model.safetensors",
    ):
        assert said in notes


def test_nothing_lands_from_other_runs_and_the_next_starts_afresh(tmp_path):
    work = fill(tmp_path / "work", {"notes.txt": "old"})
    before = tree(work)
    Job(work).run(shell(f"echo new > notes.txt; echo x > {tmp_path}/far.txt; kill -9 $$"), status=-signal.SIGKILL)
    job = Job(work, lands=False)
    assert job.run(shell("cat notes.txt; ls; echo new > more.txt")) == "oldnotes.txt\n"
    assert "more.txt" in job.finish()
    assert tree(work) == before and not (tmp_path / "far.txt").exists()


def test_a_job_that_leaves_nothing_has_no_notes(tmp_path):
    job = Job(fill(tmp_path / "work", {"notes.txt": "old"}))
    job.run(shell("touch notes.txt; rm $(mktemp)"))
    assert job.finish() == ""
    assert list(job.stage.iterdir()) == []


def test_trials_at_once_keep_the_original_and_each_others_rows(tmp_path):
    work = fill(tmp_path / "work", {"rows.csv": "head\n", "best.txt": "real\n"})
    jobs = [Job(work, stage=tmp_path / f"stage{number}") for number in range(4)]
    for number, job in enumerate(jobs):
        job.run(shell(f"echo {number} >> rows.csv; echo {number} >> new.csv; echo {number} > best.txt"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(Job.finish, jobs))
    assert sorted((work / "rows.csv").read_text().split()) == ["0", "1", "2", "3", "head"]
    assert sorted((work / "new.csv").read_text().split()) == ["0", "1", "2", "3"]
    assert sorted(path.read_text().strip() for path in tmp_path.glob("[ws]*/**/best.txt")) == [*"0123", "real"]


def test_an_original_stays_if_it_cannot_be_kept(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    job = writing(Job(fill(tmp_path / "work", {"notes.txt": "old"})), {"notes.txt": "new"})
    monkeypatch.setattr(placing.shutil, "copy2", full_disk)
    assert "notes.txt could not be written: No space" in job.finish()
    assert files_in(job.work) == {"notes.txt": b"old"}


def test_nothing_lands_through_a_link_that_the_job_removed(tmp_path):
    data = fill(tmp_path / "data", {"a.txt": "real"})
    job = Job(fill(tmp_path / "work", {}))
    (job.work / "out").symlink_to(data)
    job.run(shell("rm out; mkdir out; echo new > out/a.txt; echo new > out/b.txt"))
    job.finish()
    assert files_in(data) == {"a.txt": b"real"}


def test_a_databases_journal_stays_with_the_database(tmp_path):
    job = Job(fill(tmp_path / "work", {"runs.db": b"\0old"}))
    writing(job, {"runs.db": b"\0new", "runs.db-wal": b"\0"}).finish()
    assert files_in(job.work) == {"runs.db": b"\0old"}


@pytest.mark.parametrize("lands", [True, False])
def test_downloads_are_kept_from_any_run_and_tuning_from_none(tmp_path, lands):
    repo = ".cache/huggingface/hub/models--a--b"
    home = fill(tmp_path / "home", {f"{repo}/blobs/old": b"\0old"})
    downloads = {
        f"{repo}/blobs/1f": torch_file(),
        f"{repo}/refs/main": b"abc",
        ".cache/torch/hub/checkpoints/resnet.pth": torch_file(),
        ".cache/huggingface/datasets/set/train.arrow": b"\0",
    }
    others = [f"{repo}/blobs/old", f"{repo}/blobs/2e.incomplete", f"{repo}/snapshots/abc/model.safetensors"]
    others += [".triton/cache/k/best.json", ".cache/huggingface/datasets/set/cache-1a.arrow"]
    source = fill(tmp_path / "source", downloads | dict.fromkeys(others, b"new"))
    (source / repo / "snapshots/abc/pytorch_model.bin").symlink_to("../../blobs/1f")
    unset = dict.fromkeys(["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"], "")
    job = Job(fill(tmp_path / "work", {}), lands=lands, HOME=str(home), **unset)
    job.run(["cp", "-r", f"{source}/.", home])
    assert "downloads are kept" in job.finish()
    link = {f"{repo}/snapshots/abc/pytorch_model.bin": "../../blobs/1f"}
    assert files_in(home) == downloads | link | {f"{repo}/blobs/old": b"\0old"}


def test_only_libraries_bytecode_is_kept(tmp_path):
    library = fill(tmp_path / "library", {"theirs.py": ""})
    job = Job(fill(tmp_path / "work", {"mine.py": ""}), lands=False, PYTHONPATH=str(library), PYTHONPYCACHEPREFIX="")
    job.run(python("import sys; sys.dont_write_bytecode = False; import mine, theirs"))
    assert job.finish() == ""
    assert [path.name.partition(".")[0] for path in tmp_path.rglob("*.pyc")] == ["theirs"]
