"""An OOM's diagnosis in words: the verdict, its arithmetic, and the lines that hold the memory."""

from __future__ import annotations

from typing import Any

from ..devices.units import format_bytes

_MEANINGS = {
    "capacity": "live tensors and the request exceed the card, so no allocator can help",
    "budget": "live tensors and the request exceed only the cap, so raise it",
    "fragmentation": "live tensors and the request would fit, but no free block is large enough",
    "unknown": "there is too little to go on",
}


def diagnosis_rows(oom: dict[str, Any]) -> list[tuple[str, str]]:
    sizes = {key.removesuffix("_bytes"): format_bytes(value) for key, value in oom.items() if key.endswith("_bytes")}
    rows = [("verdict", f"{oom['verdict']}: {_MEANINGS[oom['verdict']]}")]
    if "requested" in sizes:
        places = [f"{word} {oom[key]}" for word, key in (("in", "phase"), ("at", "requested_at")) if key in oom]
        rows.append(("request", " ".join([sizes["requested"], *places])))
    limits = [
        f"{sizes[key]} {words}" for key, words in (("cap", "in the budget"), ("card", "on the card")) if key in sizes
    ]
    if "live" in sizes and "requested" in sizes:
        total = format_bytes(oom["live_bytes"] + oom["requested_bytes"])
        rows.append(("sum", f"{sizes['live']} live + {sizes['requested']} requested = {total}"))
    if limits:
        rows.append(("room", f"the allocator can have {', '.join(limits)}"))
    free = []
    if "reserved" in sizes and "live" in sizes:
        free.append(f"{format_bytes(oom['reserved_bytes'] - oom['live_bytes'])} reserved but not live")
        if unreserved := max(oom.get("cap_bytes", 0) - oom["reserved_bytes"], 0):
            free.append(f"{format_bytes(unreserved)} not yet reserved")
    if "largest_free" in sizes:
        free.append(f"largest free block {sizes['largest_free']}")
    if free:
        rows.append(("free", ", ".join(free)))
    if "uncapped" in oom:
        rows.append(("uncapped", _uncapped(oom["uncapped"], oom["cap_bytes"])))
    if oom.get("holders"):
        rows.append(("live", holder_lines(oom["holders"])))
    return rows + [("note", remark) for remark in oom.get("remarks", ())]


def _uncapped(uncapped: dict[str, Any], cap_bytes: int) -> str:
    outcome = {
        True: "a perfect allocator would finish the job",
        False: "a perfect allocator would only fail later",
        None: "a perfect allocator would pass this request, and the recording shows nothing after it",
    }[uncapped.get("perfect_allocator_finishes")]
    return f"live peaks at {format_bytes(uncapped['peak_live_bytes'])} against {format_bytes(cap_bytes)}: {outcome}"


def holder_lines(holders: list[dict[str, Any]]) -> str:
    return "\n".join(f"{format_bytes(each['bytes']):>10} {each['tensors']:>6}x  {each['line']}" for each in holders)
