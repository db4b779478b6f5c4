"""Snapshots, RMM logs and our own format: as people save them, and damaged."""

import copy
import gzip
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from collections import Counter

import numpy as np
import pytest
from synthetic import random_requests, trace_of

from alloclab.devices.units import MIB
from alloclab.traces.builder import Builder
from alloclab.traces.diagnose import describe_request, largest_free_block, source_line
from alloclab.traces.format import MOST_BYTES, Kind, Trace, TraceError
from alloclab.traces.formats import readers
from alloclab.traces.formats.export import to_snapshot
from alloclab.traces.formats.readers import parse, read_trace
from alloclab.traces.formats.snapshot import from_snapshot

BASE = 0x7F0000000000
FRAMES = [
    {"filename": "??", "line": 0, "name": "torch::unwind::unwind()"},
    {"filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 125, "name": "forward"},
    {"filename": "/work/train.py", "line": 7, "name": "step"},
]


def event(action, at, size, **more):
    return {"action": action, "addr": BASE + at * MIB, "size": size * MIB, "stream": 0, "frames": FRAMES, **more}


def block(size, state="active_allocated"):
    return {"size": size * MIB, "requested_size": size * MIB, "state": state, "frames": FRAMES}


# It began with 4 and 6 MiB live in a 20 MiB segment, and ends in an OOM with 6 and 30 live.
SNAPSHOT = {
    "segments": [
        {"device": 1, "address": BASE, "total_size": 20 * MIB, "stream": 0}
        | {"blocks": [block(4, "inactive"), block(6), block(10, "inactive")]},
        {"device": 1, "address": BASE + 64 * MIB, "total_size": 30 * MIB, "stream": 0, "blocks": [block(30)]},
        {"device": 0, "address": BASE - 900 * MIB, "total_size": 90 * MIB, "stream": 0, "blocks": [block(90)]},
    ],
    "device_traces": [
        [],
        [
            event("segment_alloc", 64, 30),
            event("alloc", 64, 30),
            event("free_requested", 0, 4),
            event("free_completed", 0, 4),
            {"action": "oom", "size": 12 * MIB, "stream": 0, "device_free": 2 * MIB, "frames": FRAMES},
        ],
    ],
    "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128", "max_split_size": 128 * MIB},
}
SAVED = {
    "pickle": pickle.dumps(SNAPSHOT),
    "old pickle": pickle.dumps(SNAPSHOT, 2),
    "json": json.dumps(SNAPSHOT, indent=1).encode(),
    "json from Windows": json.dumps(SNAPSHOT, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
    "json in UTF-16": json.dumps(SNAPSHOT).encode("utf-16"),
    "gzip": gzip.compress(pickle.dumps(SNAPSHOT)),
}
LOG = (
    "Thread,Time,Action,Pointer,Size,Stream\n7,10:00:00.1,free,0x100,3000,0x0\n7,10:00:00.2,allocate,0x2000,5000,0x55aa\n"
    "7,10:00:00.3,allocate,(nil),0,0\n7,10:00:00.4,allocate failure,(nil),9000,0\n"
)
# For fuzzing: these also free a block that they allocated and use its address again, so damage can break a pair.
PAIRED_SNAPSHOT = copy.deepcopy(SNAPSHOT)
PAIRED_SNAPSHOT["device_traces"][1][1:1] = [event("alloc", 64, 8), event("free_completed", 64, 8)]
PAIRED_LOG = LOG + "7,10:00:00.5,free,0x2000,5000,0x55aa\n7,10:00:00.6,allocate,0x2000,700,0\n"


def read(tmp_path, data, reader=parse):
    (path := tmp_path / "snapshot.json").write_bytes(data)
    return reader(path)


@pytest.mark.parametrize("form", SAVED)
def test_a_wrapped_recording_that_ends_in_an_oom(tmp_path, form):
    trace = read(tmp_path, SAVED[form], read_trace)
    assert (trace.peak_live_bytes, trace.start_events, trace.cap_bytes) == (40 * MIB, 3, 52 * MIB)
    assert (trace.allocator, trace.allocator_options) == ("caching", {"max_split_size_mb": 128})
    oom = describe_request(trace, trace.final_oom, trace.card_bytes, trace.cap_bytes)
    assert oom["verdict"] == "fragmentation"
    assert oom["holders"] == [{"line": "work/train.py:7 in step", "bytes": 36 * MIB, "tensors": 2}]
    assert largest_free_block(trace, trace.final_oom) == 10 * MIB


def test_other_devices_and_a_snapshot_with_no_events():
    other = from_snapshot(SNAPSHOT, 0)
    assert (other.peak_live_bytes, other.cap_bytes) == (90 * MIB, None)
    assert "no events" in other.notes[0]
    assert from_snapshot(SNAPSHOT["segments"][:2], None).peak_live_bytes == 36 * MIB
    with pytest.raises(TraceError, match=r"only for \[0, 1\]"):
        from_snapshot(SNAPSHOT, 5)


def test_a_memory_fraction_shows_as_a_budget():
    snapshot = copy.deepcopy(SNAPSHOT)
    snapshot["device_traces"][1][-1] |= {"size": 40 * MIB, "device_free": 900 * MIB}
    trace = from_snapshot(snapshot, 1)
    assert describe_request(trace, trace.final_oom, trace.card_bytes, trace.cap_bytes)["verdict"] == "budget"


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode(),
        LOG.replace("9000,0", "9000.0,0.0").encode(),
        gzip.compress(LOG.encode()),
        LOG.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        ("my log\n\n" + LOG.replace(",", ";").replace("5000", "5.000") + ";;;;;\n").encode(),
        LOG.upper().replace("(NIL)", "0x0").replace(",", "\t").encode("utf-16"),
    ],
)
def test_an_rmm_log(tmp_path, data):
    trace = read(tmp_path, data)
    expected = [(3000, 0, Kind.ALLOC), (3000, 0, Kind.FREE), (5000, 1, Kind.ALLOC), (9000, 0, Kind.OOM)]
    assert trace.events[["bytes", "stream", "kind"]].tolist() == expected


