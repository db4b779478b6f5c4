"""Reads config values by key, and refuses a bad one with the key's name and what is allowed."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Interval
from pydantic import InstanceOf, TypeAdapter, ValidationError

from ..devices.units import GIB, MIB, format_bytes, parse_bytes
from .errors import BadInput

GROUPS = ("allocator", "device", "model", "runtime", "workload")
PLACEHOLDER = "{}"  # stands for `value` in a job's command
QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # a string in Hydra's grammar

_Word = TypeVar("_Word", bound=str)
_TEXT = InstanceOf[str]  # `str` would refuse a name that is not UTF-8
_adapter = functools.cache(TypeAdapter)


def unknown_key(key: str, allowed: Iterable[str]) -> BadInput:
    allowed = sorted(allowed)
    guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, allowed, 1, 0.75))
    return BadInput(f"unknown key {key}.{guess} Allowed here: {', '.join(allowed) or 'none'}")


def lookup(config: dict[str, Any], key: str) -> Any:
    """The value of a dotted key, or None."""
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def filled(command: Sequence[str], value: object) -> list[str]:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return [argument.replace(PLACEHOLDER, text) for argument in command]


def is_one_string(value: str) -> bool:
    """Whether Hydra would read all of it as one quoted string."""
    return re.fullmatch(QUOTED, value, re.DOTALL) is not None


def card_size_notes(keys: Keys) -> list[str]:
    """Cards are sold in GB but hold nearly as many GiB, so `device.memory=24GB` is less than a 24 GB card."""
    given = str(keys.get("device.memory"))
    if not (match := re.fullmatch(r"\s*([\d.]+)\s*gb\s*", given.lower())):
        return []
    return [
        f'device.memory={given} is {format_bytes(parse_bytes(given))}, and a card sold as "{match[1]} GB" has more, '
        f"nearly {match[1]} GiB: give the size in GiB as CUDA reports it, or choose a device preset"
    ]


class Keys:
    def __init__(self, config: dict[str, Any], given: Collection[str], folder: Path) -> None:
        self.config = config
        self.given = given  # the keys set on the command line
        self.folder = folder  # for files that all trials of the command share
        self.trials_at_once = 1  # that may hold real numbers in host RAM, this one included

    def get(self, key: str) -> Any:
        return lookup(self.config, key)

    def refuse(self, key: str, allowed: str) -> BadInput:
        value = self.get(key)
        shown = "null" if value is None else str(value)
        return BadInput(f"{key}={shown[:200]} is not allowed: {key} must be {allowed}")

    def _checked(self, key: str, shape: Any, allowed: str) -> Any:
        try:
            return _adapter(shape).validate_python(self.get(key), strict=True)
        except ValidationError:
            raise self.refuse(key, allowed) from None

    def whole(self, key: str, least: int, most: int) -> int:
        return self._checked(key, Annotated[int, Interval(ge=least, le=most)], f"a whole number from {least} to {most}")

    def whole_or_auto(self, key: str, least: int, most: int) -> int | None:
        """None for auto."""
        shape = Annotated[int, Interval(ge=least, le=most)] | Literal["auto"]
        value = self._checked(key, shape, f"auto, or a whole number from {least} to {most}")
        return None if value == "auto" else value

    def positive(self, key: str, most: float) -> float:
        shape = Annotated[int | float, Interval(gt=0, le=most)]
        return self._checked(key, shape, f"a number above 0 and at most {most}")

    def flag(self, key: str) -> bool:
        return bool(self._checked(key, bool | None, "true or false"))

    def choice(self, key: str, allowed: Collection[_Word]) -> _Word:
        return self._checked(key, Literal[tuple(allowed)], f"one of {', '.join(allowed)}")

    def text(self, key: str, meaning: str) -> str:
        if not (value := self._checked(key, _TEXT, meaning)):
            raise self.refuse(key, meaning)
        return value

    def size(self, key: str, least: int, most: int) -> int:
        allowed = f"a size from {format_bytes(least)} to {format_bytes(most)}, with its unit, such as 12GiB or 512MiB"
        given = str(self.get(key)).strip()
        try:
            value = parse_bytes(given)
        except ValueError:
            raise self.refuse(key, allowed) from None
        # Nobody means a few bytes where gigabytes are allowed: the number counts GiB or MiB.
        if most > GIB and value < MIB and re.fullmatch(r"[\d.]+", given) and float(given):
            raise BadInput(f"{key}={given} needs a unit, such as {given}GiB or {given}MiB: without one it is bytes")
        if not least <= value <= most:
            raise self.refuse(key, allowed)
        return value
