"""Runs generated jobs leaping and in full, and compares the answers.

python tests/differential.py FIRST_SEED JOBS
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from generated_jobs import CARD_MIB, HELPER, generate

from alloclab.experiments.api import run


class Outcome(NamedTuple):
    seed: int
    kinds: list
    in_full: str
    status: str
    doubts: list

    @property
    def verdict(self):
        if self.status not in ("ok", "oom") or self.in_full == "failed":
            return "NO ANSWER"
        if self.status == "oom":
            return "oom" if self.in_full == "oom" else "FALSE OOM"
        if self.in_full == "oom":
            return "oom, given as a doubt" if self.doubts else "WRONG FITS"
        return "fits, with doubts" if self.doubts else "fits"


def compare(seeds, root):
    """The server that some jobs ask is the test's own."""
    command, outcomes = [sys.executable, Path(__file__).parent / "scripts/run_in_full.py", str(CARD_MIB)], []
    with (
        socket.create_server(("127.0.0.1", 0), backlog=1000) as server,
        mock.patch.dict(os.environ, PORT_OF_THE_TEST=str(server.getsockname()[1]), OMP_NUM_THREADS="1"),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare,
    ):
        for job in map(generate, seeds):
            (folder := Path(root, str(job.seed))).mkdir()
            (folder / "job.py").write_text(job.program)
            (folder / "helper.py").write_text(HELPER)
            endings = set()
            for rank in range(job.ranks):
                print(folder, rank, file=bare.stdin, flush=True)
                endings.add(bare.stdout.readline().strip())
            in_full = next(each for each in ("failed", "oom", "ok") if each in endings)
            with contextlib.chdir(folder):
                keys = "device=rtx3060", f"device.memory={CARD_MIB}MiB", "rerun_uncapped=false"
                (result,) = run(*keys, "--", *job.launcher, "job.py")
            outcomes.append(Outcome(job.seed, job.kinds, in_full, result["status"], result.get("doubts", [])))
            if outcomes[-1].verdict not in ("fits", "oom"):
                print(job.seed, outcomes[-1].verdict, *result.get("doubts", ()), result.get("reason", ""), flush=True)
    return outcomes


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    root, shares = tempfile.mkdtemp(), len(os.sched_getaffinity(0))
    print(f"The jobs are in {root}", flush=True)
    with ProcessPoolExecutor(shares) as pool:
        parts = pool.map(
            compare, [range(first + each, first + count, shares) for each in range(shares)], [root] * shares
        )
        outcomes = [each for part in parts for each in part]
    print(dict(Counter(each.verdict for each in outcomes)))
    print("Jobs with each kind of event:", dict(Counter(kind for each in outcomes for kind in set(each.kinds))))
