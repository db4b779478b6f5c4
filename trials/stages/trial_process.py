"""One trial, seen from the parent: its stages in order. However they end, the trial gets a result."""

from __future__ import annotations

import time
from pathlib import Path

from ...devices.torch_build import release_of
from ..errors import BadInput
from ..records.files import SPEC, write_json, write_result
from ..records.fingerprint import versions
from ..records.result import Result, remarks_of
from ..records.spec import INTERRUPTED, TrialSpec
from .context import Context, Interrupted, Steps
from .follow_up import follow_up
from .measure import measure
from .other_answer import try_other_answer
from .other_side import try_other_side, try_uneven_routing


def _stages(context: Context) -> Steps[Result]:
    spec = context.spec
    context.clear_folder()
    write_json(context.folder / SPEC, spec.to_json())
    try:
        result = yield from measure(context)
        if not context.interrupted:
            result = yield from try_other_answer(context, result)
    except BadInput as error:  # the script's files cannot be protected here
        return write_result(context.folder, spec.first_fields() | {"status": "unsupported", "reason": str(error)})
    if not context.interrupted:
        yield from try_other_side(context, result)
    if not context.interrupted:
        yield from try_uneven_routing(context, result)
    if not context.interrupted:
        yield from follow_up(context, result, _stages)
    result.pop("guesses", None)
    result.pop("suspect", None)
    _note_other_allocator(context, result)
    known = remarks_of(result)
    news = [f"in the {stage}: {remark}" for stage, remark in context.remarks if remark not in known]
    result["notes"] = [*result.get("notes", ()), *news, *context.notes]
    return write_result(context.folder, result)


def _note_other_allocator(context: Context, result: Result) -> None:
    theirs, ours = result.get("versions", {}).get("torch"), versions().get("torch")
    if context.replayed_under_torch and theirs and ours and release_of(theirs) != release_of(ours):
        context.notes.append(f"replays used the allocator of alloclab's own torch {ours}, and the job's is {theirs}")


class TrialProcess:
    """Start and poll it from the main thread: a stage's process dies with the thread that started it.

    Trials that are given the same `uncapped_runs` share their dry runs and reruns.
    """

    def __init__(
        self,
        spec: TrialSpec,
        folder: Path,
        environment: dict[str, str] | None = None,
        *,
        one_of_many: bool = False,
        uncapped_runs: dict[str, Path | None] | None = None,
    ) -> None:
        shared = {} if uncapped_runs is None else uncapped_runs
        self._context = Context(spec, folder, environment or {}, one_of_many, shared)
        self._steps = _stages(self._context)
        self._result: Result | None = None
        self.poll()

    @property
    def phase(self) -> str:
        return self._context.phase

    @property
    def share(self) -> float:
        return self._context.share

    def poll(self) -> Result | None:
        if self._result is None:
            try:
                next(self._steps)
            except StopIteration as end:
                self._result = end.value
        return self._result

    def wait(self) -> Result:
        try:
            while (result := self.poll()) is None:
                time.sleep(0.02)
        except BaseException:
            self.interrupt()
            raise
        return result

    def interrupt(self) -> Result:
        while self._result is None:
            try:
                self._steps.throw(Interrupted())
            except StopIteration as end:
                self._result = end.value
            except Interrupted:  # the stages had already ended in an error of their own
                stopped = self._context.spec.first_fields() | {"status": "failed", "reason": INTERRUPTED}
                self._result = write_result(self._context.folder, stopped)
        return self._result
