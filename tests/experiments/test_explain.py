import base64
import json
import os
import pickle
import textwrap
import tracemalloc

import pytest
from command_line import alloclab
from hypothesis import given, settings
from hypothesis import strategies as st

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.commands import explain
from alloclab.traces.formats.oom_message import diagnose_messages
from alloclab.traces.formats.readers import parse
from alloclab.trials.errors import BadInput

OLD = "CUDA out of memory. Tried to allocate {} (GPU 0; 16.00 GiB total capacity; 12.00 GiB already allocated; {})"
NEW = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {} of which {} is free. {}"
    "Of the allocated memory 20.00 GiB is allocated by PyTorch, and 2.00 GiB is reserved by PyTorch but unallocated."
)
ASYNC = (
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 20.00 GiB\n"
    "Requested               : {}\nDevice limit            : 24.00 GiB\nFree (according to CUDA): 8.00 MiB\n"
)
RMM = "Maximum pool size exceeded (failed to allocate {0}): Not enough room to grow, "
RMM += "current/max/try size = 8 GiB, 8 GiB, {0}"


def new(requested, free, between="", total="23.00 GiB"):
    return NEW.format(requested, total, free, between)


def with_idle(message, idle):
    return message.replace("2.00 GiB is reserved", f"{idle} is reserved")


OWN = "Including non-PyTorch memory, this process has {} memory in use. "
HINT = " If reserved but unallocated memory is large try setting PYTORCH_ALLOC_CONF=expandable_segments:True to avoid"
FRAGMENTED = new("1.00 GiB", "0 bytes") + HINT
PRIVATE = with_idle(new("3.00 GiB", "100.00 MiB", total="21.00 GiB"), "50.00 MiB").replace(
    "PyTorch, and", "PyTorch, with 6.00 GiB allocated in private pools (e.g., CUDA Graphs), and"
)
THIN = with_idle(new("20.00 MiB", "2.00 MiB", total="21.00 GiB"), "90.00 MiB") + HINT
CUPY = "OutOfMemoryError: Out of memory allocating 2,147,483,648 bytes (allocated so far: 7,516,192,768 bytes{})."
VLLM = "Free memory on device cuda:0 ({}/40.0 GiB) on startup is less than desired GPU memory utilization ({} GiB)."
FRAME = 'Traceback (most recent call last):\n  File "load.py", line 9, in fetch\n    {}\n'
BARE = "RuntimeError: CUDA error: out of memory"
SUMMARY = "|  CUDA OOMs: {}  |  cudaMalloc retries: 4  |\n| Allocated memory | 1024 MB | 2000 MB |\n"
SUMMARY += "| GPU reserved memory | 8192 MB | 8192 MB |"
ERROR = "torch.OutOfMemoryError: " + FRAGMENTED
LLAMA = """llama_model_load_from_file_impl: using device CUDA0 (NVIDIA L4) - 22000 MiB free
load_tensors:        CUDA0 model buffer size =  4096.00 MiB
load_tensors:        CUDA1 model buffer size =  9000.00 MiB
ggml_backend_cuda_buffer_type_alloc_buffer: allocating {} MiB on device 0: cudaMalloc failed: out of memory
llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache"""
ABSURD = new("90000.00 GiB", "1.00 GiB")
CUBLAS = FRAME.format("loss.backward()") + "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `f`"
NVML = 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/{}.cpp":830, please report a bug'
NO_ENGINE = "RuntimeError: FIND was unable to find an engine to execute this computation"
CHILD_FAILED = FRAME.format("run(args)") + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
FULL = new("9.00 GiB", "0 bytes")
EXABYTE = "CUDA out of memory. Tried to allocate more than 1EB memory."
MPS = "MPS backend out of memory (MPS allocated: 7.00 GB, other allocations: 1.00 GB, max allowed: 9.00 GB). "
MPS += "Tried to allocate 2.00 GB on private pool."


def raised_in(file, function, error=ERROR):
    return f'Traceback (most recent call last):\n  File "/env/{file}", line 7, in {function}\n    x = f(x)\n{error}'


