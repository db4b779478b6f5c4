"""One trial, seen from the parent: its stages in order. However they end, the trial gets a result."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from ..devices.torch_build import release_of
from .conclusion import Conclusion, conclude, is_decided, was_unlucky
from .conclusion.rules import why_not_whole
from .cures.search import find_cures
from .cures.vllm import advice_for_vllm
from .errors import BadInput
from .findings.replayed import OtherTorch
from .records.files import REPLAY, SPEC, write_json, write_result
from .records.fingerprint import versions
from .records.result import Result
from .records.spec import TrialSpec
from .run import STOPPED_BY_USER, Ending, How, Purpose, Run
from .stages.context import Context, Interrupted, SharedRuns, Steps
from .stages.measure import measure
from .stages.placeholders import try_other_answer, try_other_side, try_worst_routing
from .stages.replay import replay
from .stages.uncapped import run_uncapped


def _trial(context: Context) -> Steps[Conclusion]:
    context.clear_folder()
    write_json(context.folder / SPEC, context.spec.to_json())
    try:
        runs = yield from _stages(context)
    except BadInput as error:  # the script's files cannot be protected here
        runs = [Run(Ending(How.REFUSED, str(error)), context.spec.first_figures())]
    return _end(context, runs)


def _end(context: Context, runs: list[Run]) -> Conclusion:
    conclusion = conclude(context.spec, runs)
    write_result(context.folder, conclusion.to_result())
    context.log(f"concluded: {conclusion.headline}" + "".join(f" [{code}]" for code in conclusion.doubt_codes))
    return conclusion


def _stages(context: Context) -> Steps[list[Run]]:
    earlier, measured, unlucky = [], (yield from measure(context)), context
    if was_unlucky(measured) and not context.interrupted:
        context.log("the job did not get through on its worst batch or draw, and gets its own")
        context = context.of(context.spec.with_job(worst_luck=False))
        earlier, measured = [measured], (yield from measure(context, Purpose.USUAL_LUCK))
        write_json(context.folder / SPEC, unlucky.spec.to_json())
    if not context.interrupted and (retry := (yield from try_other_answer(context, measured))):
        spec, again = retry  # the later stages give the job those answers too
        context, earlier, measured = context.of(spec), [*earlier, measured], again
    later = []
    if is_decided(measured):
        for stage in (try_other_side, try_worst_routing):
            if not context.interrupted and (run := (yield from stage(context, measured))):
                later.append(run)
        if context.spec.job and not context.spec.job.worst_luck:  # a cure has to hold with the worst luck
            context = context.of(context.spec.with_job(worst_luck=True))
        if not context.interrupted and not context.spec.kind.is_recording:
            later += yield from _needs_and_cures(context, measured)
    theirs, ours = measured.figures.get("versions", {}).get("torch"), versions().get("torch")
    if context.progress.replayed_under_torch and theirs and ours and release_of(theirs) != release_of(ours):
        measured = measured.with_findings(OtherTorch(ours, theirs))
    return [*earlier, measured, *later]


def _needs_and_cures(context: Context, measured: Run) -> Steps[list[Run]]:
    """After an OOM, only an uncapped run shows the whole job."""
    spec, oom, runs, whole = context.spec, measured.ending.oom, [], measured
    if "vllm" in measured.figures:
        return [advice_for_vllm(measured)] if oom else []
    if oom:
        if not (spec.min_budget or spec.rerun_uncapped):
            return runs
        runs.append(whole := (yield from run_uncapped(context)))
        if why := why_not_whole(measured, whole):
            context.log(why.sentence())
            return runs
    if not whole.trace:
        return runs
    if spec.min_budget:
        allocator, folder = spec.allocator_of(measured.figures), context.folder / REPLAY
        runs.append((yield from replay(context, whole.trace, allocator, folder, purpose=Purpose.LEAST_CAP)))
    if oom and "card_bytes" in oom and spec.rerun_uncapped and not context.interrupted:
        runs.append((yield from find_cures(context, measured, whole, _trial)))
    return runs


class TrialProcess:
    """Start and poll it from the main thread: a stage's process dies with the thread that started it.

    Trials that are given the same `shared_runs` make each uncapped run only once.
    """

    def __init__(
        self,
        spec: TrialSpec,
        folder: Path,
        environment: dict[str, str] | None = None,
        *,
        one_of_many: bool = False,
        shared_runs: SharedRuns | None = None,
    ) -> None:
        self._context = replace(
            Context.starting(spec, folder),
            environment=environment or {},
            one_of_many=one_of_many,
            shared_runs={} if shared_runs is None else shared_runs,
        )
        self.progress = self._context.progress
        self._steps = _trial(self._context)
        self._result: Result | None = None
        self.poll()

    def poll(self) -> Result | None:
        if self._result is None:
            try:
                next(self._steps)
            except StopIteration as end:
                self._result = end.value.to_result()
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
                self._result = end.value.to_result()
            except Interrupted:  # the stages had already ended in an error of their own
                stopped = Run(STOPPED_BY_USER, self._context.spec.first_figures())
                self._result = _end(self._context, [stopped]).to_result()
        return self._result
