"""How much host RAM this process may take."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_host_bytes() -> int:
    """Free RAM, or what the limits of this process's cgroups leave if that is less, as in a container or Slurm."""
    return min([psutil.virtual_memory().available, *(limit - held for limit, held in _cgroups())])


def total_host_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit of each, and what it holds."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # version 2
            root, limit_file, held = _GROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file, held = _GROUPS / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / each for each in (own, *own.parents)):  # Slurm sets the limit on the job, not its task
            try:
                limit = int((group / limit_file).read_text())
                usage = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            yield limit, sum(int(usage.get(kind, 0)) for kind in held)  # cached files make way
