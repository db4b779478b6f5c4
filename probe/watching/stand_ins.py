"""Takes a job around what the virtual GPU cannot run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ...devices.patching import Original, patch, wrap
from .workspaces import Workspaces


def stand_in_for_cudnn(found: Callable[[str], None], workspaces: Workspaces, until: ExitStack) -> None:
    patch("torch.nn:RNNBase.flatten_parameters", lambda self: None, until=until)

    @wrap("torch:_VF.lstm", "torch:_VF.gru", "torch:_VF.rnn_tanh", "torch:_VF.rnn_relu", until=until)
    def without_cudnn(recurrent: Original, *args: Any) -> Any:
        found("recurrent_layers")
        with torch.backends.cudnn.flags(enabled=False):
            outputs = recurrent(*args)
        if outputs[0].is_cuda:
            workspaces.observe_recurrent(args, outputs)
        return outputs

    @wrap("torch:ctc_loss", until=until)
    def with_lengths_as_numbers(ctc_loss: Original, scores: Any, targets: Any, *more: Any, **options: Any) -> Any:
        """Under a dispatch mode, PyTorch forgets to move lengths that are tensors to the card. cuDNN's needs a card."""
        lengths = [each.flatten().tolist() if isinstance(each, torch.Tensor) else each for each in more[:2]]
        with torch.backends.cudnn.flags(enabled=False):
            return ctc_loss(scores, targets, *lengths, *more[2:], **options)
