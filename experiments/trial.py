"""The trial process: `python -m alloclab.experiments.trial FOLDER` reads spec.json there and writes result.json.

It needs neither Hydra nor MLflow.
"""

from __future__ import annotations

import json
import os
import resource
import sys
import time
import traceback
from pathlib import Path

from ..runtime import UnsupportedModel
from . import workloads
from .child import die_with_parent
from .errors import Unsupported
from .files import SPEC, Result, write_result
from .fingerprint import versions
from .follow_up import follow_up
from .session import Session
from .spec import TrialSpec


def run_trial(spec: TrialSpec, folder: Path) -> Result:
    start, session = time.monotonic(), Session(spec, folder)
    session.report("start")
    try:
        workloads.load(spec.workload).run(spec, session)
        outcome = session.outcome
    except (Unsupported, UnsupportedModel) as error:
        outcome = {"status": "unsupported", "reason": str(error)}
    except Exception as error:
        traceback.print_exc()
        if oom := session.describe_oom(error):
            outcome = {"status": "oom", "reason": str(error).partition("\n")[0], "oom": oom}
        else:
            outcome = {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:2000]}
    costs = {
        "wall_s": round(time.monotonic() - start, 3),
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    # Written now, so that a follow-up that runs out of time cannot cost the result.
    result = write_result(folder, outcome | session.result | costs | {"versions": versions()})
    session.report("follow-up")
    follow_up(spec, folder, result)
    return write_result(folder, result)


def main(where: str) -> None:
    die_with_parent()
    folder = Path(where).absolute()
    result = run_trial(TrialSpec.from_json(json.loads((folder / SPEC).read_bytes())), folder)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0 if result["status"] in ("ok", "oom") else 1)  # tearing down torch takes a second and gains nothing


if __name__ == "__main__":
    main(sys.argv[1])
