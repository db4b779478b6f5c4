"""A conclusion, the questions that others may ask of it, and its form in result.json."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, cast

from ...traces.oom_record import OomRecord
from ..findings.unseen import CaughtOom, FailedAfterShortening, StoppedEarly
from ..records.cure import Cure
from ..records.result import FORMAT_VERSION, Figures, Result, Status, Weight, without_unknowns

_HEADLINES = {"oom": "oom: does not fit", "unsupported": "unsupported", "timeout": "timeout", "failed": "failed"}


class Remark(NamedTuple):
    """A finding, once it is weighed and worded."""

    code: str
    weight: Weight
    sentence: str
    data: dict[str, Any]


def fits_words(first_steps: int | None, *, has_doubts: bool) -> str:
    steps = "" if first_steps is None else f" for the first {first_steps} steps"
    return f"fits{steps}, with doubts" if has_doubts else f"fits{steps}"


@dataclass(frozen=True)
class Conclusion:
    status: Status
    figures: Figures
    remarks: tuple[Remark, ...] = ()
    reason: str = ""
    oom: OomRecord | None = None

    @classmethod
    def of(cls, result: Result) -> Conclusion:
        """Of a stored result, as far as its status and doubts go. The oldest have doubts without codes."""
        sentences = result.get("doubts", [])
        of_message = [each for each in result.get("oom", {}).get("doubts", ()) if each not in sentences]
        doubts = zip_longest(result.get("doubt_codes", ()), sentences + of_message, fillvalue="")
        remarks = tuple(Remark(code, "doubt", sentence, {}) for code, sentence in doubts)
        return cls(result["status"], result, remarks, result.get("reason", ""), result.get("oom"))

    def to_result(self) -> Result:
        """What is not known is absent, never 0 or null."""
        result = Result(format_version=FORMAT_VERSION, status=self.status)
        if self.reason:
            result["reason"] = self.reason
        if self.oom:
            result["oom"] = self.oom
        result = cast(Result, {**result, **self.figures})
        if self.doubts:
            result["doubts"], result["doubt_codes"] = self.doubts, self.doubt_codes
        if self.sentences("inexact") or self.figures.get("device_kind") == "virtual":
            result["inexact"] = self.sentences("inexact")
        result["notes"] = self.sentences("note")
        result["findings"] = [
            {"code": each.code, "weight": each.weight, "data": without_unknowns(each.data)} for each in self.remarks
        ]
        return result

    def to_cure(self) -> Cure:
        """What a cure keeps of the run that tried it, beside its figures."""
        cure = Cure()
        if self.first_steps is not None:
            cure["steps"] = self.first_steps
        if self.open_doubts:
            cure["doubts"] = self.open_doubts
        return cure

    def sentences(self, weight: Weight) -> list[str]:
        return [each.sentence for each in self.remarks if each.weight == weight]

    @property
    def is_decided(self) -> bool:
        """Whether it says that the job fits, or that it does not."""
        return self.status in ("ok", "oom")

    @property
    def fits(self) -> bool:
        """Perhaps with doubts."""
        return self.status == "ok"

    @property
    def fits_as_given(self) -> bool:
        """A job that caught an OOM may have gone on with a smaller batch than it was given."""
        return self.fits and CaughtOom.code not in self.doubt_codes

    @property
    def doubts(self) -> list[str]:
        return self.sentences("doubt")

    @property
    def doubt_codes(self) -> list[str]:
        return [each.code for each in self.remarks if each.weight == "doubt"]

    @property
    def first_steps(self) -> int | None:
        """Those that ran with nothing left out before them, if later ones were."""
        if StoppedEarly.code not in self.doubt_codes or "steps" not in self.figures:
            return None
        return self.figures.get("shortened_at", self.figures["steps"])

    @property
    def open_doubts(self) -> list[str]:
        """All but those that "for the first N steps" says already."""
        said = StoppedEarly.code if self.first_steps is not None else None
        return [each.sentence for each in self.remarks if each.weight == "doubt" and each.code != said]

    @property
    def unsureness(self) -> int:
        """For choosing among trials: 0 without doubts, 1 if it was only stopped early, and otherwise 2."""
        return bool(self.doubts) + bool(self.open_doubts)

    @property
    def words(self) -> str:
        """For a job that fits."""
        return fits_words(None if self.open_doubts else self.first_steps, has_doubts=bool(self.open_doubts))

    @property
    def headline(self) -> str:
        if (vllm := self._about_vllm) and FailedAfterShortening.code not in self.doubt_codes:
            return f"{self.status}{', with doubts' if self.doubts else ''}: {vllm}"
        if self.status == "oom" and self.doubts:
            return "oom: does not fit, with doubts"
        if not self.fits:
            return _HEADLINES[self.status]
        if FailedAfterShortening.code in self.doubt_codes:
            return "ok, with doubts: the job failed after we shortened it"
        return "ok, with doubts: it may not fit" if self.open_doubts else f"ok: {self.words}"

    @property
    def _about_vllm(self) -> str | None:
        """Unless the rest of the job decides."""
        vllm = self.figures.get("vllm", {})
        if self.status == "oom" and vllm.get("starts") is False:
            return "vLLM does not start"
        if not (self.fits and vllm.get("starts")):
            return None
        if (tokens := self.figures.get("kv_cache_tokens")) is None:
            return "vLLM starts"
        requests = f"{tokens / vllm['context']:,.2f} requests of {vllm['context']:,} at once"
        return f"vLLM starts, with {tokens:,} tokens of KV: {requests}"

    @property
    def short_headline(self) -> str:
        """For a line of a sweep."""
        if not self.doubts:
            return self.status
        return f"ok, {self.first_steps} steps" if self.fits and not self.open_doubts else f"{self.status}, doubts"
