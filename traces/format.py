"""A trace: what was allocated and freed, in order. docs/reference/traces.md describes the file."""

from __future__ import annotations

import ctypes
import functools
import json
import re
import zipfile
import zlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import numpy as np

from .. import devices
from ..devices.libraries import library_path
from ..devices.whole_file import whole_file
from .events import MOST_BYTES, MOST_EVENTS, POOL_FRAME, Frame, Kind

VERSION = 1
_MOST_META_BYTES = 256 << 20
_OURS = re.escape(str(Path(devices.__path__[0]).parent))  # a checkout, or the installed package
_PASSING_ON = (
    r"/(allocators|devices|experiments|probe|traces|trials)/"
    r"|/runtime/(linear|layer|kernels|attention|rope|holder|rounding/\w+)\.py$"
)
OUR_PLUMBING = rf"({_OURS}|/alloclab)({_PASSING_ON})"  # our files that only pass a request on
_CHECKOUT = re.compile(rf"^{_OURS}(?<!/alloclab)(?={_PASSING_ON})")

EVENT = np.dtype([("address", "<u8"), ("bytes", "<u8"), ("site", "<u4"), ("stream", "<u2"), ("kind", "<u2")])


class TraceError(ValueError):
    """The file is not a trace that can be read. The message says why."""


@functools.cache
def native() -> ctypes.CDLL:
    library, pointer, size = ctypes.CDLL(str(library_path("traces"))), ctypes.c_void_p, ctypes.c_size_t
    library.trace_pair.restype, library.trace_pair.argtypes = size, (pointer, size, pointer)
    library.trace_first_overlap.restype, library.trace_first_overlap.argtypes = size, (pointer, size)
    library.replay_run.restype, library.replay_run.argtypes = size, (pointer, pointer, pointer, pointer, size, size)
    return library


