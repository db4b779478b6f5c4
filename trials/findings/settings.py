"""How the job was set up and recorded: its environment, its own allocator settings, and its files."""

from __future__ import annotations

from .base import Doubt, Note


class OtherEnvironment(Doubt):
    """Your torch cannot host the virtual GPU, so [alloclab's own](../guides/environments.md) ran the job. Install the
    build that the sentence names."""

    torch: str
    why: str
    says = "the job ran in alloclab's own environment, with torch {torch}: {why}"


class LateFraction(Doubt):
    """The job raised its memory fraction after a pool had taken less. Give `utilization` instead."""

    fraction: float
    allocator: str
    says = (
        "the script raised its memory fraction to {fraction:g} after its first tensor, which is too late for "
        "{allocator}'s pool: give utilization= instead"
    )


class LateCap(Doubt):
    """A real card gets its cap once the job is seen to use it, and the job had passed the cap by then."""

    card: int
    says = "cuda:{card} held more than the budget before its cap was set"


class MoreCards(Doubt):
    """The job's own `CUDA_VISIBLE_DEVICES` gave it more cards than `device.count`. Make the two agree."""

    cards: int
    count: int
    says = (
        "the job used {cards} cards, though device.count is {count}: it or its launcher lists more in "
        "CUDA_VISIBLE_DEVICES. Make the two agree"
    )


class OwnEnvironment(OtherEnvironment):
    """The active environment has no torch, so alloclab's own ran the job."""

    weight = "note"


class NewerTorch(Note):
    """The job's torch is newer than any that alloclab has been checked with."""

    torch: str
    newest: str
    says = "torch {torch} is newer than {newest}, the last that alloclab has been run under"


class Setting(Note):
    """How alloclab read your keys, such as one that it ignored or a default that it chose."""

    text: str
    says = "{text}"


class HeldBack(Note):
    """What became of [the files that the job wrote, deleted or downloaded](../design/your-files.md)."""

    text: str
    says = "{text}"


class SettingsFollowed(Note):
    """The job configured PyTorch's allocator, and no key chose another."""

    settings: str
    says = "the script set PyTorch's allocator to {settings}"


class SettingsOverridden(Note):
    """The job configured PyTorch's allocator, and `allocator=` won."""

    allocator: str
    settings: str
    says = "allocator={allocator} overrides the script's own setting {settings}"


class VariableFollowed(Note):
    """The job's environment configured PyTorch's allocator, and no key chose another."""

    variable: str
    value: str
    says = "the job's own {variable}={value} was followed"


class VariableOverridden(Note):
    """The job's environment configured PyTorch's allocator, and `allocator=` won."""

    allocator: str
    variable: str
    value: str
    says = "allocator={allocator} overrides the job's own {variable}={value}"


class FractionFollowed(Note):
    """The job set a memory fraction, and no key set a budget."""

    fraction: float
    cap_bytes: int
    says = "the script's own memory fraction of {fraction:g} was followed: it caps the allocator at {cap_bytes:bytes}"


class FractionOverridden(Note):
    """The job set a memory fraction, and `budget` or `utilization` won."""

    fraction: float
    says = "the budget overrides the script's own memory fraction of {fraction:g}"


class SeveralCards(Note):
    """The job's processes used different cards."""

    cards: int
    shown: str
    says = "{cards} cards were used. The figures are those of the fullest, {shown}"


class SeveralProcesses(Note):
    """Several of the job's processes used the card, and each was measured alone."""

    processes: int
    shown: str
    says = "{processes} processes used the card. The figures are those of {shown}"


class NoEvents(Note):
    """The allocator gives no trace, so nothing can be replayed."""

    allocator: str
    says = "{allocator} records no trace, and its cap bounds live bytes only"


class TooManyEvents(Note):
    """The job made more allocations than a trace can hold."""

    says = "no trace was kept: the program made more events than one can hold"


class NoStepTime(Note):
    """The job's torch is too old for an estimate of time."""

    torch: str
    says = "a step's time is not estimated: that needs torch.library.get_kernel, which torch {torch} lacks"


class OutOfTime(Note):
    """Slurm ended the trial's job at its time limit."""

    says = "a job ran out of time: raise hydra.launcher.timeout_min"


class JobLost(Note):
    """The trial's Slurm job ended without a result. Run the sweep again to resume it."""

    job: str
    how: str
    trial: str
    log: str  # empty if it never started

    def sentence(self) -> str:
        log = f". Its log is {self.log}" if self.log else ""
        return f"job {self.job} {self.how} before {self.trial} had a result{log}"
