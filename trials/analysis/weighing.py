"""Puts the probe's findings into a result. Some matter only beside the job's peak or the room that is left."""

from __future__ import annotations

from collections.abc import Callable

from ...devices.units import MIB, format_bytes
from ...probe.capture import Capture
from ..listing import first_few
from ..records.result import Result, add_doubt
from .wording import DOUBTS, INEXACT, NOTES, worded

Lines = list[tuple[str, int]]  # source lines, each with a count or a size, largest first

_SHARE_THAT_MATTERS = 0.02  # of the peak
_SHARE_THAT_IS_NEAR = 0.9  # of the cap
_LINES_SHOWN, _MOST_OF_A_KIND = 4, 3
# Parts of the names of the operators whose workspaces are unknown.
_UNKNOWN_WORKSPACES = {
    "cuFFT": ("_fft_",),
    "cuSOLVER": ("linalg_", "cholesky", "geqrf", "ormqr", "triangular_solve"),
    "cuSPARSE": ("sparse_addmm", "sparse_mm", "sparse_matmul", "sampled_addmm"),
}
_NO_WORKSPACE = ("aten::linalg_vector_norm", "aten::linalg_cross", "aten::linalg__powsum")


def add_findings(capture: Capture, result: Result) -> None:
    scales = _Scales(capture, result)
    for finding in capture.findings:
        code = finding["code"]
        if code in NOTES:
            scales.note(worded(NOTES[code], finding))
        elif code in INEXACT:
            scales.inexact(worded(INEXACT[code], finding))
        elif code in DOUBTS:
            add_doubt(result, DOUBTS[code][0], worded(DOUBTS[code][1], finding))
        else:
            WEIGHED[code](scales, **{key: value for key, value in finding.items() if key != "code"})


def _listed(lines: Lines) -> str:
    return first_few([f"{line} ({count}x)" for line, count in lines], _LINES_SHOWN)


