"""`alloclab report`: rebuilds a sweep's report and CSV from its folder, and replaces them on its MLflow run."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...trials.errors import BadInput
from ...trials.records.files import PAGE, SWEEP
from ..reports.build import build_report
from ..reports.sweep_data import read_sweep
from ..reports.terminal import row, say
from ..sweeps import mlflow_store as store
from ..sweeps.mlflow_address import ui_address
from ..sweeps.mlflow_view import links_of, page_link


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="alloclab report", description="Rebuild a sweep's report, with CSV.")
    parser.add_argument("folder", nargs="?", type=Path, help="the sweep's; by default the latest under multirun/")
    folder = parser.parse_args(arguments).folder
    if folder is None:
        if not (manifests := list(Path("multirun").glob(f"*/*/{SWEEP}"))):
            raise BadInput("there is no sweep under multirun/: run one with -m, or name its folder")
        folder = max(manifests, key=lambda path: path.stat().st_mtime).parent
    sweep, uri = read_sweep(folder), store.tracking_uri()
    address, client, runs = ui_address(uri), None, {}
    with _or_a_warning(uri):
        opened, experiment_id = store.open_store(uri, sweep.experiment)
        runs = {run.data.tags.get("trial"): run for run in store.runs_of(opened, experiment_id, sweep.sweep_id)}
        client = opened
    trials = {each.folder: runs[each.folder.name].info for each in sweep.rows if each.folder.name in runs}
    links = {place: page_link(address, run.experiment_id, run.run_id) for place, run in trials.items()}
    files = build_report(folder, links)
    row("table", str(files[1]))
    if client and (parent := runs.get(None)):
        with _or_a_warning(uri):
            for path in files:
                client.log_artifact(parent.info.run_id, str(path))
            for place, run in trials.items():
                client.log_artifact(run.run_id, str(place / PAGE))
            row("MLflow", "\n".join(links_of(address, parent)))
    elif client:
        row("MLflow", "this store does not have the sweep")
    return 0


@contextmanager
def _or_a_warning(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of store has its own
        said = f"{store.without_password(uri)} said: {store.complaint(error)}"
        say(f"warning: the report stays on disk only, since {said}", stderr=True)
