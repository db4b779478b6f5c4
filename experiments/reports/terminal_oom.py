"""An OOM's diagnosis in words: the verdict, its arithmetic, and the lines that hold the memory."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...traces.kinds import kind_name
from ...traces.oom_record import Holder, OomRecord

_MEANINGS = {
    "capacity": "live tensors and the request exceed the card, so no allocator can help",
    "budget": "live tensors and the request exceed the cap, and not the card",
    "fragmentation": "live tensors and the request would fit, but no free block is large enough",
    "others": "live tensors and the request would fit, but for other processes",
    "host": "the host's memory ran out, not the card's",
    "unknown": "there is too little to go on",
}


def diagnosis_rows(oom: OomRecord) -> list[tuple[str, str]]:
    figures = {key: value for key, value in oom.items() if key.endswith("_bytes") and isinstance(value, int | float)}
    sizes = {key.removesuffix("_bytes"): format_bytes(value) for key, value in figures.items()}
    rows = [("verdict", f"{oom['verdict']}: {_meaning(oom)}")]
    if "requested" in sizes:
        places = [f"{word} {oom[key]}" for word, key in (("in", "phase"), ("at", "requested_at")) if key in oom]
        rows.append(("request", " ".join([sizes["requested"], *places])))
    elif "requested_at" in oom:
        rows.append(("request", f"at {oom['requested_at']}"))
    limits = [
        f"{sizes[key]} {words}" for key, words in (("cap", "in the budget"), ("card", "on the card")) if key in sizes
    ]
    if "cap" in sizes and oom.get("cap_bytes") == oom.get("card_bytes"):
        del limits[0]
    if "live" in sizes and "requested" in sizes:
        total = format_bytes(oom["live_bytes"] + oom["requested_bytes"])
        rows.append(("sum", f"{sizes['live']} live + {sizes['requested']} requested = {total}"))
    if limits:
        others = f", beside the {sizes['others']} of other processes" if "others" in sizes and "card" in sizes else ""
        rows.append(("room", f"the allocator can have {', '.join(limits)}{others}"))
    free = []
    if "reserved" in sizes and "live" in sizes:
        free.append(f"{format_bytes(oom['reserved_bytes'] - oom['live_bytes'])} reserved but not live")
        if unreserved := max(oom.get("cap_bytes", 0) - oom["reserved_bytes"], 0):
            free.append(f"{format_bytes(unreserved)} not yet reserved")
    if "largest_free" in sizes:
        owner = f" (it belongs to {oom['largest_free_owner']})" if oom.get("largest_free_owner") else ""
        free.append(f"largest free block {sizes['largest_free']}{owner}")
    if free:
        rows.append(("free", ", ".join(free)))
    if "uncapped" in oom:
        rows.append(("uncapped", _uncapped(oom)))
    if oom.get("holders"):
        rows.append(("live", holder_lines(oom["holders"])))
    return rows + [("note", remark) for remark in oom.get("remarks", ())]


def _meaning(oom: OomRecord) -> str:
    if "cause" in oom:
        return oom["cause"]
    if oom["verdict"] == "fragmentation" and (owner := oom.get("largest_free_owner")):
        place = "is in" if owner == "a private pool" else "belongs to"
        return f"live tensors and the request would fit, but the free block that is large enough {place} {owner}"
    if oom["verdict"] != "budget":
        return _MEANINGS[oom["verdict"]]
    if "uncapped" not in oom or "card_bytes" not in oom:
        return f"{_MEANINGS['budget']}. A higher cap passes this request; a later one may still fail"
    if oom["uncapped"]["peak_live_bytes"] > oom["card_bytes"]:
        return "this request exceeds only the cap, but the whole job exceeds the card, so no higher cap can help"
    return f"{_MEANINGS['budget']}, so raise it"


def _uncapped(oom: OomRecord) -> str:
    uncapped, cap_bytes = oom["uncapped"], oom["cap_bytes"]
    peak = uncapped["peak_live_bytes"]
    if oom["verdict"] == "budget" and "card_bytes" in oom:
        if peak > oom["card_bytes"]:
            return (
                f"live peaks at {format_bytes(peak)}, which is {format_bytes(peak - oom['card_bytes'])} over the card"
            )
        return f"live peaks at {format_bytes(peak)}, so the cap must rise by at least {format_bytes(peak - cap_bytes)}"
    outcome = {
        True: "a perfect allocator would finish the job",
        False: "a perfect allocator would only fail later",
        None: "a perfect allocator would pass this request, and the recording shows nothing after it",
    }[uncapped.get("perfect_allocator_finishes")]
    return f"live peaks at {format_bytes(uncapped['peak_live_bytes'])} against {format_bytes(cap_bytes)}: {outcome}"


def kinds_line(peak_by_kind: dict[str, int]) -> str:
    return ", ".join(f"{kind_name(kind)} {format_bytes(size)}" for kind, size in peak_by_kind.items() if size)


def holder_lines(holders: list[Holder]) -> str:
    return "\n".join(f"{format_bytes(each['bytes']):>10} {each['tensors']:>6}x  {each['line']}" for each in holders)
