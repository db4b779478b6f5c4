"""What `make gpu-check` measured on a card, as one small file that any machine can repeat on the virtual GPU."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from alloclab.devices import Device
from alloclab.trials.errors import BadInput
from alloclab.trials.records.files import write_json
from alloclab.trials.text_files import read_text

_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Measured:
    """The fields of a result that are compared."""

    status: str
    reason: str | None = None
    budget_bytes: int | None = None
    cap_bytes: int | None = None
    peak_live_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    allocations: int | None = None
    h2d_bytes: int | None = None
    plan_hit_rate: float | None = None


@dataclass(frozen=True)
class CardSide:
    device: Device
    context_bytes: int | None  # as measured; the device's is what trials allow for
    versions: dict[str, Any]
    trials: dict[str, Measured]
    format_version: Literal[1] = 1

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @staticmethod
    def load(path: Path) -> CardSide:
        try:
            return TypeAdapter(CardSide).validate_json(read_text(str(path), "--compare", _MOST_BYTES, []))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise BadInput(f"{path} is not a file that make gpu-check saved: {where} {first['msg']}") from error
