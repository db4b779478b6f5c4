"""The doubt about a convolutional job that nearly fills the card."""

from __future__ import annotations

from collections.abc import Iterable

from ....devices.units import format_bytes
from ...records.result import DoubtCode, Result

_SHARE_THAT_IS_NEAR = 0.9  # of the cap


def of_convolutions(operators: Iterable[str], result: Result) -> list[tuple[DoubtCode, str]]:
    """cuDNN takes its workspaces through PyTorch's allocator, on top of what is live and of what fragments."""
    cap_bytes, peak_bytes = result.get("cap_bytes"), result.get("peak_live_bytes", 0)
    if not cap_bytes or peak_bytes < _SHARE_THAT_IS_NEAR * cap_bytes:
        return []
    if not any("convolution" in name for name in operators):
        return []
    left = f"only {format_bytes(cap_bytes - peak_bytes)} is left at the peak"
    return [("cudnn_workspaces", f"{left}, and cuDNN's workspaces for convolutions were not counted")]
