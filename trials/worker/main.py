"""A stage's process: it reads spec.json in its folder, runs the workload once and writes result.json."""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from ...probe.processes import STOP_SIGNAL
from .. import workloads
from ..child import die_with_parent
from ..records.files import write_result
from ..records.fingerprint import versions
from ..records.result import Result
from ..records.spec import INTERRUPTED, read_spec
from .session import Session


def main(where: str) -> None:
    die_with_parent()
    start, folder = time.monotonic(), Path(where).absolute()
    spec = read_spec(folder)
    session = Session(spec, folder)

    def end(outcome: Result) -> NoReturn:
        signal.signal(STOP_SIGNAL, signal.SIG_IGN)
        peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        # A job's process gives its own peak, since the kernel counts only children that were waited for.
        peak_bytes = max(peak_kib * 1024, session.result.get("peak_host_bytes", 0))
        costs = Result(wall_s=round(time.monotonic() - start, 3), peak_host_bytes=peak_bytes)
        write_result(
            folder, (session.reading.overlap or outcome) | Result(versions=versions()) | session.result | costs
        )
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # tearing down torch takes a second and gains nothing

    def stop(*_: object) -> None:
        if session.can_stop:
            signal.signal(STOP_SIGNAL, signal.SIG_IGN)
            session.end_measuring()
            end({"status": "failed", "reason": INTERRUPTED})

    signal.signal(STOP_SIGNAL, stop)
    session.report("start")
    try:
        workloads.load(spec.workload).run(spec, session)
    except Exception as error:
        outcome = session.outcome_of(error)
        if outcome["status"] != "unsupported":
            traceback.print_exc()
        end(outcome)
    session.reading.weigh_survived_ooms()
    end(session.outcome)


if __name__ == "__main__":
    main(sys.argv[1])
