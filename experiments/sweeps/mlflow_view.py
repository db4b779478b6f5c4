"""What a sweep's links open in MLflow: its report, and a view of the runs table with the columns that answer it.

A view is JSON in a tag of the experiment, as the UI's Share button saves it. MLflow leaves out the columns for which no
run has a value, so one view serves every workload. On a first visit MLflow's assistant takes a quarter of the window,
which at 1440 by 900 leaves the table 15 rows and 820 pixels. So columns are narrow, and the first link is the report's.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...trials.records.files import REPORT
from ..reports.measures import SAME
from .mlflow_store import runs_link

_TAG = "mlflow.sharedViewState."
ORDER = "trial_number"  # a metric. Sorted by date, MLflow would fold the trials into their parent's row
RECOMMENDED, DESCRIPTION = "recommended", "mlflow.note.content"  # tags
_TIMES = ("est_decode_ms", "decode_ms", "est_prefill_s", "prefill_s", "est_step_s")
ANSWERS = (*_TIMES, "live_gib", "need")
_FIGURES = (*ANSWERS, "least_budget_gib", "reserved_gib", "page_moves")
_SECTION = "Answers"

Metrics = Mapping[str, float]


def _width(characters: int) -> int:
    """In pixels."""
    return 26 + 7 * characters


def _charted(trials: Sequence[Metrics]) -> list[str]:
    """Those that differ, since an axis stretches the smallest difference to its whole height. Else the first."""
    found = {key: figures for key in ANSWERS if (figures := [each[key] for each in trials if key in each])}
    return [key for key, figures in found.items() if max(figures) > min(figures) * SAME] or list(found)[:1]


def _view(parent_id: str, values: Mapping[str, Collection[str]], trials: Sequence[Metrics]) -> dict[str, Any]:
    widths = {f"params.`{key}`": _width(min(max(7, *map(len, each)), 24)) for key, each in values.items()}
    widths["tags.`outcome`"] = _width(9)
    widths |= {f"metrics.`{key}`": _width(max(len(key), 7)) for key in _FIGURES}
    widths |= {f"tags.`{RECOMMENDED}`": _width(12), "tags.`device`": _width(20), "tags.`version.torch`": _width(13)}
    widths["tags.`remedy`"] = _width(60)
    always_shown = {"attributes.`Run Name`": _width(6), "runDateAndNestInfo": _width(2)}  # of the date, only its icon
    lines = {"type": "PARALLEL", "uuid": _SECTION, "metricSectionId": _SECTION, "selectedParams": list(values)}
    lines["selectedMetrics"] = _charted(trials)[::-1]  # the last gives the colours
    return {
        "searchFilter": f"tags.mlflow.parentRunId = '{parent_id}'",
        "orderByKey": f"metrics.`{ORDER}`",
        "orderByAsc": True,
        "selectedColumns": list(widths),
        "columnOrder": [*always_shown, *widths],
        "columnWidths": always_shown | widths,
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": True,
        "compareRunSections": [
            {"uuid": _SECTION, "name": _SECTION, "display": True, "isReordered": True, "columns": 1}
        ],
        "compareRunCharts": [lines],
        "isAccordionReordered": True,  # keeps our section above those that MLflow adds for every other metric
    }


def save_view(
    client: Any, experiment_id: str, parent_id: str, values: Mapping[str, Collection[str]], trials: Sequence[Metrics]
) -> None:
    """`values` are those of each swept key. `trials` are those that have ended so far."""
    client.set_experiment_tag(experiment_id, _TAG + parent_id, json.dumps(_view(parent_id, values, trials)))
    client.set_tag(parent_id, "view", "saved")


def links_of(address: str, parent: Any) -> list[str]:
    """To a sweep's report and to its table, as far as it has them; else to its parent run."""
    experiment_id, parent_id, links = parent.info.experiment_id, parent.info.run_id, []
    if DESCRIPTION in parent.data.tags:  # which it was given with its report
        links.append(runs_link(address, experiment_id, f"{parent_id}/artifacts/{REPORT}"))
    if "view" in parent.data.tags:
        links.append(f"{runs_link(address, experiment_id)}&viewStateShareKey={parent_id}")
    return links or [runs_link(address, experiment_id, parent_id)]


def latest_sweep(client: Any, experiment_id: str) -> Any:
    """The newest parent run that has a view, or None."""
    found = client.search_runs([experiment_id], "tags.view = 'saved'", max_results=1, order_by=["start_time DESC"])
    return found[0] if found else None
