"""With ALLOCLAB_TINY=1 a benchmark only shows that it still runs. Its figures then mean nothing."""

from __future__ import annotations

import os
from typing import TypeVar

_T = TypeVar("_T")

TINY = os.environ.get("ALLOCLAB_TINY") == "1"
FEWER_LAYERS = ("model.config.num_hidden_layers=2",) if TINY else ()  # keys for a trial of the default model


def sized(whole: _T, *, tiny: _T) -> _T:
    return tiny if TINY else whole
