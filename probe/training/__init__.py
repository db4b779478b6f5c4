"""Watches a job's training loop: counts its steps, and tells its tensors apart."""

from ...traces.kinds import STEP_PHASE
from ...trials.worker.peak import report_growth
from ..hooks import Hooks
from ..timing import step_time
from . import backward_lines
from .census import Census
from .steps import StepCounter

_STEPS_MARKED = 64  # each mark costs a little time, and a peak nearly always comes sooner
_STEPS_SEARCHED = 2  # models and optimizers exist by then


def install(hooks: Hooks) -> None:
    session, counter, census = hooks.session, StepCounter(hooks), Census()
    step_time.install(hooks, counter)
    if not session.spec.trace:
        return
    if session.gpu:
        backward_lines.charge_operators()
        backward_lines.charge_functions()

    def before_step(number: int) -> None:
        if number <= _STEPS_MARKED and session.recorder:
            if number <= _STEPS_SEARCHED:
                census.search()
            session.begin_phase(f"optimizer step {number}", census.kinds())

    def after_step(number: int) -> None:
        if number <= _STEPS_MARKED and session.recorder:
            session.begin_phase(f"{STEP_PHASE} {number + 1}", census.kinds())

    def kinds_at_the_end() -> dict[int, int]:
        census.search()
        return census.kinds()

    def at_end() -> None:
        if session.trace is not None:
            report_growth(session.trace, session.result, was_stopped=counter.stopped_the_job)

    counter.before_each.append(before_step)
    counter.after_each.append(after_step)
    session.kinds_at_the_end = kinds_at_the_end
    hooks.at_end.append(at_end)
