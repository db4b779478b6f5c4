"""Measures one process: its device and allocator, its progress, and what it allocates."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..allocators import Allocator, Stats
from ..allocators.cupy_bridge import share_with_cupy
from ..devices import DeviceError
from ..devices.patching import Original, wrap
from ..devices.virtual import VirtualGPU
from ..traces.events import STEP_PHASE
from .capture import PROGRESS, Capture, Failure, Recording, Refusal
from .host_ram import HostRam, ranks_of_a_machine
from .in_rehearsal import comes_of_refusal, with_causes
from .recording.gpu import Recorder
from .settings import Settings
from .timing.account import Account
from .values.source_lines import users_line_of

_REPORT_EVERY_S = 2
_STEPS = 128  # samples of memory a phase, at most


class Measurement:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder, self.device = settings, folder, settings.device
        self.capture = Capture()
        self.allocator: Allocator | None = None
        self.gpu: VirtualGPU | None = None
        self.recorder: Any = None
        self.recording: Recording | None = None  # once measuring has ended
        self.kinds_at_the_end: Callable[[], dict[int, int]] = dict
        self.host_ram = HostRam(lambda: self.gpu.counters.pinned_bytes if self.gpu else 0, self._ours_bytes)
        self._reported_s = 0.0
        self._values: Any = None
        self.leapt_steps = 0
        self.account = Account()
        self.stop_following: Callable[[], None] = lambda: None
        self.is_typical: Callable[[], bool] = lambda: True  # whether steps run on batches that the job chose
        self._progress = (folder / PROGRESS).open("a", buffering=1)  # a script's processes share it
        self._step, self._measuring, self._ending = 0, False, False
        self._modes = contextlib.ExitStack()

    def limit_threads(self) -> None:
        import torch

        torch.set_num_threads(self.settings.threads or torch.get_num_threads())
        self.capture.figures["threads"] = torch.get_num_threads()

    def load_virtual_gpu(self) -> None:
        """Before torch is imported."""
        if self.device.kind == "virtual":
            # PyTorch compiles some kernels as it runs. A rehearsal would hold them back, and so compile them each time.
            os.environ["PYTORCH_KERNEL_CACHE_PATH"] = os.path.join(self.settings.cache_folder, "kernels")
            self.gpu = VirtualGPU(self.device, real_numbers=self.settings.real_numbers)

    def follow_values(self, *, foreign_code: bool) -> None:
        """`foreign_code` is for programs that may steer by the values of tensors."""
        if self.gpu and self.settings.real_numbers:
            from .values.real_numbers import RealNumbers

            self._modes.enter_context(RealNumbers())
        if foreign_code:
            self.watch_foreign_code()

    def watch_foreign_code(self) -> None:
        if self.gpu:
            from .values.host_values import host_values
            from .watching import watching

            self._modes.enter_context(watching(self.gpu, self.settings, self.capture, self.stats))
            if values := host_values():
                self._values, values.on_host_tensor = values, self.host_ram.note

    def _ours_bytes(self) -> int:
        """What a trial keeps in host RAM, and a real run would not."""
        on_the_card_bytes = self.stats().peak_live_bytes if self.gpu and self.settings.real_numbers else 0
        return on_the_card_bytes + (self._values.store.held_bytes if self._values else 0)

    def cards(self) -> list[Allocator]:
        """The allocator of each card that the process has reached."""
        return self.allocator.cards() if self.allocator else []

    def stats(self) -> Stats:
        """What all cards hold now, with the highest peaks."""
        each = [card.stats() for card in self.cards()] or [Stats(0, 0, 0, 0, 0)]
        live, peak_live, reserved, peak_reserved, _ = zip(*(vars(stats).values() for stats in each), strict=True)
        return Stats(sum(live), max(peak_live), sum(reserved), max(peak_reserved), None)

    def fullest(self) -> Allocator:
        """The allocator of the card that ran out, or else of the used one with least room. It stands for all."""

        def fullness(card: Allocator) -> tuple[int, bool, int]:
            oom = card.last_oom() if self.capture.ooms_raised else None
            peak_bytes = card.stats().peak_live_bytes
            return oom.live_bytes + oom.requested_bytes if oom else 0, peak_bytes > 0, peak_bytes - card.room.cap_bytes

        return cards[0] if len(cards := self.cards()) == 1 else max(cards, key=fullness)

    def begin_measuring(self, allocator: Allocator | None) -> None:
        """`allocator` has started and holds nothing yet. On the CPU there is none."""
        if allocator:
            self.allocator, self._allocations_before = allocator, allocator.stats().allocations or 0
            self.capture.figures.update(allocator=allocator.name, allocator_source=allocator.source(self.device))
            self._count_raised_ooms()
            if self.settings.cupy:
                share_with_cupy(allocator)
        is_plug_in = allocator and not type(allocator).__module__.startswith("alloclab.")
        if self.settings.trace or is_plug_in:  # whose addresses are always checked
            self._start_recording()
        self._measuring = True

    def _count_raised_ooms(self) -> None:
        """Python makes the error only if it gets out of PyTorch, which itself catches that of a workspace."""

        @wrap("torch:OutOfMemoryError.__init__")
        def count(initialize: Original, *args: object) -> None:
            self.capture.ooms_raised += 1
            initialize(*args)

    def _start_recording(self) -> None:
        if self.allocator and not self.allocator.records_events:
            self.capture.found("no_events", allocator=self.allocator.name)
        elif self.allocator:
            self.recorder = Recorder(self.allocator)
        else:
            from .recording.cpu import CpuRecorder

            self.recorder = CpuRecorder()

    @property
    def can_stop(self) -> bool:
        """Whether a signal's handler may call `end_measuring` now."""
        return not self._ending and not (isinstance(self.recorder, Recorder) and self.recorder.busy)

    def end_measuring(self) -> None:
        self._ending = True
        try:
            was_measuring, self._measuring = self._measuring, False
            if was_measuring:
                self._record_totals()
            with contextlib.suppress(RuntimeError):  # a mode cannot be left inside an operator, or from another thread
                self._modes.close()
            if was_measuring:
                self._conclude()
        finally:
            self._ending = False

    def _conclude(self) -> None:
        """For a process that reads its own capture. No signal interrupts it."""

    def _record_totals(self) -> None:
        figures, shown = self.capture.figures, 0
        if self.allocator:
            stats, shown = (fullest := self.fullest()).stats(), fullest.card()
            figures["cap_bytes"], self.capture.card_bytes = fullest.room.cap_bytes, fullest.room.card_bytes
            self.capture.others_bytes = fullest.device.others_bytes if self.gpu else 0
            figures.update(peak_live_bytes=stats.peak_live_bytes, peak_reserved_bytes=stats.peak_reserved_bytes)
            if stats.allocations is not None:
                figures["allocations"] = stats.allocations - self._allocations_before
            figures.update({key: value for key, value in fullest.details().items() if value is not None})
            self.note_last_oom()
            self._record_cards(shown)
        ranks = ranks_of_a_machine(figures.get("world_size", 1), self.gpu.cards if self.gpu else 1)
        figures["host_bytes"] = self.host_ram.of_a_machine(ranks)
        if ranks > 1:
            figures["machine_ranks"] = ranks
        if self.gpu:
            figures["launches"] = self.gpu.counters.launches
            self.capture.fallbacks = self.gpu.take_cudnn_fallbacks()
        if self.recorder:
            self.label(self.kinds_at_the_end())
            self.recording, self.recorder = self.recorder.finish(shown), None
            if self.recording is None:
                self.capture.found("too_many_events")

    def _record_cards(self, shown: int) -> None:
        """On a real card we made a context of our own, so only tensors show that the job used one."""
        peaks = {each.card(): each.stats().peak_live_bytes for each in self.cards()}
        used = sorted(card for card, peak in peaks.items() if peak or (self.gpu and self.gpu.has_context(card)))
        if len(used) > 1:
            self.capture.figures.update(card=shown, card_peaks={str(card): peaks[card] for card in used})
        self.capture.card = self._name_of(shown)
        self.capture.card_peaks = {self._name_of(card): peak for card, peak in peaks.items() if peak}

    def _name_of(self, card: int) -> str:
        """The same in all the processes that share it. A rank that is shown one virtual card has it to itself."""
        if not self.gpu:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            return "".join(listed[card:][:1]).strip() or str(card)
        if self.gpu.cards == 1 and self.capture.figures.get("world_size", 1) > 1:
            return f"of rank {self.capture.figures['rank']}"
        return str(self.gpu.number_of(card))

    def note_last_oom(self) -> None:
        if self.allocator and (oom := self.fullest().last_oom()):
            self.capture.last_oom = vars(oom)

    def label(self, kinds: dict[int, int]) -> None:
        """Says what blocks that are live now are for, as address -> index in KINDS."""
        if self.recorder and kinds:
            self.recorder.label(kinds)

    def report(self, phase: str, share: float = 0, stats: Stats | None = None) -> None:
        """Says how far the trial is, and samples its memory."""
        if self.recorder and phase != self.capture.phase:
            self.recorder.mark(phase)
        self.capture.phase, self._step = phase, int(share * _STEPS)
        sample: dict[str, Any] = {"phase": phase, "share": round(share, 4), "time_s": time.time()}
        if steps := self.capture.figures.get("steps"):
            sample["step"] = steps + self.leapt_steps
        self._reported_s = time.monotonic()
        if self.allocator and self._measuring:
            self.host_ram.sample()
            stats = self.fullest().stats()
        if stats:
            sample |= {key: getattr(stats, key) for key in ("live_bytes", "peak_live_bytes", "reserved_bytes")}
        self._progress.write(json.dumps(sample) + "\n")

    def show_progress(self) -> None:
        """`report`, cheap enough to call for every step."""
        if self._measuring and time.monotonic() > self._reported_s + _REPORT_EVERY_S:
            self.report(self.capture.phase)

    def leap_over(self, steps: int) -> None:
        """The step that is under way gets its number in the whole job."""
        self.leapt_steps += steps
        name, _, number = self.capture.phase.partition(" ")
        if name == STEP_PHASE and self.recorder:
            self.capture.phase = f"{STEP_PHASE} {int(number) + steps}"
            self.recorder.rename(self.capture.phase)

    def advance(self, phase: str, share: float) -> None:
        """`report`, cheap enough to call for every chunk."""
        if self._measuring and int(share * _STEPS) > self._step:
            self.report(phase, share)


def failure_of(error: BaseException) -> Failure:
    failure = Failure(type(error).__name__, str(error), users_line_of(error))
    if isinstance(error, DeviceError):
        error = Refusal("cannot_run", reason=str(error))
    if isinstance(error, Refusal):
        failure.refusal = error.finding
    ooms = [each for each in with_causes(error) if type(each).__name__ == "OutOfMemoryError"]  # torch's or CuPy's
    if ooms:
        failure.oom_text = str(ooms[0])
    if comes_of_refusal(error) or type(error).__module__ == "builtins":
        failure.of_refused_connection = comes_of_refusal(error)
    return failure
