"""What a trial runs. To add a workload, write a module here that defines `WORKLOAD`, and add its name to `NAMES`.

Each module must import without torch, since the parent imports it too.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..records.options import JobOptions, Options

if TYPE_CHECKING:
    from ...devices.torch_build import Build
    from ..keys import Keys
    from ..records.spec import TrialSpec
    from ..run import Run
    from ..worker.session import Session

GENERATING = ("inference", "transformers")  # those that run a model on a prompt
NAMES = (*GENERATING, "snapshot", "script")


class Leaner(NamedTuple):
    """Other settings, which should fit and leave the results as they are."""

    keys: list[str]  # to add to the trial's command
    host_bytes: int
    spec: TrialSpec  # of a run on the virtual GPU that would confirm them


@dataclass(frozen=True)
class Workload:
    """All that other code may ask of one."""

    options: type[Options]  # its own part of a spec
    resolve: Callable[[Keys, TrialSpec], TrialSpec]  # checks the config and fills in the options, in the parent
    run: Callable[[TrialSpec, Session], Run]  # does the work, in a worker

    is_recording: bool = False  # it replays a trace, so it has no context, and its one run shows the whole job
    torch_build: Callable[[Keys], Build | None] = lambda _: None  # that it runs under, if not alloclab's own
    leaner: Callable[[TrialSpec], Leaner | None] = lambda _: None  # after an OOM that no allocator cures
    # What stands for its options in a fingerprint. The flag says that only a plan depends on that.
    identity: Callable[[TrialSpec, bool], Any] = lambda spec, _: asdict(spec.options)

    @property
    def runs_a_job(self) -> bool:
        """A user's own program, which is rehearsed, may have ranks, and takes levers."""
        return issubclass(self.options, JobOptions)


def load(name: str) -> Workload:
    return importlib.import_module(f".{name}", __name__).WORKLOAD