# A log, its verdict, what is said of it, and what must not be.
PROGRAMS = [
    (NVML.format("CUDACachingAllocator"), "unknown", "as on MIG", "Not an OOM"),
    (raised_in("My_job.py", "f"), "fragmentation", "request 1.00 GiB at env/My_job.py:7", "doubt"),
    (raised_in("site-packages/torch/serialization.py", "default_restore_location", FULL), "capacity", "map_l", "batch"),
    (raised_in("site-packages/torch/nn/modules/module.py", "_apply", FULL), "capacity", "16 bits", "smaller batch"),
    (raised_in("torch/optim/adam.py", "_multi_tensor_adam", FULL), "capacity", "foreach=False", "smaller batch"),
    (raised_in("c10d.py", "all_gather_object", EXABYTE), "capacity", "in the same order", "shapes"),
    (
        "RuntimeError: DataLoader worker killed. It is possible that workers are out of shared memory",
        "host",
        "--shm-size",
        "smi",
    ),
    (
        "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
        "unknown",
        "num_stages",
        "smi",
    ),
    (
        "Available memory of 0 is smaller than requested bytes of 2097152",
        "unknown",
        "2 MiB next in the provider",
        "torch",
    ),
    (MPS, "budget", "would hold 10.00 GiB, and its limit is 9.00 GiB", "cuda"),
    (
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes.",
        "unknown",
        "2.00 GiB",
        "torch",
    ),
    ("ResourceExhaustedError: OOM when allocating tensor with shape[4,9]", "unknown", "TensorFlow's own pool", "torch"),
    (new("5.00 GiB", "9.00 GiB", total="32.00 GiB").replace("CUDA", "XPU"), "unknown", "split the tensor", "host"),
    (FRAGMENTED.replace("CUDA out", "NPU out"), "fragmentation", "keep the shapes the same", "CUDA"),
    (FRAGMENTED.replace("CUDA out", "HIP out"), "fragmentation", "PYTORCH_HIP_ALLOC_CONF", "CUDA"),
    (new("1.00 GiB", "0 bytes", total="80.00 GiB").replace("CUDA", "HIP"), "others", "stop the other", "nvidia"),
    ("CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", "unknown", "other processes", "orch"),
    ("RuntimeError: CUDA failed with error out of memory", "unknown", "other processes", "orch"),
    (NO_ENGINE, "unknown", "doubt PyTorch says the same when cuDNN is broken", "Not an OOM"),
    (
        "Load weight end. avail mem=3.50 GB, mem usage=20.00 GB.\n"
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        "budget",
        "the weights took 20.00 GiB, and left 3.50 GiB of the card cure raise --mem-fraction-static",
        "lower",
    ),
    (raised_in("sglang/srt/runner.py", "capture"), "fragmentation", "lower --mem-fraction-static", "expandable"),
    (raised_in("sglang/srt/loader.py", "load_model"), "fragmentation", "quantize the weights", "lower"),
    (raised_in("vllm/v1/runner.py", "_dummy_sampler_run"), "fragmentation", "lower max_num_seqs", "expandable"),
    (raised_in("vllm/v1/runner.py", "execute_model", BARE), "unknown", "--max-num-batched-tokens", "empty_cache"),
    (raised_in("vllm/x.py", "f", new("1.00 GiB", "0 bytes", total="80.00 GiB")), "others", "nvidia-smi", "vLLM"),
    (raised_in("vllm/x.py", "f", "KeyError: 1\n") + raised_in("a.py", "f"), "fragmentation", "expandable", "vLLM"),
    (LLAMA.format("20480.00"), "capacity", "20.00 GiB for the KV cache, beside 4.00 GiB for the weights", "torch"),
    (LLAMA.format("1024.00"), "unknown", "lower the context (-c)", "torch"),
    (LLAMA.format("20480.00").partition("\n")[2], "unknown", "does not say what the card had free", "torch"),
    ("CUDA error: out of memory\n in function alloc at ggml-cuda.cu:4", "unknown", "(-ngl)", "torch.cuda"),
    (
        "UserWarning: Failed to clone() tensor with name up.weight on rank 1. Error: " + FRAGMENTED,
        "fragmentation",
        "may be broken: load it and check cure gather it on the host: FullStateDictConfig(offload_to_cpu=True",
        "expandable",
    ),
    (raised_in("fsdp/a.py", "_full_pre_state_dict_hook"), "fragmentation", "rank0_only=True", "broken"),
    (FRAME.format("n, image = _C.rasterize(*args)") + ABSURD, "capacity", "TORCH_CUDA_ARCH_LIST", "chunks"),
    (FRAME.format("d = a[:, None] - b[None]") + ABSURD, "capacity", "a broadcast", "TORCH_CUDA_ARCH_LIST"),
    (FRAME.format("y = _C.f(x)") + new("30.00 GiB", "0 bytes"), "capacity", "a broadcast", "TORCH_CUDA_ARCH_LIST"),
    (
        "CPU Virtual Memory:  used = 60.10 GB, percent = 96.3%\n['python', 'a.py'] exits with return code = -9",
        "host",
        "dmesg, or the scheduler's log, says who did note the host's RAM was 96% full",
        "GiB",
    ),
    (CHILD_FAILED + "Root Cause (first observed failure):\n exitcode  : -9 (pid: 5)", "host", "signal 9", "GiB"),
    (f"{ERROR}\nstep 900 loss 2.1\n{CUBLAS}", "unknown", "1.00 GiB requested; the job survived it", "expandable"),
    (f"{ERROR}\nstep 900 loss 2.1\nfailed (exitcode: -9)", "host", "the job survived it", "expandable"),
    (f"{raised_in('a.py', 'f')}\n 3/90 [1.2it/s]\n{CUBLAS}", "fragmentation", "expandable", "survived"),
    (f"{ERROR}\ntrain/loss 2.1\n{CHILD_FAILED}", "fragmentation", "may have survived", "Not an OOM"),
]
CASES = [
    (OLD.format("2.00 GiB", "100.00 MiB free; 3.00 GiB cached"), "fragmentation"),
    (OLD.format("4.00 GiB", "1.50 GiB free; 13.00 GiB reserved in total by PyTorch"), "capacity"),
    (OLD.format("2.00 GiB", "3.00 GiB free; 12.50 GiB allowed; 12.20 GiB reserved in total by PyTorch"), "budget"),
    (OLD.format("20.00 MiB", "3.00 GiB free; 12.20 GiB reserved in total by PyTorch"), "unknown"),
    (new("1.00 GiB", "0 bytes").replace("capacity", "capacty"), "fragmentation"),
    (new("4.00 GiB", "512.00 KiB"), "capacity"),
    (new("4.00 GiB", "17.00 GiB", "22.00 GiB allowed; ", "40.00 GiB"), "budget"),
    (new("1.00 GiB", "17.00 GiB", "22.00 GiB allowed; ", "40.00 GiB"), "fragmentation"),
    (new("4.00 GiB", "0 bytes")[:120], "unknown"),
    (ASYNC.format("5.00 GiB"), "capacity"),
    (ASYNC.format("1.00 GiB"), "unknown"),
    (RMM.format("64.000000 MiB"), "unknown"),
    (RMM.format("9.000000 GiB"), "budget"),
    (BARE, "unknown"),
    (PRIVATE, "fragmentation"),
    (THIN, "fragmentation"),
    (FRAGMENTED.replace("CUDA", "HIP").replace(".00", ",00"), "fragmentation"),
    (with_idle(new("20.00 MiB", "19.00 MiB", total="21.00 GiB"), "1.50 MiB"), "capacity"),
    (with_idle(new("2.00 MiB", "30.00 MiB", total="21.00 GiB"), "1.50 MiB"), "capacity"),
    (new("1.00 GiB", "0 bytes", OWN.format("17179869184.00 GiB"), "12.00 GiB"), "capacity"),
    (new("3.00 GiB", "200.00 MiB", OWN.format("22.40 GiB"), "24.00 GiB"), "others"),
    (new("9.00 GiB", "200.00 MiB", OWN.format("22.40 GiB"), "24.00 GiB"), "capacity"),
    (new("1.00 GiB", "200.00 MiB", OWN.format("22.40 GiB"), "23.50 GiB"), "fragmentation"),
    (new("1.00 GiB", "200.00 MiB", total="80.00 GiB"), "others"),
    (new("4.00 GiB", "200.00 MiB", OWN.format("39.80 GiB"), "40.00 GiB"), "capacity"),
    (OLD.format("5.00 GiB", "10.0"), "capacity"),
    ("CUDA out of memory. Tried to allocate 96.00 MiB. GPU ", "unknown"),
    ("CUDA out of memory. Tried to allocate more than 1EB memory.", "capacity"),
    (ASYNC.format("3.90 GiB"), "capacity"),
    (CUPY.format(""), "unknown"),
    (CUPY.format(", limit set to: 8,589,934,592 bytes"), "budget"),
    (CUPY.format(", limit set to: 85,899,345,920 bytes"), "unknown"),
    (VLLM.format("9.5", "0.9, 36.0"), "others"),
    (VLLM.format("39.5", "1.0, 40.0"), "capacity"),
    ("ValueError: No available memory for the cache blocks.", "budget"),
    ("std::bad_alloc: RMM failure at:pool.hpp:180: maximum pool size exceeded", "budget"),
    ("std::bad_alloc: CUDA error at: cuda.hpp:60: cudaErrorMemoryAllocation", "unknown"),
    ("ncclUnhandledCudaError: Cuda failure 'out of memory'", "unknown"),
    ("CUDA_ERROR_OUT_OF_MEMORY", "unknown"),
    ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "unknown"),
    ("cuda runtime error (2) : out of memory at THCStorage.cu:58", "unknown"),
    (FRAME.format("batch = batch.pin_memory()") + BARE, "host"),
    (FRAME.format("x = torch.empty(n, pin_memory=True)") + BARE, "host"),
    (FRAME.format("x = torch.empty(n, pin_memory=False)") + BARE, "unknown"),
    (FRAME.format("x = y.pin_memory()") + FRAME.format("model.cuda()") + BARE, "unknown"),
    ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000 bytes.", "host"),
    (SUMMARY.format(2), "unknown"),
]
PREFIXES = [
    "",
    "[rank3]: ",
    "\x1b[36m(Worker pid=12)\x1b[0m ",
    "2026-01-02 03:04:05,678 ERROR ",
    "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:70] ",
    " 12: ",
    "node-4: ",
    "trainer-1  | ",
    "E       ",
    "│ ",
]


