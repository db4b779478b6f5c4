"""Words the doubts that come of guessed values and of the cycle collector, and drops those too small to matter."""

from __future__ import annotations

from collections import Counter

from ...devices.units import MIB, format_bytes
from ...trials.records.result import DoubtCode, Result
from ..values.host_values import HostValues
from ..values.source_lines import Site, shortened

_SHARE_THAT_MATTERS = 0.02  # of the peak
_LEAST_BYTES_THAT_MATTER = MIB
_MOST_OF_A_KIND = 3
_SHARE_THAT_IS_NEAR = 0.9  # of the cap


def _that_matter(sizes: Counter[Site], peak_bytes: int) -> list[tuple[Site, int]]:
    least_bytes = max(_SHARE_THAT_MATTERS * peak_bytes, _LEAST_BYTES_THAT_MATTER)
    return [(site, size_bytes) for site, size_bytes in sizes.most_common() if size_bytes >= least_bytes]


def of_guesses(values: HostValues, peak_bytes: int) -> list[tuple[DoubtCode, str]]:
    sizes = {shortened(site): size_bytes for site, size_bytes in _that_matter(values.bytes_at_stake, peak_bytes)}
    kinds = (
        (
            f"values that nobody computed decided the size of a tensor of up to {format_bytes(size_bytes)} at {line}"
            for line, size_bytes in sizes.items()
        ),
        (
            f"a compiled or Triton kernel computed nothing, and its result decided a size at {shortened(site)}"
            for site in list(values.sized_by_kernels)
        ),
        (
            f"routing at {shortened(site)} is too large to follow, so some experts or choices may never have run"
            for site in list(values.lost_routing)
        ),
    )
    codes = "guessed_size", "guessed_size", "lost_routing"
    return [
        (code, doubt)
        for code, kind in zip(codes, kinds, strict=True)
        for doubt in list(dict.fromkeys(kind))[:_MOST_OF_A_KIND]
    ]


def of_cycles(freed_bytes: Counter[Site], peak_bytes: int) -> list[tuple[DoubtCode, str]]:
    return [
        (
            "cycle_collector",
            f"Python's cycle collector freed {format_bytes(size_bytes)} of tensors at once, while at "
            f"{shortened(site)}, and in a real run it may come later and let more pile up",
        )
        for site, size_bytes in _that_matter(freed_bytes, peak_bytes)[:1]
    ]


def of_convolutions(operators: set[str], result: Result) -> list[tuple[DoubtCode, str]]:
    """cuDNN takes its workspaces through PyTorch's allocator, on top of what is live and of what fragments."""
    cap_bytes, peak_bytes = result.get("cap_bytes"), result.get("peak_live_bytes", 0)
    if not cap_bytes or peak_bytes < _SHARE_THAT_IS_NEAR * cap_bytes:
        return []
    if not any("convolution" in name for name in operators):
        return []
    left = f"only {format_bytes(cap_bytes - peak_bytes)} is left at the peak"
    return [("cudnn_workspaces", f"{left}, and cuDNN's workspaces for convolutions were not counted")]