def test_a_pickle_is_never_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TraceError, match="nothing was run"):
        read(tmp_path, pickle.dumps({"segments": [Call()]}), read_trace)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n", "it is not a PyTorch memory snapshot"),
        (SAVED["pickle"][:200], "cut short"),
        (SAVED["gzip"][:200], "cannot be read|cut short"),
        (SAVED["json"][:200], "cut short"),
        (LOG.encode()[:-12], "line 5 of this RMM log"),
        (pickle.dumps({"weights": [1.0]}), "no list of `segments`"),
        (b'{"traceEvents": []}', "no list of `segments`"),
        (b"PK\x03\x04 and no more", "not a whole alloclab trace"),
        (b"\x80\x04}r\xff\xff\xff\x7f.", "damaged|no list of"),  # asks the unpickler for a memo of 32 GiB
        (pickle.dumps({"segments": [SNAPSHOT["segments"][0] | {"blocks": [block(1)] * 999}] * 999}), "more entries"),
    ],
    ids=range(11),
)
def test_refused(tmp_path, data, message):
    with pytest.raises(TraceError, match=message):
        read(tmp_path, data, read_trace)


def test_the_limit_is_on_the_size_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MOST_FILE_BYTES", 100_000)
    with pytest.raises(TraceError, match="over the limit"):
        read(tmp_path, gzip.compress(b"{" + b" " * 200_000), read_trace)


def test_a_trace_survives_saving_and_export(tmp_path):
    trace = trace_of(((*step, step[0] % 3) for step in random_requests(0, 500)), phases=[(4, "prefill")], cap_bytes=7)
    trace.save(tmp_path / "trace.zip")
    loaded = read_trace(tmp_path / "trace.zip")
    np.testing.assert_array_equal(loaded.events, trace.events)
    assert (loaded.phase_at(3), loaded.phase_at(4), loaded.cap_bytes) == (None, "prefill", 7)
    again = from_snapshot(to_snapshot(loaded), None)
    np.testing.assert_array_equal(again.live_bytes()[again.events["kind"] <= Kind.FREE], trace.live_bytes())


def test_pytorchs_own_tools_read_an_export():
    from torch.cuda import _memory_viz

    snapshot = to_snapshot(from_snapshot(SNAPSHOT, 1))
    assert "total_reserved: 50.0MiB\ntotal_allocated: 36.0MiB" in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError # 12.0MiB requested, 2.0MiB free" in _memory_viz.trace(snapshot)


def test_a_later_version_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "trace.zip", "w") as archive:
        archive.writestr("meta.json", '{"format": "alloclab-trace", "version": 2}')
    with pytest.raises(TraceError, match="a newer alloclab"):
        Trace.load(tmp_path / "trace.zip")


def assert_sound(trace):
    """By the format's rules, without the product's own checks: those raise TraceError, which looks like a refusal."""
    live = {}
    for address, size, site, _, kind in trace.events.tolist():
        assert kind in list(Kind) and site < len(trace.sites) and size <= MOST_BYTES
        if kind == Kind.ALLOC:
            assert size and address not in live, "it allocates what is live"
            live[address] = size
        elif kind == Kind.FREE:
            assert live.pop(address, None) == size, "it frees what is not live"
    assert 0 <= trace.start_events <= len(trace)
    for size in (trace.card_bytes, trace.cap_bytes):
        assert size is None or (type(size) is int and 0 <= size <= MOST_BYTES)


