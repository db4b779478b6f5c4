"""Opens a recording in any of the formats that are read, going by content and not by name."""

from __future__ import annotations

import base64
import contextlib
import csv
import gc
import gzip
import io
import json
import os
import pickle
import re
import resource
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import IO, Any, NoReturn

from ...devices.units import GIB, MIB, format_bytes
from ..format import Trace, TraceError
from .profiler import from_profile
from .rmm_log import from_rmm_log, is_rmm_log
from .snapshot import from_snapshot
from .text import ascii_part, log_text

MOST_FILE_BYTES = GIB  # after decompression
_HEAD_BYTES = 1 << 14
_REFUSED = 2
_EXPECTED = (
    "a PyTorch memory snapshot (pickle, JSON or the viewer's HTML), a profiler trace, an RMM CSV log "
    "or an alloclab trace, gzipped or not"
)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise TraceError(f"the pickle names {module[:80]}.{name[:80]}, and a snapshot holds only data; nothing was run")


def opened(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # pyright: ignore[reportReturnType]


def _format_of(head: bytes) -> str | None:
    if head.startswith(b"PK\x03\x04"):
        return "trace"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp", b"(lp", b"}q", b"]q")):
        return "pickle"
    if is_rmm_log(head):
        return "rmm"
    text = ascii_part(log_text(head)).lstrip()
    if text.startswith("<") and "add_local_files" in text:
        return "viewer"
    is_json = text.startswith("{") or (text.startswith("[") and text[1:].lstrip().startswith("{"))
    return "json" if is_json else None


def sniff(path: Path) -> tuple[str | None, bytes]:
    """The file's format, if it has one of ours, and its first bytes."""
    try:
        with opened(path) as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from error
    return _format_of(head), head


def _checked_size(path: Path) -> int:
    size = path.stat().st_size
    with opened(path) as file:
        if isinstance(file, gzip.GzipFile) and size <= MOST_FILE_BYTES:
            size = file.seek(MOST_FILE_BYTES + 1)
    if size > MOST_FILE_BYTES:
        raise TraceError(f"it is over the limit of {format_bytes(MOST_FILE_BYTES)}: record fewer events (max_entries)")
    return size


def parse(path: Path, device_index: int | None = None) -> Trace:
    """In this process. `read_trace` is the safer way in."""
    kind, head = sniff(path)
    if kind is None:
        raise TraceError(f"it is {'not' if head else 'empty, and should be'} {_EXPECTED}")
    try:
        size = _checked_size(path)
        with opened(path) as file:
            if kind == "trace":
                return Trace.load(io.BytesIO(file.read()) if isinstance(file, gzip.GzipFile) else file)
            if kind == "rmm":
                return from_rmm_log(file, head)
            if kind == "viewer":
                snapshot = _snapshot_in_page(file.read())
            else:
                snapshot = _DataOnly(file).load() if kind == "pickle" else json.load(file)
        if kind == "json" and isinstance(snapshot, dict) and "traceEvents" in snapshot:
            return from_profile(snapshot["traceEvents"], device_index)
        _refuse_repeats(snapshot, size)
        return from_snapshot(snapshot, device_index)
    except TraceError:
        raise
    except (
        *(pickle.UnpicklingError, csv.Error, struct.error, zlib.error, OSError, EOFError, MemoryError, RuntimeError),
        *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError, StopIteration),
    ) as error:
        detail = f"{type(error).__name__}: {str(error)[:120]}"
        raise TraceError(f"it is cut short, damaged, or not {_EXPECTED} ({detail})") from error


def _snapshot_in_page(page: bytes) -> Any:
    """`torch.cuda._memory_viz` writes a page with the snapshot's pickle in it, as base64."""
    if not (match := re.search(r'"base64":\s*"([^"]*)"', log_text(page))):
        raise TraceError("the viewer's page is cut short, or holds no snapshot")
    snapshot = _DataOnly(io.BytesIO(base64.b64decode(match[1]))).load()
    last_device = (snapshot.get("device_traces") or [[]])[-1]
    segments = snapshot["segments"]
    is_profile = any(each["address"] is None for each in segments) or any("category" in each for each in last_device)
    if is_profile:  # `profile_plot` lists the CPU as the last device, and unused devices with no address
        snapshot["device_traces"].pop()
        snapshot["segments"] = [each for each in segments[:-1] if each["address"] is not None]
    return snapshot


def _refuse_repeats(snapshot: Any, file_bytes: int) -> None:
    """A pickle can name one list many times, so that a small file stands for billions of entries."""
    parts = snapshot if isinstance(snapshot, dict) else {"segments": snapshot}
    blocks = sum(len(segment["blocks"]) for segment in parts.get("segments") or ())
    if blocks + sum(map(len, parts.get("device_traces") or ())) > file_bytes:
        raise TraceError("it has more entries than bytes, which no real snapshot has")


def read_trace(path: Path, device_index: int | None = None) -> Trace:
    """Snapshots are read in a process of their own with limits on time and memory, since a damaged pickle can
    make the unpickler ask for any amount of either."""
    if sniff(path)[0] not in ("pickle", "json", "viewer"):
        return parse(path, device_index)
    try:
        size = _checked_size(path)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"its gzip stream is cut short or damaged ({error})") from error
    with tempfile.TemporaryDirectory() as folder:
        out, seconds = Path(folder, "trace"), 30 + size / MIB
        command = [
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.readers",
            path.absolute(),
            out,
            json.dumps(device_index),
            str(size),
        ]
        try:
            done = subprocess.run(command, capture_output=True, timeout=seconds, stdin=subprocess.DEVNULL)
        except subprocess.TimeoutExpired:
            raise TraceError(f"reading it took over {seconds:.0f} s, far more than a snapshot of its size") from None
        if done.returncode:
            crashed = f"it is damaged: its reader ended with code {done.returncode}"
            raise TraceError(done.stdout.decode(errors="replace").strip() if done.returncode == _REFUSED else crashed)
        return Trace.load(out)


def _convert(source: str, target: str, device_index: str, size: str) -> None:
    gc.disable()  # it would go over the growing pickle again and again, and this process is about to end
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limit = held + GIB + 60 * int(size)
    with contextlib.suppress(ValueError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        parse(Path(source), json.loads(device_index)).save(Path(target))
    except TraceError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_REFUSED)
    except OSError as error:
        sys.stdout.buffer.write(
            os.fsencode(f"cannot write {target} ({error.strerror}): free some space, or set TMPDIR")
        )
        sys.exit(_REFUSED)


if __name__ == "__main__":
    _convert(*sys.argv[1:])
