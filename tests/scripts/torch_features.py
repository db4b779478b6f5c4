"""torch_features.py [FEATURE...]: what jobs ask of PyTorch's allocator. It needs only torch, and runs under `alloclab
exec` with a budget of 6 GiB, or by itself. Each feature prints a line, and on a real card its numbers are checked too.
"""

import gc
import os
import pickle
import sys
import tempfile
import traceback

import torch
import torch.distributed as dist
from torch import cuda, nn

MIB = 1 << 20
RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
IS_OURS = "ALLOCLAB_EXEC" in os.environ
FEATURES = {}


class NotInThisRelease(Exception):
    pass


def feature(function):
    FEATURES[function.__name__] = function


def mib(count):
    return torch.empty(int(count * MIB), dtype=torch.uint8, device="cuda")


def holds(tensor, expected):
    """The virtual GPU computes nothing."""
    return cuda.get_device_name().startswith("virtual") or torch.allclose(tensor, torch.as_tensor(expected).to(tensor))


def overlap(address, size, tensor):
    return address < tensor.data_ptr() + tensor.nbytes and tensor.data_ptr() < address + size


def oom_text(function, *arguments):
    try:
        function(*arguments)
    except torch.OutOfMemoryError as error:
        return str(error)
    raise AssertionError("it fitted")


def new_pool():
    if RELEASE < (2, 6):
        raise NotInThisRelease
    return cuda.MemPool()


@feature
def statistics():
    before = cuda.memory_stats()
    kept = mib(64), mib(0.25)
    mib(100)
    grown = {key: value - before.get(key, 0) for key, value in cuda.memory_stats().items()}
    assert grown["allocated_bytes.all.current"] == grown["requested_bytes.all.current"] == 64.25 * MIB
    assert (grown["allocated_bytes.small_pool.current"], grown["allocation.large_pool.current"]) == (MIB // 4, 1)
    assert (grown["allocation.all.allocated"], grown["allocated_bytes.all.freed"]) == (3, 100 * MIB)
    assert cuda.max_memory_allocated() - cuda.memory_allocated() == 100 * MIB
    assert cuda.max_memory_allocated() <= cuda.max_memory_reserved()
    assert f"{cuda.memory_allocated() >> 10} KiB" in cuda.memory_summary()
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == cuda.memory_allocated()
    if RELEASE >= (2, 9):
        assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    del kept


@feature
def raw_blocks():
    before = cuda.memory_allocated()
    address = cuda.caching_allocator_alloc(4 * MIB)
    assert cuda.memory_allocated() - before == 4 * MIB
    cuda.caching_allocator_delete(address)
    assert cuda.memory_allocated() == before


@feature
def scattered_memory():
    """Under remap the large block is a view, of memory that other blocks have had at other addresses."""
    blocks = [mib(63).fill_(index) for index in range(8)]
    del blocks[::2]
    side = cuda.Stream()
    with cuda.stream(side):
        large = mib(240).fill_(99)
    cuda.current_stream().wait_stream(side)
    assert holds(large, 99) and all(holds(block, 2 * index + 1) for index, block in enumerate(blocks))
    large.record_stream(cuda.current_stream())
    del large
    blocks += [mib(63).fill_(7) for _ in range(4)]
    assert [holds(block, value) for block, value in zip(blocks, (1, 3, 5, 7, 7, 7, 7, 7), strict=True)] == [True] * 8


@feature
def graph():
    side = cuda.Stream()
    with cuda.stream(side):
        x, freed_in_capture = torch.ones(16 * MIB, device="cuda"), mib(8)
    freed_in_capture.record_stream(cuda.current_stream())
    before = cuda.memory_allocated()
    with cuda.graph(captured := cuda.CUDAGraph(), stream=side):
        scratch = x + 1
        del freed_in_capture
        out, hidden = scratch * 2, scratch.data_ptr()
        del scratch
    assert 120 * MIB <= cuda.max_memory_allocated() - before < 129 * MIB
    cuda.empty_cache()
    others = [mib(64).fill_(5) for _ in range(10)]
    assert not any(overlap(hidden, 64 * MIB, other) for other in others)
    assert any(
        each["address"] == hidden and each["segment_pool_id"] == captured.pool() for each in cuda.memory_snapshot()
    )
    x.fill_(3)
    captured.replay()
    assert holds(out, 8) and all(holds(other, 5) for other in others)


@feature
def pool_of_a_dead_graph_is_given_back():
    with cuda.graph(captured := cuda.CUDAGraph()):
        mib(3500)[:8].zero_()
    assert "in private pools" in oom_text(mib, 3500)
    del captured
    mib(3500)


@feature
def graphed_training():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 8)).cuda(), torch.randn(64, 512).cuda()
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    graphed = cuda.make_graphed_callables(model, (torch.zeros_like(x),))
    graphed(x).sum().backward()
    assert holds(model[0].weight.grad, expected)


