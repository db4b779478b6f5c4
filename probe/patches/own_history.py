"""Answers a script's calls for its memory history, which would otherwise disturb the trial's."""

from __future__ import annotations

import io
import pickle
import subprocess
from typing import Any

import torch

from ...devices.patching import Original, wrap
from ..measurement import Measurement
from ..recording.gpu import Recorder


def _snapshot_of(measurement: Measurement) -> Any:
    """alloclab's own Python makes it, from the events so far."""
    assert measurement.allocator
    measurement.recorder.so_far(measurement.fullest().card()).write(recording := io.BytesIO())
    command = [measurement.settings.own_python, "-E", "-P", "-m", "alloclab.trials.analysis.as_snapshot"]
    command += [measurement.allocator.name, str(measurement.allocator.room.cap_bytes)]
    return pickle.loads(subprocess.check_output(command, input=recording.getvalue()))


def answer_snapshot_calls(measurement: Measurement) -> None:
    """Its snapshots are made from our trace. They may come before CUDA has started."""

    def is_recording() -> bool:
        torch.cuda.init()
        return isinstance(measurement.recorder, Recorder)

    @wrap("torch.cuda.memory:_record_memory_history")
    def keep_no_history(record: Original, *args: Any, **kwargs: Any) -> Any:
        return None if is_recording() else record(*args, **kwargs)

    @wrap("torch.cuda.memory:_snapshot")
    def answer(snapshot: Original, *args: Any, **kwargs: Any) -> Any:
        return _snapshot_of(measurement) if is_recording() else snapshot(*args, **kwargs)
