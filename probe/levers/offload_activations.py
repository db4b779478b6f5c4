"""What the forward pass saves for the backward pass waits in pinned host memory."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from .job import Job, Use


class _CountedOffload(save_on_cpu):
    """Also records the most that the host holds."""

    def __init__(self, use: Use) -> None:
        super().__init__(pin_memory=True)
        self._use, self._held_bytes, pack = use, 0, self.pack_hook

        def pack_and_count(tensor: Tensor) -> Any:
            device, copy = pack(tensor)
            self._count(size := tensor.numel() * tensor.element_size())
            weakref.finalize(copy, self._count, -size).atexit = False
            return device, copy

        self.pack_hook = pack_and_count

    def _count(self, size: int) -> None:
        self._held_bytes += size
        self._use.fields["host_bytes"] = max(self._use.fields["host_bytes"], self._held_bytes)


def install(job: Job, use: Use) -> None:
    trainers, decided_by_trainer = [], []

    def under_trainer(model: nn.Module, arguments: Any) -> None:
        """It has an argument for the inputs of the blocks that it checkpoints."""
        trainers.append(True)
        switch = getattr(model, "activation_checkpointing_enable", None)
        if not (switch and arguments.activation_checkpointing and "offload" in inspect.signature(switch).parameters):
            return
        decided_by_trainer.append(True)
        if (given := arguments.activation_checkpointing_kwargs or {}).get("offload"):
            use.left_alone("already")
        else:
            arguments.activation_checkpointing_kwargs = given | {"offload": True}
            use.changed("checkpoint_inputs", trainer=True)

    def offload_from_now_on(_: object) -> None:
        if not (use.has_changed or decided_by_trainer):
            use.changed("saved_tensors", host_bytes=0, trainer=bool(trainers))
            _CountedOffload(use).__enter__()

    job.on_trainer.append(under_trainer)
    job.on_optimizer.append(offload_from_now_on)
