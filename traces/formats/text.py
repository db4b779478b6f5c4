"""The text of logs and recordings."""

from __future__ import annotations

import chardet

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


def log_encoding(data: bytes) -> str:
    """Only what is ASCII in a log is read, so only a byte order mark matters."""
    return chardet.detect(data[:4], include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"


def log_text(data: bytes) -> str:
    return data.decode(log_encoding(data), "replace")


def ascii_part(text: str) -> str:
    """What a program wrote in a log, without the stray bytes, box drawing and NULs that gathered around it."""
    return text.encode("ascii", "ignore").replace(b"\0", b"").decode()
