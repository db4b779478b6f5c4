"""Figures that follow from a result's fields. Times are estimates on a virtual GPU, and measured elsewhere."""

from __future__ import annotations

from ...devices.units import MIB
from ..conclusion import Conclusion
from .result import Result, cards_of

# A replay's card is as large as its cap. Under a cap below the card, expandable segments lose up to three pages of
# 20 MiB: we hold PyTorch one short, and it counts a whole request though the pages at its two ends may be mapped.
LOST_UNDER_A_CAP = {"expandable": 60 * MIB}
HOUR_S = 3600


def is_estimated(result: Result) -> bool:
    return any(key in result for key in ("est_prefill_s", "est_step_s", "est_total_s"))


def prefill_s(result: Result) -> float | None:
    if not Conclusion.of(result).fits:
        return None
    rate = result.get("prefill_tokens_per_s")
    return result["tokens"] / rate if rate else result.get("est_prefill_s")


def decode_s_per_token(result: Result) -> float | None:
    if not Conclusion.of(result).fits:
        return None
    rate = result.get("decode_tokens_per_s")
    return 1 / rate if rate else result.get("est_decode_s_per_token")


def step_s(result: Result) -> float | None:
    return result.get("est_step_s") if Conclusion.of(result).fits else None


def whole_s(result: Result) -> float | None:
    """Of one training step, or of prefill and all of decode. Prefill gives the first new token."""
    prefill = prefill_s(result)
    if prefill is None:
        return step_s(result)
    return prefill + (result.get("new_tokens", 1) - 1) * (decode_s_per_token(result) or 0)


def sample_s(result: Result) -> float | None:
    """Over all ranks, where the samples were counted. A sequence that is generated is one."""
    if prefill_s(result) is not None:
        return (whole_s(result) or 0) / result["batch"] if "batch" in result else None
    rate = result.get("est_samples_per_s")
    return 1 / rate if rate and Conclusion.of(result).fits else None


def hours(result: Result) -> float | None:
    """Of the whole of a user's job, where its length is known. A generation has its prefill and decode instead."""
    is_known = "est_total_s" in result and Conclusion.of(result).fits and prefill_s(result) is None
    return result["est_total_s"] / HOUR_S if is_known else None


def cost_of(result: Result, seconds: float | None) -> float | None:
    """Of that long on all the job's cards."""
    return seconds / HOUR_S * cards_of(result) * result["price"] if seconds and "price" in result else None


def cost_of_a_million(result: Result) -> float | None:
    """Of samples."""
    return cost_of(result, 1e6 * (sample_s(result) or (prefill_s(result) and whole_s(result)) or 0))


def whole_peak_bytes(result: Result) -> int | None:
    """Peak live of the whole job. An OOM's own peak is only where it died, so this is its uncapped run's."""
    if Conclusion.of(result).fits or result.get("oom", {}).get("verdict") == "host":
        return result.get("peak_live_bytes")
    uncapped = result.get("oom", {}).get("uncapped", {})
    return uncapped["peak_live_bytes"] if "perfect_allocator_finishes" in uncapped else None


def least_peak_of_oom(result: Result) -> int | None:
    """Where the whole job's peak is not known: what it had asked for when it died."""
    oom = result.get("oom", {})
    asked_bytes = oom.get("live_bytes", 0) + oom.get("requested_bytes", 0)
    return max(asked_bytes, result["peak_live_bytes"]) if oom and "peak_live_bytes" in result else None


def has_context(result: Result) -> bool:
    """A replayed recording has none, and nor has the CPU."""
    return "cap_bytes" in result and "events" not in result


def least_budget_bytes(result: Result) -> int | None:
    """What `budget` must be at least: the allocator's least cap, and the context."""
    if "min_budget_bytes" not in result:
        return None
    least = result["min_budget_bytes"]
    if not (has_context(result) and "budget_bytes" in result):
        return least
    least += result.get("outside_allocator_bytes", result["budget_bytes"] - result["cap_bytes"])
    under_a_cap = least + LOST_UNDER_A_CAP.get(result.get("allocator", ""), 0)
    return min(under_a_cap, max(least, result.get("device_bytes", under_a_cap)))  # the whole card needs no cap
