"""Answers a job's call for a memory snapshot: its recording comes on standard input, and a pickle goes out."""

from __future__ import annotations

import pickle
import sys

from ...probe.capture import Recording
from ...traces.formats.export import to_snapshot
from .reading import trace_of

_PROTOCOL = 4  # which the job's Python reads, whatever its version


if __name__ == "__main__":
    trace = trace_of(Recording.read(sys.stdin.buffer), allocator=sys.argv[1], cap_bytes=int(sys.argv[2]))
    pickle.dump(to_snapshot(trace), sys.stdout.buffer, _PROTOCOL)
