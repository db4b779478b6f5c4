"""The verdict on what PyTorch's allocators print when they fail."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...devices.units import GIB, MIB, format_bytes
from ..oom_record import OomRecord, oom_record
from .log_text import Message, bytes_of, pattern, size_in

_USUAL_CONTEXT_BYTES = GIB  # a process's share outside its allocator, where the message does not give it
_MOST_CONTEXT_BYTES = 2 * GIB
_LEAST_CONTEXT_BYTES = 256 * MIB
_LEAST_PROCESS_BYTES = 64 * MIB  # a smaller remainder is the driver's own, or rounding
_PAGE_BYTES = 20 * MIB  # of expandable segments, so no setting wins back less than this
_WORTH_WINNING_BYTES = 256 * MIB  # a dozen such pages; with less to win, another allocator is not advised
_THIN_SHARE = 0.05  # of the room: a reserve this small is normal under any allocator


@dataclass
class _Card:
    """The state of the card and of the caching allocator when a request failed."""

    requested: int
    total: int
    free: int
    live: int
    idle: int  # reserved but not live
    private_idle: int  # the part of `idle` that only CUDA graphs and MemPools can use
    allowed: int | None  # by the memory fraction
    others: int = 0
    others_are_guessed: bool = False  # then `others` includes this process's context
    outside: int | None = None  # this process's memory outside the allocator

    @property
    def reserved(self) -> int:
        return self.live + self.idle

    @property
    def needed(self) -> int:
        return self.live + self.requested

    @property
    def room(self) -> int:
        """What the allocator can have of the card. On Windows it can reserve more, in system memory."""
        return min(self.reserved + self.free, self.total)

    @property
    def cap(self) -> int:
        return self.room if self.allowed is None else min(self.allowed, self.room)

    @property
    def won_without_others(self) -> int:
        return self.others - _USUAL_CONTEXT_BYTES if self.others_are_guessed else self.others


def caching(message: Message) -> OomRecord:
    text = message.text
    if text.startswith("outofmemory.triedtoallocatemorethan1eb"):
        return {"verdict": "capacity", "cause": "the request is over an exabyte", "obstacle": "request"}
    if "alloclabsallocator" in text[:100]:
        return _ours(text)
    requested = size_in(text, "tried to allocate #")
    total = size_in(text, "total capaci?ty of #", "; # total capacity")
    free = size_in(text, "of which # is free", "; # free")
    allocated = size_in(text, "memory # is allocated by pytorch", "; # already allocated")
    spare = size_in(text, "and # is reserved by pytorch", "; # cached")
    reserved = size_in(text, "; # reserved in total")
    if allocated is not None and reserved is not None:
        spare = max(reserved - allocated, 0)
    if requested is None or not total or free is None or allocated is None or spare is None:
        return _incomplete(text, requested, total)
    # PyTorch adds the free blocks of private pools to "allocated", and takes them from "reserved but unallocated".
    private = min(size_in(text, "with # allocated in private pools") or 0, allocated)
    card = _Card(requested, total, free, allocated - private, spare + private, private, size_in(text, "[;.] # allowed"))
    _find_other_holders(card, text)
    oom = oom_record(
        {
            "requested_bytes": requested,
            "live_bytes": card.live,
            "reserved_bytes": card.reserved,
            "free_bytes": free,
            "total_bytes": total,
            "card_bytes": card.room,
            "cap_bytes": card.cap,
            "private_idle_bytes": private or None,
            "others_bytes": card.others or None,
            "outside_bytes": card.outside,
        }
    )
    oom.update(_judge(card))
    oom["remarks"] = _remarks(card, oom)
    if "alreadyallocated" in text[:200]:  # the wording changed in the release that brought them
        oom["expandable_segments"] = "too old"
    return oom


def _incomplete(text: str, requested: int | None, total: int | None) -> OomRecord:
    live = size_in(text, "memory # is allocated by pytorch, and", "; # already allocated")
    if requested and total and requested > total:
        oom = OomRecord(verdict="capacity", cause="the request alone is larger than the card", obstacle="request")
    elif requested and total and live and live + requested > total:
        oom = OomRecord(verdict="capacity", live_bytes=live)
    elif pattern(r"tried to allocate # \. gpu (?!\d{0,2} ha|\d$)").search(text[:60]):
        # It prints the device's index as a character, and GPU 0's NUL ends the string.
        oom = OomRecord(verdict="unknown", cause="PyTorch 2.3 ends its message before the card's figures")
    else:
        oom = OomRecord(verdict="unknown", cause="the message is cut short", obstacle="cut short")
    oom.update(oom_record({"requested_bytes": requested, "total_bytes": total}))
    return oom


def _find_other_holders(card: _Card, text: str) -> None:
    """Splits what is neither free nor reserved between this process and others."""
    used = card.total - card.free
    sizes = map(bytes_of, pattern(r"process \d+ has # memory").findall(text))
    listed = [size for size in sizes if size <= card.total]  # WSL gives 16 EiB for every process
    own = size_in(text, "this process has #")
    if own is None:  # in a container, it is listed under its id outside
        own = min((size for size in listed if size >= 0.99 * card.reserved), default=None)
        if own is not None:
            listed.remove(own)
    if own is not None and own <= card.total:
        card.outside = max(own - card.reserved, 0)
        rest = used - own
        has_unlisted = rest > sum(listed) + (_USUAL_CONTEXT_BYTES if listed else _LEAST_PROCESS_BYTES)
        card.others = rest if has_unlisted else sum(listed)
    elif listed:
        card.others = sum(listed)
    elif used - card.reserved > _MOST_CONTEXT_BYTES:
        card.others, card.others_are_guessed = used - card.reserved, True


def _has_room(requested: int, free: int, total: int) -> bool:
    """A card never hands out its last few MiB."""
    return free > requested + max(_PAGE_BYTES, total // 200)


def _card_has_room(requested: int, free: int) -> OomRecord:
    cause = (
        f"the card reports {format_bytes(free)} free for a request of {format_bytes(requested)}, "
        "so the cause is neither fragmentation nor memory that other processes hold"
    )
    return {"verdict": "unknown", "cause": cause, "obstacle": "driver"}


def _judge(card: _Card) -> OomRecord:
    hit_fraction = card.allowed is not None and card.reserved + card.requested + _PAGE_BYTES > card.allowed
    has_room = _has_room(card.requested, card.free, card.total)
    if has_room and not hit_fraction:
        return _card_has_room(card.requested, card.free)
    reserve_would_do = card.needed <= card.cap and card.idle >= _PAGE_BYTES
    fits_alone = card.others > 0 and card.needed <= card.room + card.won_without_others
    # Where either would let the request pass, the larger is the cause.
    if fits_alone and not has_room and not (reserve_would_do and card.idle >= card.won_without_others):
        return _others(card)
    if reserve_would_do:
        return _fragmentation(card)
    if hit_fraction and card.needed <= card.room:
        cause = f"the memory fraction allows {format_bytes(card.cap)}, and the card has room for the request"
        return {"verdict": "budget", "cause": cause, "obstacle": "memory fraction"}
    return _capacity(card)


def _others(card: _Card) -> OomRecord:
    held, needed = f"{format_bytes(card.others)} of {format_bytes(card.total)}", format_bytes(card.needed)
    oom = OomRecord(verdict="others", cause=f"other processes hold {held}; without them this job's {needed} fits")
    if card.others_are_guessed:
        oom["cause"] = f"others hold about {held}, counting this job's context; without them its {needed} fits"
        oom["caveats"] = ["the message names no process, so a library in this one, such as JAX, may hold that memory"]
    elif card.others < _THIN_SHARE * card.total:
        oom["caveats"] = ["the job fills nearly all of the card by itself, so without them it may only fail later"]
    return oom


def _fragmentation(card: _Card) -> OomRecord:
    cause = f"{format_bytes(card.idle)} is reserved but not live, and no free block of it is large enough"
    oom = OomRecord(verdict="fragmentation", cause=cause)
    if card.private_idle >= _PAGE_BYTES and card.needed > card.cap - card.private_idle:
        oom["cause"] = f"{format_bytes(card.private_idle)} sits idle in private pools, which the request cannot use"
        oom["obstacle"] = "private pools"
    if card.idle < _THIN_SHARE * card.cap:
        if card.idle < _WORTH_WINNING_BYTES:
            oom["obstacle"] = "thin margin"
        oom["caveats"] = [
            f"live is {card.live / card.cap:.0%} of the room, and another allocator wins "
            f"{format_bytes(card.idle)} at most, so the job may only fail later"
        ]
    return oom


def _capacity(card: _Card) -> OomRecord:
    oom = OomRecord(verdict="capacity")
    if card.requested > card.total:
        oom.update({"cause": "the request alone is larger than the card", "obstacle": "request"})
    elif card.live > card.total:
        oom["cause"] = (
            f"{format_bytes(card.live)} is live on a card of {format_bytes(card.total)}, so it had already "
            "spilled into system memory, as Windows and WSL allow"
        )
    elif (outside := card.outside or 0) > _MOST_CONTEXT_BYTES and (
        card.needed <= card.room + outside - _USUAL_CONTEXT_BYTES
    ):
        oom["cause"] = f"this process holds {format_bytes(outside)} outside PyTorch's allocator, which fills the card"
        oom["obstacle"] = "library"
    elif card.needed <= card.room:
        oom["cause"] = "live tensors fill the card, and its last few MiB cannot be handed out"
    return oom


def _remarks(card: _Card, oom: OomRecord) -> list[str]:
    """What else holds memory, where it is not the cause."""
    remarks = []
    if card.others and oom["verdict"] != "others":
        holder = "other processes or libraries" if card.others_are_guessed else "other processes"
        remarks.append(f"{holder} hold {format_bytes(card.others)} of the card")
    if card.outside and card.outside > _MOST_CONTEXT_BYTES and oom.get("obstacle") != "library":
        remarks.append(f"this process holds {format_bytes(card.outside)} outside PyTorch's allocator")
    if card.private_idle:
        idle = format_bytes(card.private_idle)
        remarks.append(f'the {idle} "allocated in private pools" is those pools\' free blocks, so it is not live')
    if oom["verdict"] != "budget" and card.allowed is not None and card.needed > card.allowed:
        remarks.append(f"the memory fraction allows only {format_bytes(card.allowed)}, so it must rise too")
    return remarks


def malloc_async(message: Message) -> OomRecord:
    text = message.text
    live, requested = size_in(text, "currently allocated #"), size_in(text, "requested #")
    total, free = size_in(text, "device limit #"), size_in(text, r"free \(according to cuda\) #")
    if live is None or requested is None or total is None or free is None:
        return {"verdict": "unknown", "cause": "the cudaMallocAsync backend ran out, and its message has no figures"}
    cap = min(size_in(text, r"memory fraction\) #") or total, total)
    oom = OomRecord(requested_bytes=requested, live_bytes=live, free_bytes=free)
    oom.update({"total_bytes": total, "card_bytes": total, "cap_bytes": cap})
    needed, unexplained = live + requested, total - free - live
    if cap < needed <= total:
        oom.update({"verdict": "budget", "obstacle": "memory fraction"})
    elif _has_room(requested, free, total):
        oom.update(_card_has_room(requested, free))
    elif needed > total:
        oom["verdict"] = "capacity"
    elif needed > total - _LEAST_CONTEXT_BYTES or unexplained <= _USUAL_CONTEXT_BYTES:
        oom.update({"verdict": "capacity", "cause": "live tensors, the request and the CUDA context exceed the card"})
        oom["card_bytes"] = oom["cap_bytes"] = live + free
    else:
        oom["verdict"] = "unknown"
        oom["cause"] = (
            f"{format_bytes(unexplained)} is neither live nor free, and the message does not say whether it is "
            "idle in cudaMallocAsync's pool or held by other processes"
        )
    return oom


def rejected(message: Message) -> OomRecord:
    """Under `throw_on_cudamalloc_oom`, which refuses a request without first emptying the cache."""
    cause = "the reserve and the request exceed the memory fraction, so the request was refused"
    requested = size_in(message.text, "requested size #")
    return oom_record(
        {"verdict": "budget", "cause": cause, "obstacle": "memory fraction", "requested_bytes": requested}
    )


def retried(message: Message) -> OomRecord:
    text = message.text
    return oom_record(
        {
            "verdict": "unknown",
            "cause": "the allocator warned that the card refused a request",
            "requested_bytes": size_in(text[:100], "trying to allocate #"),
            "total_bytes": _whole_number(text[:150], r"total(\d{1,15})\)"),
            "caveats": ["it empties its cache and tries again after this warning, so the job may have gone on"],
        }
    )


def _whole_number(text: str, spelling: str) -> int | None:
    match = pattern(spelling).search(text)
    return int(match[1]) if match else None


def memory_summary(message: Message) -> OomRecord | None:
    """The table of `torch.cuda.memory_summary()`."""
    text = message.text
    if not (count := _whole_number(text, r"^cuda ooms (\d{1,9})")):
        return None
    binary = re.sub(r"(?<=\d[kmgt])b", "ib", text)  # older releases write MB for MiB
    live, reserved = size_in(binary, "allocated memory #"), size_in(binary, "gpu reserved memory #")
    cause = f"this memory summary counts {count} OOM{'s' if count > 1 else ''}, and does not give the request"
    oom = oom_record({"verdict": "unknown", "cause": cause, "live_bytes": live, "reserved_bytes": reserved})
    if live is not None and reserved and live < 0.8 * reserved:
        oom["remarks"] = [
            f"{format_bytes(live)} is live of {format_bytes(reserved)} reserved, which points to fragmentation, "
            "unless tensors were freed between the OOM and the summary"
        ]
    return oom


def _ours(text: str) -> OomRecord:
    requested, cap = size_in(text, "tried to allocate #"), size_in(text, "a cap of #")
    live = size_in(text, "of which # is live")
    if requested is None or cap is None or live is None:
        return _incomplete(text, requested, None)
    oom = OomRecord(requested_bytes=requested, live_bytes=live, cap_bytes=cap, obstacle="trial")
    oom["verdict"] = "fragmentation" if live + requested <= cap else "budget"
    if oom["verdict"] == "budget":
        oom["cause"] = "live tensors and the request exceed the cap"
    oom["remarks"] = ["the message does not give the card's size; the trial's result.json does"]
    return oom
