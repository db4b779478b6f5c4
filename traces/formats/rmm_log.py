"""Reads the CSV that RMM's logging adaptor writes: Thread,Time,Action,Pointer,Size,Stream."""

from __future__ import annotations

import csv
import io
import re
from typing import IO

from ..builder import Builder
from ..format import MOST_BYTES, Kind, Trace, TraceError
from .text import ascii_part, log_encoding, log_text

_COLUMNS = ("action", "pointer", "size", "stream")
_HEADER_LINES = 20  # room for a title above the header


def _delimiter(line: str) -> str | None:
    """If this line is the header."""
    for delimiter in ",;\t|":
        if set(_COLUMNS) <= {cell.strip(" \"'\r\n").lower() for cell in line.split(delimiter)}:
            return delimiter
    return None


def is_rmm_log(head: bytes) -> bool:
    return any(map(_delimiter, ascii_part(log_text(head)).splitlines()[:_HEADER_LINES]))


def _handle(text: str) -> int:
    return 0 if (text := text.strip()) == "(nil)" else int(text.removesuffix(".0"), 16)


def _size(text: str) -> int:
    """Spreadsheets add thousands separators, and data frames a point."""
    if not text.isdecimal() and re.fullmatch(r"\d{1,3}([,. ']\d{3})+", text := text.strip()):
        text = re.sub(r"\D", "", text)
    if not 0 <= (size := int(text.removesuffix(".0"))) < 1 << 64:
        raise ValueError(text)
    return size


def from_rmm_log(file: IO[bytes], head: bytes) -> Trace:
    encoding = log_encoding(head)
    lines, builder = map(ascii_part, io.TextIOWrapper(file, encoding, "replace")), Builder()
    above, header = next((number, line) for number, line in enumerate(lines, 1) if _delimiter(line))
    delimiter = _delimiter(header) or ","
    names = [cell.strip(" \"'\r\n").lower() for cell in header.split(delimiter)]
    action, pointer, size, stream = map(names.index, _COLUMNS)
    streams: dict[str, int] = {}
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in rows:
        try:
            if (what := row[action].strip().lower()) not in ("allocate", "free", "allocate failure"):
                raise ValueError(what)
            if (on := streams.get(row[stream])) is None:
                on = streams[row[stream]] = 0 if (handle := _handle(row[stream])) == 1 else handle  # 1 is 0's alias
            if what == "allocate failure":
                builder.add(Kind.OOM, 0, min(_size(row[size]), MOST_BYTES), on)
            else:
                (builder.alloc if what == "allocate" else builder.free)(_handle(row[pointer]), _size(row[size]), on)
        except (ValueError, IndexError):
            if "".join(row).strip() and not _delimiter(delimiter.join(row)):  # blank, or the header again
                shown = delimiter.join(row)[:100]
                raise TraceError(
                    f"line {above + rows.line_num} of this RMM log is cut short or malformed: {shown}"
                ) from None
    if not len(builder):
        raise TraceError("the RMM log has no events")
    trace = builder.build(source="an RMM log", allocator="rmm")
    if trace.start_events:
        trace.notes.append(
            "the log began mid-run: blocks that it frees without allocating are taken as live at the start"
        )
    return trace
