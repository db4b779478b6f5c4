"""Text files as editors, shells and Windows save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from ..devices.units import format_bytes
from .errors import BadInput

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, label: str, notes: list[str]) -> str:
    """With every kind of line end as \\n."""
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    for encoding in (marked,) if marked else ("utf-8", "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" in text:
            break
        if encoding == "cp1252":
            notes.append(f"{label} is not UTF-8, and was read as Windows-1252")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    raise BadInput(f"{label} is not text in an encoding that can be told: save it as UTF-8")


def read_text(path: str, key: str, most_bytes: int, notes: list[str]) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"{key}: cannot read {path} ({error.strerror}). It must be a text file") from error
    if len(data) > most_bytes:
        raise BadInput(f"{key}: {path} is over the limit of {format_bytes(most_bytes)}")
    return decode(data, f"{key}: {path}", notes)
