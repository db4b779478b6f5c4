"""Memory that the allocator's figures leave out. It is a doubt where the card has no room for its upper estimate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...devices.units import format_bytes
from ..records.result import Status, Weight
from .base import Doubt, Finding, Inexact, Note, Room

_SHARE_THAT_IS_NEAR = 0.9  # of the cap
_SHARE_THAT_IS_TOO_NEAR = 0.97
# Parts of the names of the operators whose workspaces are unknown.
_UNKNOWN_WORKSPACES = {
    "cuFFT": ("_fft_",),
    "cuSOLVER": ("linalg_", "cholesky", "geqrf", "ormqr", "triangular_solve"),
    "cuSPARSE": ("sparse_addmm", "sparse_mm", "sparse_matmul", "sampled_addmm"),
}
_NO_WORKSPACE = ("aten::linalg_vector_norm", "aten::linalg_cross", "aten::linalg__powsum")


def _lacks_cudnns_workspaces(names: list[str], cudnn_answers: bool) -> bool:
    return not cudnn_answers and any("convolution" in name or "cudnn" in name for name in names)


class _NeedsRoom(Doubt, abstract=True):
    size_bytes: int
    spare_bytes: int

    @classmethod
    def read(cls, room: Room, *_: Any, **data: Any) -> Iterator[Finding]:
        if room.cap_bytes and not room.has_failed:
            yield cls(spare_bytes=room.spare_bytes, **data)

    def weigh(self, status: Status) -> Weight | None:
        return "doubt" if self.size_bytes > self.spare_bytes else None


class UnknownWorkspaces(Inexact, reads="operators"):
    """The job used cuFFT, cuSOLVER or cuSPARSE, whose workspaces the virtual GPU does not know."""

    library: str
    says = "{library}'s workspaces are unknown, and counted as 0 bytes"

    @classmethod
    def read(cls, room: Room, names: list[str], cudnn_answers: bool) -> Iterator[Finding]:
        for library, marks in _UNKNOWN_WORKSPACES.items():
            if any(mark in name for mark in marks for name in names if name not in _NO_WORKSPACE):
                yield cls(library)


class Workspace(_NeedsRoom):
    """An operator takes [scratch memory](../design/trust.md#workspaces-that-are-not-counted) on a card that the virtual
    GPU does not count, and too little is left for an upper estimate of it. Leave that much room."""

    operator: str
    says = (
        "on a card, {operator} takes a workspace that was not counted: it may be up to {size_bytes:bytes}, and "
        "{spare_bytes:bytes} is spare"
    )


class UnevenExperts(_NeedsRoom):
    """With shapes only, our runtime gives each expert as many tokens. Too little is left for a router that sends a
    whole chunk to one. Lower `chunk`, or keep less on the card."""

    says = (
        "if all of a chunk's tokens pick one expert, that takes up to {size_bytes:bytes} more, and "
        "{spare_bytes:bytes} is spare"
    )


class CudnnUnknown(Inexact, reads="operators"):
    """The job has convolutions, and under its release of torch cuDNN does not tell its workspaces."""

    says = "cuDNN's workspaces are unknown, and counted as 0 bytes: it tells them in torch 2.8 to 2.16"

    @classmethod
    def read(cls, room: Room, names: list[str], cudnn_answers: bool) -> Iterator[Finding]:
        if _lacks_cudnns_workspaces(names, cudnn_answers):
            yield cls()


class CudnnWorkspaces(Doubt, reads="operators"):
    """cuDNN's workspaces are unknown, and live memory came within 10% of the cap. cuDNN takes them through PyTorch's
    allocator, on top of what is live. Leave more room, or use a torch from 2.8 on."""

    spare_bytes: int
    says = "only {spare_bytes:bytes} is left at the peak, and cuDNN's workspaces were not counted"

    @classmethod
    def read(cls, room: Room, names: list[str], cudnn_answers: bool) -> Iterator[Finding]:
        is_near = room.cap_bytes and room.peak_live_bytes >= _SHARE_THAT_IS_NEAR * room.cap_bytes
        if is_near and not room.has_failed and _lacks_cudnns_workspaces(names, cudnn_answers):
            yield cls(room.spare_bytes)


class CudnnGradients(Doubt, reads="operators"):
    """The job trains convolutions, and live memory came within 3% of the cap. A card may take
    [slightly larger workspaces](../design/trust.md#cudnns-workspaces), which leave other gaps. Leave more room."""

    spare_bytes: int
    says = "only {spare_bytes:bytes} is left at the peak, and on a card the convolutions' gradients may need more"

    @classmethod
    def read(cls, room: Room, names: list[str], cudnn_answers: bool) -> Iterator[Finding]:
        is_near = room.cap_bytes and room.peak_live_bytes >= _SHARE_THAT_IS_TOO_NEAR * room.cap_bytes
        if is_near and not room.has_failed and cudnn_answers and "aten::convolution_backward" in names:
            yield cls(room.spare_bytes)


class SmallerWorkspace(Note):
    """A workspace of cuDNN's did not fit, and PyTorch fell back to another engine, as it does on a card."""

    requested_bytes: int
    line: str

    def sentence(self) -> str:
        request = format_bytes(self.requested_bytes) + (f" at {self.line}" if self.line else "")
        return (
            f"a workspace of {request} did not fit, so PyTorch took one of cuDNN's other engines, which may be slower"
        )


class FftPlans(_NeedsRoom):
    """Too little is left for the plans that cuFFT keeps. Lower `cufft_plan_cache.max_size`, or pad to a few lengths."""

    plans: int

    def sentence(self) -> str:
        kept = f"cuFFT keeps {self.plans:,} plan{'s' * (self.plans != 1)} and takes a work area, which were not counted"
        room = f"they may take up to {format_bytes(self.size_bytes)}, and {format_bytes(self.spare_bytes)} is spare"
        return f"{kept}: {room}"


class NcclEstimate(Inexact, reads="nccl"):
    """[NCCL's memory](../guides/distributed.md) is an estimate. It is taken off the cap."""

    size_bytes: int
    says = "NCCL's memory was estimated at {size_bytes:bytes}, outside the allocator"

    @classmethod
    def read(cls, room: Room, size_bytes: int, kept_bytes: int) -> Iterator[Finding]:
        yield cls(size_bytes)


class NcclBuffers(_NeedsRoom, reads="nccl"):
    """Less is spare than NCCL's estimate, and a real machine's NCCL may take twice that. Leave more room."""

    @classmethod
    def read(cls, room: Room, size_bytes: int, kept_bytes: int) -> Iterator[Finding]:
        """`kept_bytes` is what a pool that already held tensors could not give up."""
        spare_bytes = room.spare_bytes - kept_bytes
        if room.cap_bytes and (spare_bytes < 0 or not room.had_oom):
            yield cls(size_bytes, spare_bytes)

    def sentence(self) -> str:
        spare = format_bytes(abs(self.spare_bytes))
        if self.spare_bytes < 0:
            return f"NCCL connected after the allocator had taken its room, and needs {spare} of it"
        return (
            f"only {spare} is spare, and NCCL's buffers depend on how the cards are connected: they may take more "
            f"than the estimated {format_bytes(self.size_bytes)}"
        )


class OtherRanks(_NeedsRoom, code="ranks_differ"):
    """A collective shows that a rank which did not run holds more than is spare. Sweep `rank`."""

    sign: str
    line: str
    collective: str

    def sentence(self) -> str:
        where = f"{self.collective} at {self.line}"
        sign = {
            "large_root": f"a rank that did not run is the root of a large {where}, so it",
            "uneven_shares": f"ranks have uneven shares of an {where}, so one that did not run",
        }[self.sign]
        more = format_bytes(self.size_bytes)
        return f"{sign} may hold up to {more} more, for which there is no room: try other rank="


class OtherContexts(Note):
    """Every rank of a machine puts a context or tensors on another rank's card, usually card 0. That is
    counted, from the job's start. Call `torch.cuda.set_device` first, and load checkpoints on the host."""

    size_bytes: int
    says = (
        "the other ranks hold {size_bytes:bytes} of a rank's card, which was counted: each has a context there, and "
        "any tensors that it put there. Have each call torch.cuda.set_device first, and keep to its own card"
    )


class ProcessesTogether(Doubt):
    """Processes that use one card at the same time are each measured alone, and their peaks together exceed the
    budget. Check whether they really peak at once."""

    size_bytes: int
    says = "processes that ran at once were each measured alone, and together may need {size_bytes:bytes}"


class ManagedMemory(_NeedsRoom):
    """The job holds managed memory, as bitsandbytes' paged optimizers do. That cannot run out on the card. If the card
    has room for it this is a note, and if not, the job is slow or fails, depending on the system."""

    @classmethod
    def read(cls, room: Room, size_bytes: int, room_bytes: int) -> Iterator[Finding]:
        yield cls(size_bytes, max(room_bytes - room.peak_reserved_bytes, 0))

    def weigh(self, status: Status) -> Weight:
        return super().weigh(status) or "note"

    def sentence(self) -> str:
        held = f"the job also held {format_bytes(self.size_bytes)} of managed memory, as paged optimizers do"
        if self.size_bytes <= self.spare_bytes:
            return f"{held}. It is outside the allocator and its peaks, and the card has room for it too"
        return (
            f"{held}, and the card has room for {format_bytes(self.spare_bytes)} of it. Linux's driver pages the rest "
            "to host RAM, which slows every step; Windows and WSL do not"
        )


class HostNearlyFull(Doubt):
    """The job's RAM is estimated at over 85% of `host_memory`, or leaves under 1 GiB for each rank. The estimate
    leaves out the operating system, NVIDIA's driver and the kernels that CUDA loads."""

    host_bytes: int
    limit_bytes: int
    says = "a machine needs an estimated {host_bytes:bytes} of its {limit_bytes:bytes} of RAM, which may be too near"
