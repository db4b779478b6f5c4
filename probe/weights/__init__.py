"""With shapes only, a job needs no weights: not from a checkpoint, and not in host RAM."""

from __future__ import annotations

import functools

from ..hooks import Hooks
from ..values.host_values import host_values
from ..values.source_lines import caller, shortened, users_line
from .lazy_weights import LazyWeights


def install(hooks: Hooks) -> None:
    if values := host_values():
        LazyWeights(values, functools.partial(_note_invented_read, hooks, set()))


def _note_invented_read(hooks: Hooks, noted: set[str]) -> None:
    if not noted:
        noted.add(line := shortened(users_line() or caller()))
        hooks.found("invented_weights", line=line)
