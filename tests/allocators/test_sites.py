"""A pluggable allocator's trace has the stacks that PyTorch records for its own."""

import pytest

from alloclab.traces.format import Kind, Trace
from alloclab.trials.records.files import TRACE

# Each kind of request has a size of its own. The compiled code dies at once, so the next may take its address.
PROGRAM = """
import threading, torch

def make(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

def twice():
    make(1)
    make(2)

for _ in range(3):
    twice()
    make(3)
for mib in range(4, 24):
    exec(compile(f"make({mib})", f"{mib}_job.py", "exec"))
thread = threading.Thread(target=make, args=(24,))
thread.start()
thread.join()
"""


def stacks_of(result):
    trace = Trace.load(result["folder"] / TRACE)
    made = trace.events[trace.where(Kind.ALLOC)]
    jobs_own = [[frame for frame in stack if frame[0].endswith("job.py")] for stack in trace.sites]
    return [(int(event["bytes"]) >> 20, jobs_own[event["site"]]) for event in made]


@pytest.mark.slow
def test_each_request_has_the_stack_that_made_it(job):
    torchs, ours = map(stacks_of, job.sweep(PROGRAM, "allocator=caching,remap"))
    assert [mib for mib, _ in ours] == [1, 2, 3] * 3 + list(range(4, 25))
    assert len({str(stack) for _, stack in ours}) == 24
    assert ours == torchs
