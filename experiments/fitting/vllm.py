"""`fit` for a job with vLLM, which fills any card. Its trials tell more than its peaks, and each takes a minute."""

from __future__ import annotations

from collections.abc import Sequence

from ...devices.virtual import MOST_CARDS
from ...trials.errors import BadInput
from ...trials.records.result import Vllm
from ..config.composed import Composed
from .rounds import Rounds
from .search import Search, settle
from .smallest_value import Descent

_CLOSE_ENOUGH = 0.01


class LongestContext(Search):
    """It begins with the model's own limit. Each trial then tells how many tokens vLLM has room for."""

    def to_try(self) -> list[int]:
        if not self.results:
            return [self.guess]
        low = self.answer or 0
        high = min((value for value in self.results if value > low), default=low)
        latest = next(reversed(self.results.values())).figures
        room = latest.get("kv_cache_tokens", latest.get("vllm", {}).get("longest_context", 0))
        if not low and not room:  # the weights do not fit
            return []
        value = room if room < high else (low + high) // 2
        return [value] if value > low * (1 + _CLOSE_ENOUGH) else []


class FewestCards(Descent):
    """vLLM soon refuses a number that does not divide the model's heads."""

    def to_try(self) -> list[int]:
        return [len(self.results) + 1] if self.answer is None and len(self.results) < MOST_CARDS else []


def search_vllm(configs: Sequence[Composed], vllm: Vllm, value: int, rounds: Rounds) -> tuple[str, Sequence[Search]]:
    """`vllm` is how it was configured with that value."""
    if vllm["cards"] == value:
        settle(fewest := [FewestCards(composed, 1) for composed in configs], rounds, may_fail=True)
        return "smallest", fewest
    if vllm["context"] == value:
        settle(longest := [LongestContext(composed, vllm["trained_context"]) for composed in configs], rounds)
        return "largest", longest
    raise BadInput("vLLM fills any card, so with it {} must stand for max_model_len or for tensor_parallel_size")
