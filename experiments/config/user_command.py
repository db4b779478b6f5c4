"""The user's own command, after `--`. Hydra never sees it."""

from __future__ import annotations

from collections.abc import Sequence

from ...trials.errors import BadInput
from ...trials.records.secrets import hidden, hidden_within
from .composed import Composed

SEPARATOR = "--"
_IMPLIED = "workload=script"


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """alloclab's arguments, and the command."""
    arguments = list(arguments)
    if SEPARATOR not in arguments:
        return arguments, []
    index = arguments.index(SEPARATOR)
    ours, command = arguments[:index], arguments[index + 1 :]
    if not command:
        raise BadInput("nothing follows --: give the job's command there, such as `-- python train.py`")
    return ours, command


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """The first thing that is done to a command line. Only a job's own words are searched, and not a prompt."""
    ours, command = split_command(arguments)
    for index, argument in enumerate(ours):
        key, _, value = argument.partition("=")
        if key.lstrip("+") == "workload.args" and value.startswith("["):
            ours[index] = f"{key}=[{','.join(_hidden_items(value[1:-1].split(',')))}]"
        elif key.lstrip("+") in ("workload.args", "value"):
            ours[index] = f"{key}={hidden_within(value)}"
    return [*ours, SEPARATOR, *hidden(command)] if command else ours


def _hidden_items(items: list[str]) -> list[str]:
    """Of a list in Hydra's grammar, whose quotes and spaces stay."""
    words = [item.strip(" '\"") for item in items]
    return [item.replace(word, new) for item, word, new in zip(items, words, hidden(words), strict=True)]


def with_implied_workload(ours: Sequence[str], command: Sequence[str]) -> list[str]:
    if not command:
        return list(ours)
    for argument in ours:
        key = argument.partition("=")[0]
        if key in ("workload", "workload.path", "workload.args") and argument != _IMPLIED:
            raise BadInput(f"{argument} and a command after -- both say what to run: give only one")
    return [_IMPLIED, *ours]


def command_suffix(composed: Composed) -> list[str]:
    """What follows a trial's overrides on its command line."""
    command = composed.config["workload"].get("command")
    return [SEPARATOR, *command] if command else []