@dataclass
class Trace:
    events: np.ndarray  # of EVENT
    sites: list[list[Frame]] = field(default_factory=lambda: [[]])  # stacks, innermost frame first; 0 is none
    phases: list[tuple[int, str]] = field(default_factory=list)  # the event at which each begins
    start_events: int = 0  # the leading events that rebuild what was there before the recording began
    source: str = ""  # where it came from, in words
    allocator: str | None = None  # that it was recorded under
    allocator_options: dict[str, Any] = field(default_factory=dict)
    card_bytes: int | None = None  # what that allocator could have had of the card
    cap_bytes: int | None = None  # and of its budget
    notes: list[str] = field(default_factory=list)
    # The size of a workspace of cuDNN's, and the least that the same operator can run with.
    fallbacks: list[tuple[int, int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.events)

    def where(self, kind: Kind) -> np.ndarray:
        return np.flatnonzero(self.events["kind"] == kind)

    @functools.cached_property
    def ends(self) -> np.ndarray:
        """For each ALLOC, the index of its FREE, or the trace's length."""
        self.events = np.ascontiguousarray(self.events)
        ends = np.empty(len(self), np.uint32)
        if (paired := native().trace_pair(self.events.ctypes.data, len(self), ends.ctypes.data)) < len(self):
            raise TraceError(f"event {paired} frees what is not live, or allocates what is")
        return ends

    def _running_total(self, up: Kind, down: Kind) -> np.ndarray:
        kinds, total = self.events["kind"], self.events["bytes"].astype(np.int64)
        total *= (kinds == up).view(np.int8) - (kinds == down).view(np.int8)
        return np.cumsum(total, out=total)

    def live_bytes(self) -> np.ndarray:
        """After each event."""
        return self._running_total(Kind.ALLOC, Kind.FREE)

    @property
    def has_segments(self) -> bool:
        """Whether it shows all that the allocator held. A pool records no segments but those of private pools."""
        sites = np.unique(self.events["site"][self.where(Kind.RESERVE)]).tolist()
        return any(self.sites[site] != [POOL_FRAME] for site in sites)

    def reserved_bytes(self) -> np.ndarray:
        """After each event; all 0 without `has_segments`."""
        return self._running_total(Kind.RESERVE, Kind.RELEASE) * self.has_segments

    @functools.cached_property
    def peak_live_bytes(self) -> int:
        return int(self.live_bytes().max(initial=0))

    @functools.cached_property
    def workspaces(self) -> dict[int, int]:
        """The ALLOC event of each that can be smaller, and its least size. A workspace is freed by the next event."""
        if not (least := dict(self.fallbacks)):
            return {}
        sized = np.flatnonzero(np.isin(self.events["bytes"], list(least)) & (self.events["kind"] == Kind.ALLOC))
        brief = sized[(self.ends[sized] == sized + 1) & (sized + 1 < len(self))]
        return {index: least[int(self.events["bytes"][index])] for index in brief.tolist()}

    @functools.cached_property
    def least_peak_bytes(self) -> int:
        """With each workspace at its least."""
        if not self.workspaces:
            return self.peak_live_bytes
        live, events = self.live_bytes(), list(self.workspaces)
        live[events] += np.array(list(self.workspaces.values())) - self.events["bytes"][events].astype(np.int64)
        return int(live.max())

    def live_indices(self, index: int) -> np.ndarray:
        """Of the ALLOC events whose blocks are live just before this event."""
        return np.flatnonzero((self.events["kind"][:index] == Kind.ALLOC) & (self.ends[:index] >= index))

    def live_before(self, index: int) -> np.ndarray:
        """Those events themselves."""
        return self.events[self.live_indices(index)]

    @property
    def final_oom(self) -> int | None:
        """The OOM that the recording ends in: one after which nothing more was allocated."""
        ooms = self.where(Kind.OOM)
        if not len(ooms) or (self.events["kind"][ooms[-1] :] == Kind.ALLOC).any():
            return None
        return int(ooms[-1])

    def phase_at(self, index: int) -> str | None:
        return next((name for start, name in reversed(self.phases) if start <= index), None)

    def save(self, path: Path) -> None:
        meta = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "events"}
        # A checkout can have any name, and a reader elsewhere must still tell our plumbing from the job's lines.
        meta["sites"] = [[(_CHECKOUT.sub("/alloclab", file), *rest) for file, *rest in site] for site in self.sites]
        with (
            whole_file(path) as partial,
            zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr("meta.json", json.dumps({"format": "alloclab-trace", "version": VERSION, **meta}))
            with archive.open("events.bin", "w", force_zip64=True) as file:
                file.write(np.ascontiguousarray(self.events).view(np.uint8).data)

    @classmethod
    def load(cls, file: Path | IO[bytes]) -> Trace:
        try:
            with zipfile.ZipFile(file) as archive:
                trace = cls._from_archive(archive)
            trace._check()
        except TraceError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
            *(KeyError, OverflowError, TypeError, ValueError, RuntimeError),
        ) as error:
            raise TraceError(f"it is not a whole alloclab trace ({error})") from error
        return trace

    @classmethod
    def _from_archive(cls, archive: zipfile.ZipFile) -> Trace:
        if archive.getinfo("meta.json").file_size > _MOST_META_BYTES:
            raise TraceError("its meta.json is over the limit of 256 MiB")
        meta = dict(json.loads(archive.read("meta.json")))
        if meta.pop("format") != "alloclab-trace" or meta.pop("version") != VERSION:
            raise TraceError(f"it is not an alloclab trace of version {VERSION}; a newer alloclab may read it")
        count, extra = divmod(archive.getinfo("events.bin").file_size, EVENT.itemsize)
        if extra or count > MOST_EVENTS:
            raise TraceError(f"its events are cut short, or more than the limit of {MOST_EVENTS:,}")
        events = np.empty(count, EVENT)
        with archive.open("events.bin") as file:
            for start in range(0, count, 1 << 20):
                part = events[start : start + (1 << 20)]
                part.view(np.uint8)[:] = np.frombuffer(file.read(part.nbytes), np.uint8)
        meta["sites"] = [[(str(file), int(line), str(name)) for file, line, name in site] for site in meta["sites"]]
        meta["phases"] = [(int(start), str(name)) for start, name in meta["phases"]]
        meta["notes"], meta["allocator_options"] = list(map(str, meta["notes"])), dict(meta["allocator_options"])
        meta["fallbacks"] = [(int(size), int(least)) for size, least in meta.get("fallbacks", ())]
        return cls(events, **meta)

    def _check(self) -> None:
        limits = {"kind": len(Kind), "site": len(self.sites), "bytes": MOST_BYTES + 1}
        for column, limit in limits.items():
            if len(self) and self.events[column].max() >= limit:
                raise TraceError(f"an event's {column} is out of range")
        for value in (self.card_bytes or 0, self.cap_bytes or 0, self.start_events):
            if type(value) is not int or not 0 <= value <= MOST_BYTES or self.start_events > len(self):
                raise TraceError("its meta.json has a size out of range")
        if not all(0 <= least < size <= MOST_BYTES for size, least in self.fallbacks):
            raise TraceError("its meta.json has a workspace out of range")
        if not isinstance(self.source, str) or not isinstance(self.allocator, str | None):
            raise TraceError("its meta.json has a source or an allocator that is not text")
        _ = self.ends
