"""The token ids that a generation starts from, and what its answer says."""

from __future__ import annotations

import itertools
import random
from typing import Any

import torch
from torch import Tensor

from ...runtime import hub
from ..records.result import Figures, figures_of
from ..records.spec import Generation

_HAY = "The river runs past the mill. The hills are green in spring. Boats come home at dusk. The road goes on. "
_MARK = "<<haystack>>"


def needle_prompt(tokenizer: Any, tokens: int, passcode: str) -> tuple[list[int], bool]:
    """Exactly `tokens` ids with the passcode halfway in, and whether there was room for all the fixed parts."""
    request = f"Read this text and remember the passcode in it.\n\n{_MARK}\n\nWhat is the passcode?"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": request}]
        request = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    else:
        request = f"{tokenizer.bos_token or ''}{request}\n"
    parts = *f"{request}The passcode is".split(_MARK), f"\nThe passcode is {passcode}. Remember it.\n", _HAY * 8
    head, tail, needle, hay = (tokenizer.encode(part, add_special_tokens=False) for part in parts)
    room = tokens - len(head) - len(needle) - len(tail)
    before, after = (list(itertools.islice(itertools.cycle(hay), max(n, 0))) for n in (room // 2, room - room // 2))
    return (head + before + needle + after + tail)[-tokens:], room >= 0


class Prompt:
    def __init__(self, generation: Generation, vocabulary: int) -> None:
        self._tokenizer: Any = None
        self._passcode: str | None = None
        self.stop_ids: frozenset[int] = frozenset()
        self.ids: Tensor
        if not (generation.pretrained and generation.folder):
            seeded = torch.Generator().manual_seed(generation.seed)
            self.ids = torch.randint(vocabulary, (generation.tokens,), generator=seeded)
            return
        from transformers.models.auto.tokenization_auto import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(generation.folder)
        self.stop_ids = hub.stop_ids(hub.fetch(generation.folder, weights=True))
        if generation.prompt is not None:
            self.ids = torch.tensor(self._tokenizer.encode(generation.prompt))
            return
        passcode = str(random.Random(generation.seed).randrange(10000, 100000))
        ids, whole = needle_prompt(self._tokenizer, generation.tokens, passcode)
        self.ids, self._passcode = torch.tensor(ids), passcode if whole else None

    def answer(self, token_ids: list[int]) -> Figures:
        """Fields of the result."""
        text = self._tokenizer and self._tokenizer.decode(token_ids, skip_special_tokens=True)
        return figures_of(
            {"token_ids": token_ids, "text": text, "needle_found": self._passcode and self._passcode in text}
        )
