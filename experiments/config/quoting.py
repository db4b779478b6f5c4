"""Carries a user's text through a shell, Hydra's grammar and OmegaConf unchanged, and back into printed commands."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable

from ...trials.keys import QUOTED, is_one_string
from ..reports.terminal import program

TEXT_KEYS = ("prompt", "workload.args")  # commas are part of the text, even in a sweep
NAME_KEYS = ("prompt_file", "model.name", "allocator.plan", "mlflow.experiment")  # commas separate
NAME_KEYS += ("workload.path", "workload.environment")

_NOT_READ_AS_TEXT = re.compile(r"[-+.\d][\w.+-]*|true|false|null|inf|nan", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def escaped(text: str) -> str:
    """So that OmegaConf will not interpolate it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quote(text: str) -> str:
    """As a string in Hydra's grammar that stays as it is."""
    text = escaped(text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def quote_choices(value: str) -> str:
    """A group's choices, such as `4060,rtx3090`. Hydra would read the first as a number, and fail on it."""

    def as_text(item: re.Match[str]) -> str:
        name = item[0].strip()
        return quote(name) if _NOT_READ_AS_TEXT.fullmatch(name) else item[0]

    return re.sub(r"[^,()\[\]]+", as_text, value)


def is_plain_text(head: str, value: str, *, sweep: bool) -> bool:
    """Whether `head=value` gives a text or name key its value as it stands, and not in Hydra's grammar."""
    key = head.lstrip("+~")
    several = re.fullmatch(rf"{QUOTED}(?:,{QUOTED})+", value, re.DOTALL) is not None
    if key not in TEXT_KEYS + NAME_KEYS or value == "null":
        return False
    if head == "prompt":  # a prompt may well begin and end with quotes of its own
        return not (sweep and several)
    is_list = key == "workload.args" and value.startswith("[")
    return not (several or is_one_string(value) or is_list)


def override_for(key: str, text: str, *, sweep: bool = False) -> str:
    """The argument that gives a text or name key exactly this value."""
    splits = sweep and key in NAME_KEYS and "," in text
    if is_plain_text(key, text, sweep=sweep) and not splits:
        return f"{key}={text}"
    return f"{'++' if key == 'prompt' else ''}{key}={quote(text)}"


def command_line(arguments: Iterable[str]) -> str:
    """One line that runs alloclab with these arguments when it is pasted into a shell."""
    return " ".join([program(), *map(_for_shell, arguments)])


def _for_shell(argument: str) -> str:
    if not _UNPRINTABLE.search(argument):
        return shlex.quote(argument)
    # A terminal would not show these characters as they are. bash and zsh read escapes inside $'...'.
    inside = re.sub(r"[\\']", r"\\\g<0>", argument).replace("!", r"\041").replace("\n", r"\n")
    return "$'" + _UNPRINTABLE.sub(lambda match: _octal(match[0]), inside) + "'"


def _octal(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