class _Scales:
    """A method for each finding that has to be weighed. It takes the finding's data."""

    def __init__(self, capture: Capture, result: Result) -> None:
        self._capture, self._result = capture, result
        self._peak_bytes = result.get("peak_live_bytes", 0)

    def note(self, text: str) -> None:
        if text not in self._result.setdefault("notes", []):
            self._result["notes"].append(text)

    def inexact(self, text: str) -> None:
        if text not in self._result.setdefault("inexact", []):
            self._result["inexact"].append(text)

    def _that_matter(self, lines: Lines) -> Lines:
        least_bytes = max(_SHARE_THAT_MATTERS * self._peak_bytes, MIB)
        largest = dict(reversed(lines))
        return sorted(
            ((line, size) for line, size in largest.items() if size >= least_bytes), key=lambda each: -each[1]
        )

    def read_backs(self, lines: Lines) -> None:
        self.inexact(f"values that nobody computed were read back as placeholders at {_listed(lines)}")

    def guessed_shapes(self, lines: Lines) -> None:
        self.inexact(f"a tensor's size depends on values that nobody computed, at {_listed(lines)}")

    def bytes_at_stake(self, lines: Lines) -> None:
        for line, size_bytes in self._that_matter(lines)[:_MOST_OF_A_KIND]:
            tensor = f"a tensor of up to {format_bytes(size_bytes)} at {line}"
            add_doubt(self._result, "guessed_size", f"values that nobody computed decided the size of {tensor}")

    def sized_by_kernels(self, lines: Lines) -> None:
        for line, _ in lines[:_MOST_OF_A_KIND]:
            text = f"a compiled or Triton kernel computed nothing, and its result decided a size at {line}"
            add_doubt(self._result, "guessed_size", text)

    def lost_routing(self, lines: Lines) -> None:
        for line, _ in lines[:_MOST_OF_A_KIND]:
            text = f"routing at {line} is too large to follow, so some experts or choices may never have run"
            add_doubt(self._result, "lost_routing", text)

    def cycles(self, lines: Lines) -> None:
        for line, size_bytes in self._that_matter(lines)[:1]:
            add_doubt(
                self._result,
                "cycle_collector",
                f"Python's cycle collector freed {format_bytes(size_bytes)} of tensors at once, while at {line}, and "
                "in a real run it may come later and let more pile up",
            )

    def operators(self, names: list[str], cudnn_answers: bool) -> None:
        self._result.setdefault("inexact", [])
        for library, marks in _UNKNOWN_WORKSPACES.items():
            if any(mark in name for mark in marks for name in names if name not in _NO_WORKSPACE):
                self.inexact(f"{library}'s workspaces are unknown, and counted as 0 bytes")
        if any(name.startswith("bitsandbytes::int8_") and "_mm" in name for name in names):
            self.inexact(INEXACT["no_outliers"])
        if not cudnn_answers and any("convolution" in name or "cudnn" in name for name in names):
            self._without_cudnns_workspaces()

    def _without_cudnns_workspaces(self) -> None:
        """cuDNN takes them through PyTorch's allocator, on top of what is live and of what fragments."""
        self.inexact("cuDNN's workspaces are unknown, and counted as 0 bytes: it tells them in torch 2.8 to 2.16")
        cap_bytes = self._result.get("cap_bytes")
        if cap_bytes and self._peak_bytes >= _SHARE_THAT_IS_NEAR * cap_bytes and not self._capture.failure:
            left = f"only {format_bytes(cap_bytes - self._peak_bytes)} is left at the peak"
            add_doubt(self._result, "cudnn_workspaces", f"{left}, and cuDNN's workspaces were not counted")

    def fft_plans(self, plans: int, size_bytes: int) -> None:
        spare_bytes = self._result.get("cap_bytes", 0) - self._peak_bytes
        if size_bytes > spare_bytes and not self._capture.failure:
            kept = f"cuFFT keeps {plans:,} plan{'s' * (plans != 1)} and takes a work area, which were not counted"
            room = f"they may take up to {format_bytes(size_bytes)}, and {format_bytes(spare_bytes)} is spare"
            add_doubt(self._result, "fft_plans", f"{kept}: {room}")

    def nccl(self, size_bytes: int, kept_bytes: int) -> None:
        """`kept_bytes` is what a pool that already held tensors could not give up."""
        result, estimate = self._result, format_bytes(size_bytes)
        result["outside_allocator_bytes"] = result.get("outside_allocator_bytes", 0) + size_bytes
        self.inexact(f"NCCL's memory was estimated at {estimate}, outside the allocator")
        if "cap_bytes" not in result:
            return
        spare_bytes = result["cap_bytes"] - kept_bytes - self._peak_bytes
        if spare_bytes < 0:
            text = (
                f"NCCL connected after the allocator had taken its room, and needs {format_bytes(-spare_bytes)} of it"
            )
            add_doubt(result, "nccl_buffers", text)
        elif spare_bytes < size_bytes and not self._capture.last_oom:
            add_doubt(
                result,
                "nccl_buffers",
                f"only {format_bytes(spare_bytes)} is spare, and NCCL's buffers depend on how the cards are connected: "
                f"they may take more than the estimated {estimate}",
            )

    def other_ranks(self, sign: str, size_bytes: int, line: str, collective: str) -> None:
        """`size_bytes` is the most that one of them may hold beyond this one."""
        if size_bytes <= self._result.get("cap_bytes", 0) - self._peak_bytes or self._capture.failure:
            return
        signs = {
            "large_root": f"a rank that did not run is the root of a large {collective} at {line}, so it",
            "uneven_shares": f"ranks have uneven shares of an {collective} at {line}, so one that did not run",
        }
        text = (
            f"{signs[sign]} may hold up to {format_bytes(size_bytes)} more, for which there is no room: try other rank="
        )
        add_doubt(self._result, "ranks_differ", text)

    def managed_memory(self, size_bytes: int, room_bytes: int) -> None:
        """It cannot run out on the card, so it is no part of the verdict."""
        self._result["managed_bytes"] = size_bytes
        spare_bytes = room_bytes - self._result.get("peak_reserved_bytes", 0)
        held = f"the job also held {format_bytes(size_bytes)} of managed memory, as paged optimizers do"
        if size_bytes <= spare_bytes:
            self.note(f"{held}. It is outside the allocator and its peaks, and the card has room for it too")
        else:
            add_doubt(
                self._result,
                "managed_memory",
                f"{held}, and the card has room for {format_bytes(max(spare_bytes, 0))} of it. Linux's driver pages "
                "the rest to host RAM, which slows every step; Windows and WSL do not",
            )


WEIGHED: dict[str, Callable[..., None]] = {
    name: method for name, method in vars(_Scales).items() if name[0] != "_" and name not in ("note", "inexact")
}