def hard_wrapped(text, width):
    return [line[at : at + width] for line in text.split("\n") for at in range(0, len(line), width)]


@pytest.fixture
def explained(tmp_path, capsys, monkeypatch):
    """Gives the JSON and, on one line, what is printed at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(content, *options):
        (path := tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        explain.main([str(path), *options])
        printed = capsys.readouterr().out
        assert all(len(line) <= 80 or "workload=snapshot" in line for line in printed.splitlines()), printed
        explain.main(["--json", str(path), *options])
        return json.loads(capsys.readouterr().out), " ".join(printed.split())

    return run


@pytest.mark.parametrize(("message", "verdict"), CASES, ids=range(len(CASES)))
def test_each_wording_gets_its_verdict_and_a_next_step(explained, message, verdict):
    answer, printed = explained(message)
    assert answer["verdict"] == verdict
    assert answer["remedy"] in printed
    assert "expandable_segments:True" not in printed or verdict == "fragmentation"


@pytest.mark.parametrize(("log", "verdict", "said", "not_said"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_each_program_gets_its_own_cure(explained, log, verdict, said, not_said):
    answer, printed = explained(log)
    assert answer["verdict"] == verdict
    assert said in printed
    assert not_said not in printed
    wrapped = "\n".join(f"[rank1]: {line}" for line in hard_wrapped(log, 37))
    assert diagnose_messages(wrapped) == diagnose_messages(log)


def test_every_wrap_width_gives_the_same_answer():
    for message, _ in CASES:
        expected = diagnose_messages(message)
        for width in range(1, len(message)):
            assert diagnose_messages("\n".join(hard_wrapped(message, width))) == expected, (message, width)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(CASES), st.sampled_from(PREFIXES), st.integers(20, 200), st.sampled_from(["\n", "\r\n", "\\n"]))
def test_wrapping_and_prefixes_in_either_order_change_nothing(case, prefix, width, line_end):
    message, _ = case
    log = f"step 3 of 9\n{message}\nbye"
    by_words = [part for line in log.split("\n") for part in textwrap.wrap(line, width)]
    layouts = [[prefix + line for line in lines] for lines in (by_words, hard_wrapped(log, width))]
    layouts.append(hard_wrapped(textwrap.indent(log, prefix), len(prefix) + width))
    for lines in layouts:
        assert diagnose_messages(line_end.join(lines)) == diagnose_messages(message)


def test_the_private_pools_figure_is_idle_memory(explained):
    answer, printed = explained(PRIVATE + HINT)
    assert (answer["live_bytes"], answer["reserved_bytes"]) == (14 * GIB, 20 * GIB + 50 * MIB)
    assert printed.startswith("Out of memory: private pools hold idle memory (21.00 GiB card)")
    assert "expandable" not in printed


def test_another_process_is_named_but_our_own_under_another_id_is_not():
    own = "Process 9 has 22.50 GiB memory in use. "
    assert "others_bytes" not in diagnose_messages(new("4.00 GiB", "0 bytes", own, "22.51 GiB"))[0]
    both = f"Process 8 has 17.00 GiB memory in use. {own}"
    (found,) = diagnose_messages(new("4.00 GiB", "0 bytes", both, "40.00 GiB"))
    assert (found["verdict"], found["others_bytes"]) == ("others", 17 * GIB)


@pytest.mark.parametrize(
    ("log", "advised", "not_advised"),
    [
        (FRAGMENTED, "expandable_segments:True", "max_split"),
        ("PYTORCH_ALLOC_CONF=expandable_segments:True\n" + FRAGMENTED, "on already", "expandable_segments:True"),
        ("C:\\env\\Lib\\site-packages\\torch\n" + FRAGMENTED, "max_split_size_mb", "expandable_segments:True"),
        (CASES[0][0], "max_split_size_mb", "expandable_segments:True"),
        (THIN, "another allocator wins 90 MiB at most", "expandable"),
        (new("2.20 GiB", "0 bytes", OWN.format("22.40 GiB")), "without them it may only fail later", "expandable"),
        (VLLM.format("9.5", "0.9, 36.0"), "utilization to 0.23", "raise"),
        ("CUDA out of memory. Tried to allocate 96.00 MiB. GPU \nbye", "PyTorch 2.3", "whole message"),
        ("OutOfMemoryError: CUDA out of memory.", "whole message", "outside"),
        (SUMMARY.format(2), "1.00 GiB is live of 8.00 GiB reserved", "expandable"),
    ],
    ids=range(10),
)
def test_only_a_cure_that_can_work_is_named(explained, log, advised, not_advised):
    _, printed = explained(log)
    assert advised in printed
    assert not_advised not in printed


def test_the_last_message_decides_though_it_repeats_the_first(explained):
    answer, _ = explained("\n".join([CASES[1][0], CASES[0][0], CASES[1][0], BARE]))
    assert [each["verdict"] for each in answer["messages"]] == ["fragmentation", "capacity"]
    assert answer["verdict"] == "capacity"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("thread: [3,0,0] Assertion `t < n` failed.\nCUDA error: CUBLAS_STATUS_ALLOC_FAILED", "an assertion failed"),
        ("{'loss': 2.0}\nMemoryError: std::bad_alloc: CUDA error: cudaErrorIllegalAddress", "illegal memory access"),
        ("step 1\ntorch.ShapeError: 3 is not 4\nbye", "last error is torch.ShapeError: 3 is not 4"),
        (f"{ERROR}\nstep 9\n{FRAME.format('f()')}KeyError: 3", "ended with KeyError: 3 earlier fragmentation"),
        (f"KeyError: 3\n{CHILD_FAILED}Root Cause (first observed failure): exitcode : 1 (pid: 5)", "is KeyError: 3"),
        (NVML.format("Other"), "last error is RuntimeError"),
        (f"an illegal memory access was encountered\n{NO_ENGINE}", "illegal memory access"),
    ],
    ids=range(7),
)
def test_an_error_that_is_no_oom(explained, log, cause):
    answer, printed = explained(log)
    assert answer["verdict"] is None
    assert printed.startswith("Not an OOM") and cause in printed and " next " in printed


@pytest.mark.parametrize("log", ["all is well", "{'loss': 2.0}\nKilled", SUMMARY.format(0)])
def test_a_file_with_no_oom_gets_a_next_step(explained, log):
    with pytest.raises(BadInput, match=r"(?s)no out-of-memory message.*-- python train\.py"):
        explained(log)


def viewer_page(snapshot):
    files = [{"name": "snapshot.pickle", "base64": base64.b64encode(pickle.dumps(snapshot) + b"\0").decode()}]
    return f"\n<!DOCTYPE html><script>import {{add_local_files}} from 'x'\nconst local_files = {json.dumps(files)}"


def segment(size, device=0):
    blocks = [{"size": size, "state": "active_allocated"}]
    return {"device": device, "address": GIB, "total_size": size, "stream": 0, "blocks": blocks}


def test_the_viewers_page_is_read_as_data(explained, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    events = [{"action": "alloc", "addr": GIB, "size": 6 * MIB}]
    answer, _ = explained(viewer_page({"segments": [segment(6 * MIB)], "device_traces": [events]}))
    assert (answer["verdict"], answer["peak_live_bytes"]) == (None, 6 * MIB)
    with pytest.raises(BadInput, match="nothing was run"):
        explained(viewer_page({"segments": [Call()]}))
    assert not (tmp_path / "ran").exists()


def test_the_cpu_in_a_profiles_page_is_not_taken_for_a_card(tmp_path):
    unused = segment(0, 1) | {"address": None, "blocks": []}
    snapshot = {"segments": [segment(MIB), unused, segment(GIB, 2)], "device_traces": [[], [], []]}
    (path := tmp_path / "page.html").write_text(viewer_page(snapshot))
    assert parse(path).peak_live_bytes == MIB


def test_a_profiler_trace(tmp_path):
    def event(time, size, address, total, kind=1, name="[memory]"):
        figures = {"Bytes": size * MIB, "Addr": address * GIB, "Total Allocated": total * MIB}
        return {"name": name, "ts": time, "args": {**figures, "Device Type": kind, "Device Id": 0}}

    # 100 MiB is live at the start. The file is not in order of time, and has the CPU's events too.
    events = [event(3, 50, 2, 130), event(1, 10, 1, 110), event(2, -30, 3, 80), event(4, -10, 1, 120)]
    events += [event(2, 900, 4, 900, kind=0), {"name": "aten::mm"}, event(5, 70, 0, 120, name="[OutOfMemory]")]
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    trace = parse(path)
    assert (trace.live_bytes()[trace.start_events - 1 :] // MIB).tolist() == [100, 110, 80, 130, 120, 120]
    assert trace.events["bytes"][trace.final_oom] == 70 * MIB


def test_a_final_state_cannot_show_an_oom(explained):
    answer, printed = explained(pickle.dumps({"segments": [segment(6 * MIB)]}))
    assert answer["verdict"] is None and "command" not in answer
    assert "cannot show whether there was an OOM" in printed and "_record_memory_history" in printed


def test_a_result_shows_its_cure_and_what_holds_its_peak(explained):
    result = {"format_version": 1, "status": "oom", "workload": "script", "device": "x", "device_kind": "virtual"}
    result |= {"oom": {"verdict": "fragmentation"}, "device_bytes": 8 * GIB, "allocator": "expandable"}
    _, printed = explained(json.dumps(result))
    assert "(8.00 GiB card)" in printed and "on already" in printed
    result |= {"remedy": "Use this:\nA=1", "peak_by_kind": {"optimizer": GIB}}
    _, printed = explained(json.dumps(result | {"peak_holders": [{"line": "a.py:3", "bytes": MIB, "tensors": 2}]}))
    assert "at peak optimizer 1.00 GiB lines 1 MiB 2x a.py:3 cure Use this: A=1" in printed
    used = {"lean_optimizer": {"changed": True, "how": "fused", "name": "Adam"}}
    cure = {"levers": "lean_optimizer", "fits": True, "peak_live_bytes": GIB, "changes_results": False, "used": used}
    _, printed = explained(json.dumps(result | {"cures": [cure]}))
    assert "cure levers=lean_optimizer fits: live 1.00 GiB" in printed and "fused=True" in printed


@pytest.mark.parametrize("filler", [" ", "ab ", "[x]", "\n"])
def test_a_long_log_takes_little_memory(filler):
    text = filler * (1_500_000 // len(filler)) + CASES[0][0]
    tracemalloc.start()
    (found,) = diagnose_messages(text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found["verdict"] == "fragmentation"
    assert peak < 10 * len(text)


def test_standard_input_files_and_refusals(tmp_path):
    assert json.loads(alloclab(tmp_path, "explain --json", stdin=CASES[0][0]).out)["verdict"] == "fragmentation"
    (tmp_path / "log.txt").write_text(f"{CASES[0][0]}\r\n{CASES[1][0]}\r\n", "utf-16")
    assert "12.00 GiB live + 4.00 GiB requested = 16.00 GiB" in alloclab(tmp_path, "explain log.txt").out
    (tmp_path / "log.jsonl").write_text(f'{{"level": "info"}}\n{json.dumps({"error": CASES[9][0]})}\n')
    assert json.loads(alloclab(tmp_path, "explain --json log.jsonl").out)["verdict"] == "capacity"
    assert "no out-of-memory message" in alloclab(tmp_path, "explain", stdin="all is well", expect=2).err
    assert "cannot be read" in alloclab(tmp_path, "explain absent.txt", expect=2).err


def test_export_never_replaces_a_file(tmp_path, small_log):
    assert json.loads(alloclab(tmp_path, "explain --json --export view.pickle", small_log).out)["verdict"] is None
    assert "120 MiB" in alloclab(tmp_path, "explain view.pickle").out
    assert "File exists" in alloclab(tmp_path, "explain --export view.pickle", small_log, expect=2).err
