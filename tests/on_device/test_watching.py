"""Threads and the cycle collector, with shapes only and with real numbers."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from gc import collect

import pytest
import rig
import torch

from alloclab.devices.units import KIB, MIB


@contextlib.contextmanager
def job():
    with rig.computing() if rig.kind == "virtual" else contextlib.nullcontext(), rig.watching() as result:
        yield result


def add_up(count):
    return torch.tensor(list(range(count)), device="cuda").sum().item()


def test_threads_are_followed():
    class Worker(threading.Thread):
        def run(self):
            with ThreadPoolExecutor(2) as pool:
                self.sums = [add_up(3), *pool.map(add_up, (4, 5))]

    with job():
        worker = Worker()
        worker.start()
        worker.join()
    assert worker.sums == [3, 6, 10]


def drop_in_a_cycle(size_bytes):
    cycle = [torch.empty(size_bytes, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)


def collect_automatically():
    return [[] for _ in range(3 * gc.get_threshold()[0])]


@pytest.mark.parametrize(
    ("size_bytes", "free", "doubted"),
    [
        (256 * MIB, collect_automatically, True),
        (4 * KIB, collect_automatically, False),
        (256 * MIB, lambda: gc.collect(), False),
        (256 * MIB, collect, False),
    ],
)
def test_tensors_that_the_collector_frees_unasked_are_a_doubt(size_bytes, free, doubted):
    gc.collect()
    with job() as result:
        gc.collect(0)
        before_bytes = rig.allocator.stats().live_bytes
        drop_in_a_cycle(size_bytes)
        free()
        assert rig.allocator.stats().live_bytes == before_bytes
    assert ["freed 256 MiB" in doubt and "test_watching.py" in doubt for doubt in result.get("doubts", [])] == (
        [True] if doubted else []
    )


def test_watching_can_end_inside_an_operator_as_a_signals_handler_would():
    with contextlib.ExitStack() as stack:
        result = stack.enter_context(job())
        torch._C._pop_torch_dispatch_stack(None)  # as PyTorch does around each operator
    assert result["findings"] == []
    assert torch._C._len_torch_dispatch_stack() == 0
