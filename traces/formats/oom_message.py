"""Finds the OOM messages in a log, and gives each a verdict. docs/guides/explain.md lists the wordings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..oom_record import ExpandableSegments, OomRecord, oom_record
from .log_text import TRACEBACK, Message, pattern, squeezed, squeezed_phrase
from .programs import CIRCUMSTANCES, WORDINGS, Circumstance, Wording
from .request_line import RequestLines

_MOST_OF_A_WORDING = 1000  # the last so many are read
_MOST_BEFORE_PROGRESS = 20_000  # squeezed characters between a message and the sign that the job went on
_PROGRESS = r"(step|iter|iteration|epoch|loss) =? \d"
# What a launcher raises once a process of the job has failed.
_LAUNCHER_ERRORS = ("ChildFailedError", "CalledProcessError", "ProcessRaisedException", "ProcessExitedException")
_HINT, _VAGUE, _PLAIN, _TELLING = range(4)  # how much a message says
_WITH_OWN_CURE = {wording.obstacle for wording in WORDINGS if not (wording.is_hint or wording.is_vague)}
_FAULTS = {
    "an index assertion failed in a kernel": ("srcIndex < srcSelectDimSize", 'index out of bounds"` failed'),
    "an assertion failed in a kernel": (",0] Assertion", "device-side assert triggered", "cudaErrorAssert"),
    "a kernel made an illegal memory access": ("illegal memory access", "ErrorIllegalAddress", "misaligned address"),
    "a kernel crashed": ("unspecified launch failure", "illegal instruction was encountered"),
}


@dataclass(frozen=True)
class _Found:
    message: Message
    oom: OomRecord
    weight: int


def diagnose_messages(text: str) -> list[OomRecord]:
    """One for each distinct message, in the order of their last appearance. The last is the one that decides."""
    log = squeezed(text)
    found = _deciding(sorted(_read(log), key=lambda each: each.message.start))
    last_of_each = {repr(each.oom): each for each in found}
    distinct = sorted(last_of_each.values(), key=lambda each: each.message.start)
    setting = _expandable_segments(log) if distinct else None
    lines = RequestLines(text if distinct else "")
    for each in distinct:
        each.oom.setdefault("remarks", [])
        if line := lines.of(each.message):
            each.oom["requested_at"] = line
        if setting and each.oom["verdict"] == "fragmentation":
            each.oom.setdefault("expandable_segments", setting)
        if _resumption(each.message):
            each.oom["survived"] = True
        _add_circumstance(each.oom, each.message)
    return [each.oom for each in distinct]


def last_error(text: str) -> str | None:
    """The last line that reads like a Python exception's. A launcher's counts only if the job has none."""
    end, launchers = len(text), None
    for _ in range(_MOST_OF_A_WORDING):
        if (name := max(text.rfind("Error: ", 0, end), text.rfind("Exception: ", 0, end))) < 0:
            break
        name_start = re.split(r"[^\w.]", text[max(name - 80, 0) : name])[-1]
        line, end = name_start + text[name : name + 200].partition("\n")[0].rstrip(), name
        if not _is_a_launchers(line):
            return line
        launchers = launchers or line
    return launchers


def _is_a_launchers(error: str) -> bool:
    return error.partition(":")[0].endswith(_LAUNCHER_ERRORS)


def error_after_survival(text: str) -> str | None:
    """The job's own last error, if it was raised after the job had printed its last OOM and gone on."""
    log, error = squeezed(text), last_error(text)
    last = max((each.message for each in _read(log)), key=lambda message: message.start)
    if not error or _is_a_launchers(error) or last.traceback or not (resumed := _resumption(last)):
        return None
    return error if log.rfind(squeezed(error)) > log.find(TRACEBACK, resumed) > 0 else None


def kernel_fault(text: str) -> str | None:
    """In words, the fault in this log that makes later calls fail as if memory had run out."""
    return _fault(squeezed(text))


