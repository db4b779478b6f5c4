"""Takes a job around what the virtual GPU cannot run, and notes each detour when it is really taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...devices.torch_names import current, patched


@contextmanager
def recurrent_layers_without_cudnn(found: Callable[[str], None]) -> Iterator[None]:
    def without_cudnn(recurrent: Any) -> Any:
        def run(*args: Any) -> Any:
            found("recurrent_layers")
            with torch.backends.cudnn.flags(enabled=False):
                return recurrent(*args)

        return run

    with ExitStack() as stack:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            stack.enter_context(patched(f"torch:_VF.{name}", without_cudnn(current(f"torch:_VF.{name}"))))
        stack.enter_context(patched("torch.nn:RNNBase.flatten_parameters", lambda self: None))
        yield
