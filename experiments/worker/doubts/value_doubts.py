"""Words the doubts that come of guessed values and of the cycle collector, and drops those too small to matter."""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Collection, Iterator

from ....devices.kernel_values import HostValuesBesideKernels
from ....devices.source_lines import Site, is_users, shortened
from ....devices.units import MIB, format_bytes
from ...records.result import DoubtCode
from .program import Program
from .steering import Steering

_SHARE_THAT_MATTERS = 0.02  # of the peak
_LEAST_BYTES_THAT_MATTER = MIB
_MOST_OF_A_KIND = 3


def _that_matter(sizes: Counter[Site], peak_bytes: int) -> list[tuple[Site, int]]:
    least_bytes = max(_SHARE_THAT_MATTERS * peak_bytes, _LEAST_BYTES_THAT_MATTER)
    return [(site, size_bytes) for site, size_bytes in sizes.most_common() if size_bytes >= least_bytes]


def _users_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})  # asking a lazy module for an attribute would load it
        file = names.get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file, names):
            yield file


def _is_jump(site: Site) -> bool:
    return dis.opname[site.code.co_code[site.offset]].startswith(("POP_JUMP", "JUMP_IF", "TO_BOOL"))


def _steered(reads: Collection[Site]) -> Iterator[str]:
    if not reads:
        return
    program = Program({site.file for site in reads}.union(_users_files()))
    steering = Steering(program)
    for site in reads:
        node = program.node_at(site)
        if node is None and _is_jump(site):
            what, line = "a branch", str(site)
        elif node and (decision := steering.decided_by(node)):
            what, line = decision.what, program.line_of(decision.node)
        else:
            continue
        origin = "" if line == str(site) else f", read at {shortened(site)},"
        yield f"a value that nobody computed{origin} decided {what} at {shortened(line)}"


def of_guesses(values: HostValuesBesideKernels, peak_bytes: int) -> list[tuple[DoubtCode, str]]:
    sizes = {shortened(site): size_bytes for site, size_bytes in _that_matter(values.bytes_at_stake, peak_bytes)}
    kinds = (
        _steered(list(values.guesses_read)),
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
    codes = "guessed_branch", "guessed_size", "guessed_size", "lost_routing"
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
