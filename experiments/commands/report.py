"""`alloclab report`: rebuilds a sweep's report and CSV from its folder, and replaces them on its MLflow run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...trials.errors import BadInput
from ...trials.records.files import SWEEP
from ..reports.build import build_report
from ..reports.sweep_data import read_sweep
from ..reports.terminal import row, say
from ..sweeps import mlflow_store as store
from ..sweeps.mlflow_view import links_of


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="alloclab report", description="Rebuild a sweep's report, with CSV.")
    parser.add_argument("folder", nargs="?", type=Path, help="the sweep's; by default the latest under multirun/")
    folder = parser.parse_args(arguments).folder
    if folder is None:
        if not (manifests := list(Path("multirun").glob(f"*/*/{SWEEP}"))):
            raise BadInput("there is no sweep under multirun/: run one with -m, or name its folder")
        folder = max(manifests, key=lambda path: path.stat().st_mtime).parent
    files, sweep, uri = build_report(folder), read_sweep(folder), store.tracking_uri()
    row("table", str(files[1]))
    try:
        client, experiment_id = store.open_store(uri, sweep.experiment)
        parents = [run for run in store.runs_of(client, experiment_id, sweep.sweep_id) if "trial" not in run.data.tags]
        for path in files if parents else ():
            client.log_artifact(parents[0].info.run_id, str(path))
    except Exception as error:  # each kind of store has its own
        said = f"{store.without_password(uri)} said: {store.complaint(error)}"
        say(f"warning: the report stays on disk only, since {said}", stderr=True)
        return 0
    links = links_of(store.ui_address(uri), parents[0]) if parents else ["this store does not have the sweep"]
    row("MLflow", "\n".join(links))
    return 0