@feature
def graph_trees():
    """What `reduce-overhead` does with the allocator, without a compiler."""
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).cuda()
    compiled = torch.compile(model, backend="cudagraphs", dynamic=False)
    for rows in [64] * 4 + [128] * 4 + [64] * 2:
        x = torch.randn(rows, 512).cuda()
        expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        compiled(x).sum().backward()
        assert holds(model[0].weight.grad, expected)
    assert torch._inductor.cudagraph_trees.get_manager(0).new_graph_id().id >= 4
    model.zero_grad()
    torch._dynamo.reset()


@feature
def mem_pool():
    cuda.memory._set_allocator_settings(f"expandable_segments:{IS_OURS}")  # as some trainers do; it must change nothing
    with cuda.use_mem_pool(pool := new_pool()):
        inside = mib(3500)
        assert "out of memory" in oom_text(mib, 3500)
    assert [each["address"] for each in pool.snapshot()] == [inside.data_ptr()]
    assert cuda.memory_allocated() >= 3500 * MIB
    assert "out of memory" in oom_text(mib, 3500)  # the cap covers the pool
    del inside


@feature
def cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    assert torch.backends.cudnn.benchmark
    convolution = nn.Conv2d(64, 64, 3, bias=False).cuda().requires_grad_()
    nn.init.ones_(convolution.weight)
    out = convolution(torch.ones(8, 64, 56, 56, device="cuda"))
    out.sum().backward()
    assert holds(out, 64 * 9)


@feature
def nccl():
    """From torch 2.15 this is nccl2, which takes a snapshot as it starts."""
    backend = "nccl2" if RELEASE >= (2, 14) else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    dist.all_reduce(x := torch.ones(MIB, device="cuda"), async_op=True).wait()
    assert holds(x, 1)
    dist.destroy_process_group()


@feature
def snapshot():
    cuda.memory._record_memory_history(max_entries=1000)
    kept = mib(33)
    gone = mib(17).data_ptr()
    with tempfile.NamedTemporaryFile() as file:
        cuda.memory._dump_snapshot(file.name)
        taken = pickle.load(file)
    cuda.memory._record_memory_history(None)
    (block,) = [each for s in taken["segments"] for each in s["blocks"] if each["requested_size"] == kept.nbytes]
    assert (block["address"], block["state"]) == (kept.data_ptr(), "active_allocated")
    assert [frame["name"] for frame in block["frames"] if frame["filename"] == __file__][:2] == ["mib", "snapshot"]
    events = [
        each["action"] for each in taken["device_traces"][0] if (each.get("addr"), each["size"]) == (gone, 17 * MIB)
    ]
    assert events == ["alloc", "free_requested", "free_completed"]
    assert sum(each["allocated_size"] for each in taken["segments"]) == cuda.memory_allocated()
    assert "total_allocated" in cuda._memory_viz.segsum(taken)
    assert "17.0MiB" in cuda._memory_viz.trace(taken)


@feature
def profiler():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = mib(24)
    assert [each.device_memory_usage for each in profile.events() if each.name == "aten::empty"] == [kept.nbytes]


@feature
def out_of_memory():
    told, kept, ooms = [], mib(1500), cuda.memory_stats()["num_ooms"]
    torch._C._cuda_attach_out_of_memory_observer(lambda card, size, *_: told.append((card, size)))
    text = oom_text(mib, 5500)
    assert text.startswith("CUDA out of memory. Tried to allocate 5.37 GiB. GPU 0 has a total capacity of"), text
    assert f"Of the allocated memory {cuda.memory_allocated() / 2**30:.2f} GiB is allocated by PyTorch" in text, text
    assert " allowed; " in text and "is reserved by PyTorch but unallocated" in text, text
    assert (told, cuda.memory_stats()["num_ooms"] - ooms) == ([(0, 5500 * MIB)], 1)
    del kept


@feature
def memory_fraction():
    kept, total_bytes = mib(100), cuda.mem_get_info()[1]
    cuda.set_per_process_memory_fraction(fraction := 1024 * MIB / total_bytes)
    try:
        assert RELEASE < (2, 6) or abs(cuda.get_per_process_memory_fraction() - fraction) < 1e-6
        mib(700)
        assert "MiB allowed; " in oom_text(mib, 1000)
    finally:
        cuda.set_per_process_memory_fraction(1.0 if IS_OURS else 5600 * MIB / total_bytes)
    mib(3000)
    oom_text(mib, 6200)  # no fraction lifts the budget
    del kept


@feature
def sharing_is_refused_by_name():
    if not IS_OURS:
        raise NotInThisRelease
    try:
        torch.multiprocessing.reductions.reduce_tensor(mib(1))
    except RuntimeError as error:
        assert "CUDA IPC" in str(error), error
    else:
        raise AssertionError("it was shared")


def main():
    if not IS_OURS:
        cuda.set_per_process_memory_fraction(5600 * MIB / cuda.mem_get_info()[1])
    failed = False
    for name in sys.argv[1:] or FEATURES:
        cuda.init()
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
        try:
            FEATURES[name]()
            cuda.synchronize()
            print("ok", name, flush=True)
        except NotInThisRelease:
            print("absent", name, flush=True)
        except Exception:
            print("FAILED", name, traceback.format_exc(), flush=True)
            failed = True
    sys.exit(failed)


main()