def outcome(folder, data, reader=parse):
    try:
        trace = read(folder, data, reader)
    except TraceError:
        return "refused"
    assert_sound(trace)
    return "read"


def fuzz_bytes(folder, whole):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(800):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choice([rng.randbytes(rng.randint(0, 3)), b"9" * 30, b"-"])
        outcomes[outcome(folder, data)] += 1
    return outcomes


@pytest.mark.parametrize("form", ["json", "rmm", "trace", "gzip"])
def test_fuzzed_bytes_give_a_sound_trace_or_a_refusal(tmp_path, form):
    from_snapshot(SNAPSHOT, 1).save(tmp_path / "trace.zip")
    seeds = {
        "json": json.dumps(PAIRED_SNAPSHOT).encode(),
        "rmm": PAIRED_LOG.encode(),
        "trace": (tmp_path / "trace.zip").read_bytes(),
        "gzip": gzip.compress(PAIRED_LOG.encode()),
    }
    outcomes = fuzz_bytes(tmp_path, seeds[form])
    assert outcomes["refused"] > 100 and outcomes["read"] > 5


@pytest.mark.slow
def test_fuzzed_pickle_bytes(tmp_path, monkeypatch):
    # Loading what the reader's process saved would otherwise turn an unsound trace into a refusal.
    monkeypatch.setattr(Trace, "_check", lambda _: None)
    rng, outcomes = random.Random(0), Counter()
    for _ in range(25):
        data = bytearray(pickle.dumps(PAIRED_SNAPSHOT))
        data[rng.randrange(2, len(data))] = rng.randrange(256)
        outcomes[outcome(tmp_path, data, read_trace)] += 1
    assert outcomes["refused"] > 5 and outcomes["read"] > 2


WRONG_VALUES = [
    None,
    True,
    0,
    -1,
    1 << 48,
    1 << 64,
    0.5,
    float("nan"),
    "",
    "0",
    "x",
    [],
    [1],
    {},
    BASE,
    str(BASE + 64 * MIB),
]


def places_in(node):
    """The container and key of every value, however deep."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if key != "frames" or node.get("action") == "oom":  # the stacks are all alike, so one will do
                yield from places_in(node[key])


def test_fuzzed_structure(tmp_path):
    snapshot, outcomes = json.loads(json.dumps(PAIRED_SNAPSHOT)), Counter()  # a copy that shares nothing
    snapshot["segments"][0]["blocks"][1]["address"] = BASE + 4 * MIB
    for container, key in list(places_in(snapshot)):
        right = container[key]
        for wrong in WRONG_VALUES:
            container[key] = wrong
            outcomes[outcome(tmp_path, pickle.dumps(snapshot))] += 1
        container[key] = right
    assert outcomes["refused"] > 100 and outcomes["read"] > 100


def test_fuzzing_finds_a_planted_fault(tmp_path, monkeypatch):
    """The fault shows only on damaged input: a free is written with its own size, even if its block has another."""
    free = Builder.free

    def trusting_free(self, address, size, stream, site=0):
        if address in self.live:
            self.live[address] = size
        free(self, address, size, stream, site)

    monkeypatch.setattr(Builder, "free", trusting_free)
    assert outcome(tmp_path, PAIRED_LOG.encode()) == "read"
    with pytest.raises(AssertionError, match="frees what is not live"):
        fuzz_bytes(tmp_path, PAIRED_LOG.encode())


SAVE_FROM_A_CHECKOUT = """
import pathlib, sys
from alloclab import devices
devices.__path__ = [f"{sys.argv[1]}/devices", *devices.__path__]
from alloclab.traces.builder import Builder
builder = Builder()
files = ["probe/values/host_values.py", "runtime/linear.py", "examples/train.py", "runtime/engine.py"]
builder.alloc(512, 512, 0, builder.site([(f"{sys.argv[1]}/{file}", 7, "run") for file in files]))
builder.build().save(pathlib.Path(sys.argv[2]))
"""


def test_a_trace_from_another_checkout_names_the_jobs_line(tmp_path):
    checkout, path = tmp_path / "alloclab-main (1)", tmp_path / "trace.zip"
    subprocess.run([sys.executable, "-c", SAVE_FROM_A_CHECKOUT, checkout, path], check=True)
    trace = Trace.load(path)
    stack = trace.sites[trace.events["site"][0]]
    assert source_line(stack) == "examples/train.py:7 in run"
    assert [file for file, *_ in stack[2:]] == [f"{checkout}/examples/train.py", f"{checkout}/runtime/engine.py"]
