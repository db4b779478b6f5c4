"""What replays show, and the other runs that serve the measured one."""

from __future__ import annotations

from ...devices.units import format_bytes
from .base import Doubt, Note


class ReplayDiffers(Doubt):
    """A replay differs from its recording by enough to change whether it fits. Run the job itself."""

    how: str
    size_bytes: int = 0

    def sentence(self) -> str:
        size = format_bytes(self.size_bytes)
        return {
            "fits": "the replay fits, but the recorded job ran out of memory with this allocator and at least this "
            "budget",
            "oom": "the replay runs out of memory, but the recorded job finished with this allocator within this "
            "budget",
            "less": f"the replay reserves {size} less than the recorded job did, which is more than it has to spare",
            "more": f"the replay reserves {size} more than the recorded job did, and lacks no more than that",
        }[self.how]


class RecordingEnds(Doubt):
    """A replay got past the OOM that ended its recording. Run the job itself, to see what follows."""

    says = "the request that ended the recording fits; what would have followed is not known"


class BesideRecording(Note):
    """A replay reserved more or less than the recorded job did under the same allocator."""

    replayed_bytes: int
    recorded_bytes: int
    settings: str = ""  # whose the replay had, where two were made

    def sentence(self) -> str:
        replayed, recorded = self.replayed_bytes, self.recorded_bytes
        percent = 100 * abs(replayed - recorded) / recorded
        share = f"{percent:.1f}%" if percent >= 0.1 else "under 0.1%"
        text = (
            f"the replay's peak reserved is {format_bytes(replayed)} and the recording's is {format_bytes(recorded)}: "
            f"{share} {'more' if replayed > recorded else 'less'}"
        )
        return f"with {self.settings} settings, {text}" if self.settings else text


class OfTheTrace(Note):
    """Something that a recording lacks, or how it was read."""

    text: str
    says = "{text}"


class LeastPool(Note):
    """A pool needs a size, and the recording has no budget."""

    says = "there is no budget, so the pool is given the least that works"


class CpuTraceReplayed(Note):
    """The job ran on the CPU, so the allocator's figures come from a replay."""

    allocator: str
    says = "the CPU's trace was replayed through {allocator} on the virtual GPU"


class ModelledReplay(Note):
    """The real allocator ran the job, and a model of it found the least cap."""

    allocator: str
    says = "min_budget_bytes comes from a model of {allocator}'s policy"


class OtherTorch(Note):
    """Replays run in alloclab's environment, whose torch is another release than the job's."""

    ours: str
    theirs: str
    says = "replays used the allocator of alloclab's own torch {ours}, and the job's is {theirs}"


class StalePlan(Note):
    """The cached plan was for a job that has since changed."""

    hit_rate: float
    says = "the cached plan served {hit_rate:.0%} of requests, so it was made again"


class InUncappedRun(Note):
    """The uncapped run found something that the measured run did not."""

    text: str
    says = "in the uncapped run: {text}"


class AnotherJob(Note):
    """The uncapped run asked for less than the measured run, as a job does that resumes from a checkpoint."""

    says = "the uncapped run never made the request that failed, so it is not the same job"


class StageEnded(Note):
    """A stage after the measured run did not finish, so its figures are absent."""

    stage: str
    ended_as: str
    reason: str
    says = "the {stage} ended as {ended_as}: {reason}"
