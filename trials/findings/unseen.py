"""Work of the job's that a trial did not see."""

from __future__ import annotations

from ..listing import first_few
from ..records.result import Status, Weight
from .base import Doubt, worded


class Skipped(Doubt, abstract=True):
    """More work only needs more memory, so it cannot overturn an OOM."""

    cuts_short = True

    def weigh(self, status: Status) -> Weight | None:
        return None if status == "oom" else "doubt"


class StoppedEarly(Skipped):
    """`steps` stopped the job, or its loops could not be followed, as under a debugger. If this code is the only doubt,
    the headline is "fits for the first N steps". Give `steps=null` to run the job to its end."""

    steps: int
    says = (
        "the job was stopped after step {steps:,}, so later work, such as an evaluation, a save or a later epoch, was "
        "not seen; steps=null runs it to its end"
    )


class NoEnd(Skipped, code="stopped_early"):
    """No counter and no iterator ends the job's loop, so alloclab [could not leap](../design/whole-job.md) there."""

    line: str
    step: int
    says = (
        "nothing shows when the loop at {line} ends, so the job was stopped after step {step:,}, and what follows "
        "the loop was not seen; steps=null runs it to its end"
    )


class NoLeap(Skipped, code="stopped_early"):
    """The job's loop reads from something that cannot be skipped through, such as a file."""

    line: str
    step: int
    says = (
        "the loop at {line} reads from an iterator that cannot be skipped through, so the job was stopped after "
        "step {step:,}; steps=null runs it to its end"
    )


class TooEventful(Skipped, code="stopped_early"):
    """So many of the job's steps had something new that alloclab stopped leaping."""

    line: str
    step: int
    says = (
        "too many turns of the loop at {line} differ, so the job was stopped after step {step:,}; steps=null runs it "
        "to its end"
    )


class LongLoader(Skipped):
    """A data loader was too long to read in search of its largest batch, or reading it ahead raised an error, which is
    in `trial.log`. Work out how large a sample can be."""

    line: str
    batches: int  # or samples
    cuts_short = False
    says = (
        "the loader at {line} was not read to its end: {batches:,} of its samples or batches were measured, and "
        "another may be larger"
    )


class NoRequest(Skipped):
    """The job is a server, and was stopped once it listened and nothing more happened.
    [Send it a request](../guides/serving.md) from inside the job."""

    port: int
    was_asked: bool

    def sentence(self) -> str:
        seen = "Only the requests that the job sent itself were seen" if self.was_asked else "No request came"
        figures = "" if self.was_asked else ", so the figures are what loading took"
        return f"the job listened on port {self.port} and did nothing more, so it was stopped. {seen}{figures}"


class FailedAfterShortening(Doubt):
    """The job failed after a leap, which may be the cause. Read the error, and give `steps=null`."""

    error: str
    cuts_short = True
    says = "the job failed after we shortened it, of its own mistake or of that; steps=null runs all of it. {error}"


class OneStep(Doubt):
    """Only one step ran, and most jobs peak in their second. Give more `steps`."""

    says = "only one step ran, and most jobs peak in their second, once the optimizer has its state"


class Growth(Doubt):
    """Memory grows from step to step. It is a doubt if the steps that were not run would fill the card, and otherwise
    a note. A job that was stopped is taken to have 100,000 more. Look at the line that it names."""

    step_bytes: int
    line: str
    steps_left: int | None = None  # until the card is full; None if the job ends before that
    says = "memory grows by {step_bytes:bytes} a step, most of it from {line}"

    def weigh(self, status: Status) -> Weight:
        return "doubt" if self.steps_left is not None and status != "oom" else "note"

    def sentence(self) -> str:
        room = "" if self.steps_left is None else f", which leaves room for about {self.steps_left:,} more steps"
        return super().sentence() + room


class CaughtOom(Skipped):
    """A request ran out of memory, and the job caught the error. It may have skipped the work that did not fit, so
    look at the line that is named."""

    requested_bytes: int
    line: str
    earlier: int  # requests that also failed
    cuts_short = False

    def sentence(self) -> str:
        request = worded("{requested_bytes:bytes}", vars(self)) + (f" at {self.line}" if self.line else "")
        others = f", as did {self.earlier} before it" if self.earlier else ""
        return f"a request for {request} ran out of memory{others}, and the job caught the error and went on"


