"""Where vLLM's start differs from that on a card. docs/guides/serving.md has the logs behind the sizes."""

from __future__ import annotations

from collections.abc import Iterator

from ...devices.units import MIB, format_bytes
from .base import Doubt, Finding, Inexact, Note, Room
from .unseen import FailedAfterShortening

# What a card may leave for KV below the virtual GPU: more than any published log shows.
_KERNELS_BYTES, _GRAPHS_BYTES_A_LAYER, _RANKS_BYTES = 256 * MIB, 16 * MIB, 1024 * MIB


def _unseen_bytes(cards: int, graph_layers: int) -> int:
    return _KERNELS_BYTES + _GRAPHS_BYTES_A_LAYER * graph_layers + _RANKS_BYTES * (cards > 1)


class VllmNear(Doubt):
    """vLLM starts, with so little to spare beyond one request that a card may leave it less. Lower `max_model_len`."""

    size_bytes: int
    safe_context: int

    @classmethod
    def read(
        cls, room: Room, tokens: int, context: int, kv_bytes: int, cards: int, graph_layers: int
    ) -> Iterator[Finding]:
        unseen_bytes = _unseen_bytes(cards, graph_layers)
        if (safe_context := max(int(tokens * (1 - unseen_bytes / kv_bytes)), 0)) < context:
            yield cls(unseen_bytes, safe_context)

    def sentence(self) -> str:
        safe = f". max_model_len={self.safe_context} leaves room for that" if self.safe_context else ""
        return (
            f"on a card vLLM may have up to {format_bytes(self.size_bytes)} less for KV, and then would not start{safe}"
        )


class VllmFullCard(Doubt):
    """Too little is spare for what vLLM may take more on a card: the driver's memory, and its largest batch if the size
    of its cache was given. Lower `gpu_memory_utilization` or that size, or keep less beside vLLM."""

    size_bytes: int
    spare_bytes: int
    says = "on a card vLLM may take up to {size_bytes:bytes} more, and as little as {spare_bytes:bytes} is spare"

    @classmethod
    def read(
        cls, room: Room, spare_bytes: int, cards: int, graph_layers: int, batch_bytes: int = 0
    ) -> Iterator[Finding]:
        if (size_bytes := _unseen_bytes(cards, graph_layers) + batch_bytes) > spare_bytes and not room.has_failed:
            yield cls(size_bytes, max(spare_bytes, 0))


class FailedOnAnswers(FailedAfterShortening, code="failed_after_shortening"):
    """The script failed after vLLM had given it answers that were made up, which may be the cause."""

    says = "the job failed after it got vLLM's answers, of its own mistake or because they are made up. {error}"


class VllmIgnoresBudget(Doubt, code="vllm_cache"):
    """vLLM does not follow `budget` or `utilization`. Set its own `gpu_memory_utilization` instead."""

    says = "vLLM sizes its KV cache from the whole card, not from the budget: give it gpu_memory_utilization"


class VllmNoSize(Doubt, code="vllm_cache"):
    """vLLM started without telling the size of its KV cache."""

    says = "vLLM starts, but this model or release of vLLM gives no size for its KV cache"


class VllmGraphs(Inexact):
    """What the driver keeps for vLLM's CUDA graphs and kernels takes no memory on the virtual GPU."""

    says = "the driver's memory for vLLM's graphs and kernels is not counted, so a card has somewhat less for KV"


class VllmFirstStart(Inexact):
    """A trial is vLLM's first start. Earlier releases count what compiling then takes as activations."""

    says = "this is a first start, which compiles: this release of vLLM may get about 1 GiB more for KV in later ones"


class VllmSampler(Inexact):
    """vLLM ran without FlashInfer's sampler."""

    says = "vLLM sampled with its own kernels, where it may use FlashInfer's"


class VllmAnswers(Note):
    """vLLM's answers were made up, each as long as it may be."""

    says = "vLLM's answers are one token repeated, up to max_tokens: each request ran until its first token"


class VllmShortAnswers(Doubt):
    """Answers with `logprobs` have one token, and the script uses the card too. Check its work on longer ones."""

    says = "vLLM's answers with logprobs had one token each, and the script's own work on them may need more"
