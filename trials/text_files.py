"""Text files as editors, shells and Windows save them."""

from __future__ import annotations

from pathlib import Path

import chardet

from ..devices.units import format_bytes
from .errors import BadInput


def decode(data: bytes, label: str, notes: list[str]) -> str:
    """With every kind of line end as \\n."""
    encoding = chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=["utf-7"])["encoding"] or "utf-8"
    text = data.decode(encoding, "replace")
    if "\0" in text or text.count("\ufffd") > data.count("\ufffd".encode()):
        raise BadInput(f"{label} is not text in an encoding that can be told: save it as UTF-8")
    if encoding.lower() not in ("ascii", "utf-8", "utf-8-sig"):
        notes.append(f"{label} is not UTF-8, and was read as {encoding}, beginning {text[:30]!r}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str, key: str, most_bytes: int, notes: list[str]) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"{key}: cannot read {path} ({error.strerror}). It must be a text file") from error
    if len(data) > most_bytes:
        raise BadInput(f"{key}: {path} is over the limit of {format_bytes(most_bytes)}")
    return decode(data, f"{key}: {path}", notes)
