"""All that a trial can find out besides its figures: one class for each finding.

To add one, write its class in the file for its subject. The probe reports it with `found("its_name", **its_fields)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import guessed, leaps, libraries, outside, replayed, settings, times, unseen, vllm  # noqa: F401  - each adds to KINDS
from .base import KINDS, Finding, Room

DOUBT_CODES = sorted({kind.code for kind in KINDS.values() if kind.weight == "doubt"})


def read_record(record: dict[str, Any], room: Room) -> Iterator[Finding]:
    """The findings in one of the probe's records, which is a code with data."""
    readers = [kind for kind in KINDS.values() if kind.reads == record["code"]]
    if not readers:
        raise LookupError(f"no finding reads the probe's record {record['code']}")
    data = {key: value for key, value in record.items() if key != "code"}
    for kind in readers:
        yield from kind.read(room, **data)
