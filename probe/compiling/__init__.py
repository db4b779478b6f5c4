"""torch.compile, Triton and CUDA graphs in a trial. Each part waits until the job imports what it adapts."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...trials.worker.session import Session
    from ..hooks import Hooks


def install(hooks: Hooks) -> None:
    from .dynamo import hide_our_frames
    from .graphs import refuse_graphs
    from .kernels import kernels

    hide_our_frames()
    kernels.refuse = hooks.refuse
    refuse_graphs(hooks.session.spec, hooks.refuse)


def prepare_for_compile(session: Session) -> None:
    """For a workload of our own that compiles on the virtual GPU."""
    from .compilers import adapt_compilers

    assert session.gpu
    adapt_compilers(session.gpu, shapes_only=not session.spec.real_numbers)
