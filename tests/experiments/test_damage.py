"""Files that are empty, cut short or of the wrong shape, and folders that cannot be written."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from command_line import RUN, environment

from alloclab.experiments import cli
from alloclab.experiments.commands import explain
from alloclab.experiments.reports import build, effects, recommendations, tables
from alloclab.experiments.reports.sweep_data import read_sweep
from alloclab.experiments.reports.terminal import print_line, summary_rows
from alloclab.experiments.sweeps.resume import Ledger
from alloclab.trials.errors import BadInput
from alloclab.trials.records.files import read_result
from alloclab.trials.records.spec import read_spec

STORED = Path(__file__).parents[1] / "stored/v1"
DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "list": lambda data: b"[1]",
    "null": lambda data: b"null",
    "bare": lambda data: b'{"format_version": 1, "status": "ok"}',
    "deep": lambda data: b"[" * 100_000,
}


def each_damage(path):
    """Leaves the file whole again at the end."""
    whole = path.read_bytes()
    for name, damage in DAMAGES.items():
        path.write_bytes(damage(whole))
        yield name
    path.write_bytes(whole)


def with_one_field_wrong(data):
    yield from (None, "x", [1], {"x": 1}, float("nan"))
    if isinstance(data, dict):
        for key, value in data.items():
            yield from (data | {key: wrong} for wrong in with_one_field_wrong(value) if key != "params" or not wrong)
    elif isinstance(data, list) and data:
        yield from ([wrong, *data[1:]] for wrong in with_one_field_wrong(data[0]))


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(STORED, tmp_path / "v1")


@pytest.fixture
def attempt(plan_of, small_log):
    """Opens a sweep's ledger, and ends the trials that are left with stored results."""

    def run():
        plan = plan_of(f"-m workload=snapshot workload.path={small_log.name} allocator=rmm,planned")
        with Ledger(plan) as ledger:
            reused = [trial.folder.name for trial, _ in ledger.finished]
            for trial in plan.trials:
                shutil.copytree(STORED / trial.folder.name, trial.folder, dirs_exist_ok=True)
                ledger.note_ended(trial)
        return plan, reused

    return run


@pytest.mark.parametrize("name", ["result.json", "trace.zip", ".ended", "record"])
def test_resuming_redoes_only_what_is_damaged(attempt, name):
    plan, _ = attempt()
    (record,) = Path("multirun/.unfinished").glob("*.json")
    for _ in each_damage(record if name == "record" else plan.trials[0].folder / name):
        with Ledger(plan) as ledger:
            assert [trial for trial, _ in ledger.finished] == ([] if name == "record" else plan.trials[1:])
    with Ledger(plan) as ledger:
        assert (len(ledger.finished), ledger.warnings) == (2, [])


def test_a_moved_sweep_resumes(attempt, tmp_path, tmp_path_factory, monkeypatch):
    attempt()
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "project"))
    shutil.rmtree(tmp_path / "multirun")
    assert attempt()[1] == ["0", "1"]


@pytest.mark.parametrize(("name", "trials"), [("result.json", 1), ("trace.zip", 2)])
def test_a_report_goes_on_without_a_damaged_file_and_explain_refuses_it(sweep, capsys, name, trials):
    for _ in each_damage(path := sweep / "0" / name):
        page, table = build.build_report(sweep)
        assert f"{path} is damaged" in capsys.readouterr().err
        assert "allocator=planned" in page.read_text()
        assert len(table.read_text().splitlines()) == 1 + trials
        with pytest.raises(BadInput):
            explain.main([str(path)])


def test_a_trace_with_a_wrong_field_is_refused_or_explained(sweep):
    with zipfile.ZipFile(path := sweep / "0/trace.zip") as archive:
        meta, events = json.loads(archive.read("meta.json")), archive.read("events.bin")
    refused = 0
    for wrong in with_one_field_wrong(meta):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("meta.json", json.dumps(wrong))
            archive.writestr("events.bin", events)
        try:
            assert explain.main(["--json", str(path)]) == 0
        except BadInput:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("trial", ["0", "1"])
def test_a_result_that_is_accepted_can_be_shown_everywhere(sweep, trial):
    path, refused = sweep / trial / "result.json", 0
    for wrong in with_one_field_wrong(json.loads(path.read_text())):
        path.write_text(json.dumps(wrong))
        if (result := read_result(path.parent)) is None:
            refused += 1
            continue
        print_line("name", result)
        assert summary_rows(result)
        assert recommendations.recommend("", read_sweep(sweep).rows).text
        assert tables.allocators_side_by_side(read_sweep(sweep)).rows
        assert effects.effects_of(read_sweep(sweep))[0].sentences
        assert explain.main([str(path)]) == 0
    assert refused > 50


def test_a_damaged_manifest_is_one_message(sweep):
    path = sweep / "sweep.json"
    for _ in each_damage(path):
        with pytest.raises(BadInput, match=r"sweep\.json is damaged"):
            read_sweep(sweep)
    whole = json.loads(path.read_text())
    for wrong in ({"varying": 3}, {"trials": [3]}, {"trials": [whole["trials"][0] | {"overrides": [3]}]}):
        path.write_text(json.dumps(whole | wrong))
        with pytest.raises(BadInput, match=r"sweep\.json is damaged"):
            read_sweep(sweep)


@pytest.mark.parametrize(
    ("blocked", "flags"), [("outputs", []), ("multirun", ["-m"]), ("multirun/.unfinished", ["-m"])]
)
def test_a_file_in_a_folders_place_is_one_message(tmp_path, small_log, monkeypatch, capsys, blocked, flags):
    monkeypatch.chdir(tmp_path)
    Path(blocked).parent.mkdir(exist_ok=True)
    Path(blocked).touch()
    monkeypatch.setattr("sys.argv", ["alloclab", *flags, "workload=snapshot", f"workload.path={small_log}"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: cannot use ")
    assert blocked in line


def test_a_full_disk_is_one_message(tmp_path, small_log):
    if subprocess.run(["sh", "-c", "unshare -Urm true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    (tmp_path / "disk").mkdir()
    inside = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=8k none disk && cd disk && exec "$@"', "sh"]
    command = [*inside, *RUN, "workload=snapshot", f"workload.path={small_log}"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "No space left on device" in line) == (2, True)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda text: text[:50], "spec.json"),
        (lambda text: text.replace('"sms": 82', '"sms": "many"'), "device.sms"),
        (lambda text: text.replace('"as_recorded": false', '"as_recorded": 7'), "as_recorded"),
    ],
)
def test_a_damaged_spec_is_refused_with_the_fields_name(tmp_path, damage, named):
    (tmp_path / "spec.json").write_text(damage((STORED.parent / "specs/snapshot.json").read_text()))
    with pytest.raises(BadInput, match=named):
        read_spec(tmp_path)
