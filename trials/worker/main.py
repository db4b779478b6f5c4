"""A worker: it reads spec.json in its folder, runs the workload once and hands the run to its parent."""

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
from ..child import die_with_parent
from ..records.fingerprint import versions
from ..records.result import Figures
from ..records.spec import read_spec
from ..run import STOPPED_BY_USER, How, Run, hand_over
from .session import Session


def main(where: str) -> None:
    die_with_parent()
    start, folder = time.monotonic(), Path(where).absolute()
    spec = read_spec(folder)
    session = Session(spec, folder)

    def end(run: Run) -> NoReturn:
        signal.signal(STOP_SIGNAL, signal.SIG_IGN)
        peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        # A job's process gives its own peak, since the kernel counts only children that were waited for.
        peak_bytes = max(peak_kib * 1024, run.figures.get("peak_host_bytes", 0))
        costs = Figures(wall_s=round(time.monotonic() - start, 3), peak_host_bytes=peak_bytes)
        hand_over(run.with_figures(costs | {"versions": run.figures.get("versions", versions())}), folder)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # tearing down torch takes a second and gains nothing

    def stop(*_: object) -> None:
        if session.can_stop:
            signal.signal(STOP_SIGNAL, signal.SIG_IGN)
            session.end_measuring()
            end(session.run(STOPPED_BY_USER))

    signal.signal(STOP_SIGNAL, stop)
    session.report("start")
    try:
        run = spec.kind.run(spec, session)
    except Exception as error:
        run = session.run(session.ending_of(error))
        if run.ending.how is not How.REFUSED:
            traceback.print_exc()
    end(run)


if __name__ == "__main__":
    main(sys.argv[1])