def _fault(log: str) -> str | None:
    for fault, phrases in _FAULTS.items():
        if any(squeezed_phrase(phrase) in log for phrase in phrases):
            return fault
    return None


def _places(log: str, phrase: str) -> Iterator[Message]:
    """Where the phrase stands, last first."""
    mark, stop = squeezed_phrase(phrase), len(log)
    for _ in range(_MOST_OF_A_WORDING):
        if (start := log.rfind(mark, 0, stop)) < 0:
            return
        yield Message(log, start, stop)
        stop = start


def _read(log: str) -> Iterator[_Found]:
    has_fault = _fault(log) is not None
    for wording in WORDINGS:
        for phrase in () if wording.follows_faults and has_fault else wording.phrases:
            for message in _places(log, phrase):
                if pattern(wording.followed_by).match(message.text) and (figures := wording.read(message)) is not None:
                    oom = _said_by(wording) | figures
                    yield _Found(message, oom, _weight(wording, oom))


def _said_by(wording: Wording) -> OomRecord:
    caveats = wording.caveat and [wording.caveat]
    fields = {"verdict": wording.verdict, "obstacle": wording.obstacle, "cause": wording.cause, "caveats": caveats}
    fields["backend"] = wording.backend
    return oom_record({key: value or None for key, value in fields.items()})


def _weight(wording: Wording, oom: OomRecord) -> int:
    if wording.is_hint or wording.is_vague:
        return _HINT if wording.is_hint else _VAGUE
    return _TELLING if "requested_bytes" in oom or oom["verdict"] != "unknown" else _PLAIN


def _deciding(found: list[_Found]) -> list[_Found]:
    """Those that say most, since a failure is often told several times. If the job survived them, what came later."""
    if not found:
        return []
    most = max(each.weight for each in found)
    chosen = [each for each in found if each.weight == most]
    resumed = _resumption(chosen[-1].message)
    if most == _VAGUE:  # one is enough, and one that shows its cause is preferred
        chosen = sorted(chosen, key=lambda each: (each.oom["verdict"] != "unknown", "requested_bytes" in each.oom))[-1:]
    return chosen + _deciding([each for each in found if resumed and each.message.start > resumed])


def _resumption(message: Message) -> int | None:
    """Where the job reports progress after this message, and before its next traceback."""
    after = message.log[message.start : min(message.stop, message.start + _MOST_BEFORE_PROGRESS)]
    progress = pattern(_PROGRESS).search(after.partition(TRACEBACK)[0])
    return message.start + progress.start() if progress else None


def _shows(circumstance: Circumstance, message: Message) -> bool:
    searches = (
        (circumstance.in_traceback, message.traceback),
        (circumstance.in_last_frame, message.last_frame),
        (circumstance.in_message, message.text),
    )
    return any(spelling and pattern(spelling).search(text) for spelling, text in searches)


def _add_circumstance(oom: OomRecord, message: Message) -> None:
    if oom.get("obstacle") in _WITH_OWN_CURE:
        return
    for circumstance in CIRCUMSTANCES:
        if circumstance.applies(oom) and _shows(circumstance, message):
            oom["obstacle"] = circumstance.obstacle
            if circumstance.cause:
                oom["circumstance"] = circumstance.cause
            if circumstance.caveat:
                oom["caveats"] = [circumstance.caveat, *oom.get("caveats", ())]
            return


def _expandable_segments(log: str) -> ExpandableSegments | None:
    """What the log shows of that setting, apart from the suggestion to try it that ends PyTorch's message."""
    on_windows = "libsite-packages" in log  # lib\site-packages
    if on_windows or squeezed_phrase("expandable_segments not supported") in log:
        return "unsupported"
    for message in _places(log, "expandable_segments:"):
        is_suggested = pattern("(try|consider) setting").search(message.before(50))
        if re.match("expandablesegments(true|memorymappingfailed)", message.text) and not is_suggested:
            return "on"
    return None