class GpuUnused(Doubt):
    """The job never used the GPU. Check the flag with which it chooses its device."""

    says = "the job never used the GPU"


class ProcessUnseen(Doubt):
    """A thread or a child of the job failed, was killed, outlived the job or could not be followed. Run that program
    as the job."""

    how: str
    program: str = ""
    error: str = ""
    cuts_short = True

    def sentence(self) -> str:
        return {
            "failed": f"a thread or child of the job failed, so its work was not seen: {self.error}",
            "terminated": f"`{self.program}` was ended by SIGTERM, so its later work was not seen",
            "killed": f"`{self.program}` started CUDA and was killed, so its memory was not seen",
            "outlived": f"`{self.program}` was still running when the script ended, and was stopped",
            "unfollowed": f"a child that cannot be followed, {self.program}, looked for a GPU and was given none",
        }[self.how]


class CommandFailed(Doubt):
    """The job went on after a Python, `timeout` or a program in its own folder had failed. See `trial.log`."""

    program: str
    exit_code: int | None  # None if it was killed
    cuts_short = True

    def sentence(self) -> str:
        how = "was killed" if self.exit_code is None else f"exited with code {self.exit_code}"
        return f"`{self.program}` {how} and the job went on, so that command's work was not seen"


class CommandNotStarted(Doubt, code="command_failed"):
    """The job's shell could not find or open a command, and went on."""

    program: str
    cuts_short = True
    says = "the shell could not run or open `{program}` and went on, so that work was not seen"


class Refused(Doubt):
    """The job went on after [the rehearsal refused something](../design/your-files.md). Check what the job does when
    that succeeds."""

    refusals: list[str]
    cuts_short = True

    def sentence(self) -> str:
        return f"the rehearsal refused {first_few(self.refusals, 1)}, so what would follow from that was not seen"


class ArrayTasks(Doubt, code="other_tasks"):
    """Only one task of a Slurm array ran. Run each task that differs."""

    task: int
    tasks: int
    last: int
    says = (
        "only task {task} of the array's {tasks:,} ran, and the others may need more: run each that differs, as with "
        "sbatch --array={last}"
    )


class StepTasks(Doubt, code="other_tasks"):
    """Only one of the tasks that `srun` starts ran, and they are not the ranks of a process group."""

    task: int
    tasks: int
    says = "only task {task} of srun's {tasks:,} ran, and it joined no process group: the others may need more"


class TasksShareCard(Doubt, code="other_tasks"):
    """Several of `srun`'s tasks would share one card."""

    tasks: int
    says = "{tasks:,} of srun's tasks share each card, and one was measured alone"


class RanksSend(Doubt, code="ranks_differ"):
    """Ranks send tensors to each other, and only one was measured. Give `rank=auto`."""

    line: str
    rank: int
    says = (
        "ranks send to each other at {line}, so they may hold different things, as a pipeline's stages do. Only rank "
        "{rank} was measured, and rank=auto runs them all"
    )


class KeptOwnNone(Doubt, code="ranks_differ"):
    """A rank did not get a Python object that another rank would have sent it."""

    line: str
    rank: int
    says = "rank {rank} kept its own None at {line}, where another rank sends it an object"


class LoneWorker(Doubt, code="ranks_differ"):
    """One worker of `mp.spawn` ran, and the workers are not the ranks of a process group."""

    index: int
    workers: int
    says = (
        "only worker {index} of mp.spawn's {workers} ran, and it joined no process group: the others may differ, or "
        "share its card"
    )


class RankEnded(Doubt, code="ranks_differ"):
    """One of the ranks that ran came to no answer. Its log is in the trial's `ranks/`."""

    rank: int
    ended_as: str
    reason: str
    says = "rank {rank} ended as {ended_as}, and may hold more: {reason}"


class RanksLeft(Doubt, code="ranks_differ"):
    """More ranks differ than the 16 that a trial runs. Sweep `rank` over the others."""

    rank: int
    says = "more ranks send to each other than were run: try rank={rank}"


class UnclearMessage(Doubt):
    """All that is known of an OOM is a library's error message, which [leaves something open](../guides/explain.md)."""

    text: str
    says = "{text}"
