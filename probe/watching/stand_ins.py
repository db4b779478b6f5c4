"""Takes a job around what the virtual GPU cannot run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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


def ctc_with_lengths_as_numbers() -> AbstractContextManager[None]:
    """Under a dispatch mode, PyTorch forgets to move lengths that are tensors to the card. cuDNN's CTC needs a card."""
    ctc_loss = current("torch:ctc_loss")

    def run(scores: torch.Tensor, targets: torch.Tensor, *more: Any, **options: Any) -> Any:
        lengths = [each.flatten().tolist() if isinstance(each, torch.Tensor) else each for each in more[:2]]
        with torch.backends.cudnn.flags(enabled=False):
            return ctc_loss(scores, targets, *lengths, *more[2:], **options)

    return patched("torch:ctc_loss", run)
