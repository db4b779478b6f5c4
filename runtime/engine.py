"""Prefill a prompt, decode greedily, and append further turns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .kv_cache import KVCache
from .model import Model
from .rounding import reference
from .runner import Runner, WrittenOutRunner
from .settings import Settings

if TYPE_CHECKING:
    from .adapter.model import AdaptedModel


class Engine:
    """One sequence of at most `max_tokens` tokens. All KV memory is taken here, and graphs are captured."""

    def __init__(
        self,
        model: Model | AdaptedModel,
        settings: Settings,
        max_tokens: int,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        if max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        model.architecture.require_settings(settings)
        self.model, self.max_tokens = model, max_tokens
        with torch.inference_mode():
            start = functools.partial(WrittenOutRunner, model) if isinstance(model, Model) else model.runner
            self._runner: Runner = start(settings, max_tokens, progress)
        self.caches: Sequence[KVCache] = self._runner.caches
        self.graphs = self._runner.graphs  # how many CUDA graphs a new token replays
        self._logits: Tensor | None = None
        self._unfed: Tensor | None = None  # the last token that `generate` chose

    @property
    def uses_references(self) -> bool:
        """Whether plain PyTorch does work that is meant for Triton's kernels."""
        chosen = self.model.kernels, *(cache.format.kernels for cache in self.caches)
        return self._runner.lacks_kernels or reference in chosen

    @torch.inference_mode()
    def prefill(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Starts a new sequence. Returns the logits [vocabulary] that follow its last token."""
        ids = self._checked(ids)
        self._require_room(len(ids))
        self._logits = self._unfed = None
        self._logits = self._runner.prefill(ids)
        return self._logits

    @torch.inference_mode()
    def append(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Adds tokens to the sequence, after all that `generate` has returned. Returns the logits that follow them."""
        ids = self._checked(ids)
        if self._logits is None:
            raise RuntimeError("call prefill first")
        if self._unfed is not None:
            ids = torch.cat((self._unfed.cpu(), ids))
        return self._feed(ids)

    @torch.inference_mode()
    def decode(self, token: int) -> Tensor:
        """Appends one token of the caller's choice, and returns the logits that follow it."""
        ids = self._checked(torch.as_tensor(token, device="cpu").reshape(-1))
        if len(ids) > 1:
            raise ValueError(f"decode takes one token, not {len(ids)}: use append")
        self._next_logits()
        return self._feed(ids)

    @torch.inference_mode()
    def generate(self, new_tokens: int, stop_ids: Collection[int] = ()) -> list[int]:
        """Greedy tokens, up to and including a stop token. The host waits for the card only where it must: to look
        for a stop token, to embed on the host, or to fetch experts."""
        chosen = torch.empty(new_tokens, dtype=torch.long, device=self.model.device)
        for index in range(new_tokens):
            self._unfed = torch.argmax(self._next_logits(), 0, keepdim=True, out=chosen[index : index + 1])
            if stop_ids and self._unfed.item() in stop_ids:
                return chosen[: index + 1].tolist()
        return chosen.tolist()

    def _next_logits(self) -> Tensor:
        if self._logits is None:
            raise RuntimeError("call prefill first")
        return self._logits if self._unfed is None else self._feed(self._unfed)

    def _feed(self, ids: Tensor) -> Tensor:
        self._require_room(self._runner.length + len(ids))
        self._logits = self._unfed = None
        self._logits = self._runner.extend(ids)
        return self._logits

    def _require_room(self, length: int) -> None:
        if length > self.max_tokens:
            raise ValueError(
                f"the sequence would have {length} tokens, and this engine has max_tokens={self.max_tokens}"
            )

    def _checked(self, ids: Sequence[int] | Tensor) -> Tensor:
        tensor, vocabulary = torch.as_tensor(ids, device="cpu"), self.model.architecture.vocabulary
        if tensor.dim() == 2 and len(tensor) == 1:
            tensor = tensor[0]
        if tensor.dim() != 1 or not len(tensor) or tensor.is_floating_point():
            raise ValueError(f"ids must be one sequence of whole numbers, not {tensor.dtype} {list(tensor.shape)}")
        if tensor.min() < 0 or tensor.max() >= vocabulary:
            raise ValueError(f"token ids must be from 0 to {vocabulary - 1}")
        return tensor.long()
