"""Everything a trial needs, checked and resolved. It crosses to the trial process as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ...allocators import Allocator, load_backend
from ...devices import Device
from ...devices.presets import preset
from ...devices.torch_build import Build
from ...probe.settings import Settings
from .. import workloads
from ..errors import BadInput
from .files import SPEC, cache_folder
from .options import JobOptions, Options
from .result import Figures

SPEC_VERSION = 1  # a spec without one is older, and reads the same

_T = TypeVar("_T")
_O = TypeVar("_O", bound=Options)


@dataclass(frozen=True)
class AllocatorSpec:
    name: str
    backend: str  # package.module.Class
    options: dict[str, Any]

    @classmethod
    def named(cls, name: str) -> AllocatorSpec:
        """With its default options."""
        options = preset("allocator", name)
        return cls(name, options.pop("backend"), options)

    @property
    def is_pool(self) -> bool:
        return load_backend(self.backend).takes_whole_cap

    def create(self) -> Allocator:
        return load_backend(self.backend)(**self.options)


@dataclass(frozen=True)
class Generation:
    """A model, and the text it is to continue."""

    model: str  # as the user knows it
    folder: str | None  # None for a preset with random weights
    config: dict[str, Any]
    pretrained: bool
    dtype: str
    tokens: int
    new_tokens: int
    prompt: str | None
    allow_untrained_length: bool
    seed: int
    warmup: int
    repeats: int


@dataclass(frozen=True)
class TrialSpec:
    device: Device
    allocator: AllocatorSpec
    budget_bytes: int | None  # what the process may hold of the device, context included; None for no limit
    workload: str
    options: Options  # the workload's own
    generation: Generation | None = None
    threads: int | None = None
    trace: bool = True
    min_budget: bool = False
    rerun_uncapped: bool = True
    timeout_s: int | float = 3600
    notes: list[str] = field(default_factory=list)  # what the user should know about how the config was read
    given: list[str] = field(default_factory=list, compare=False)  # its command's keys, which a cure must suit
    host_memory_bytes: int | None = None  # of one of the job's machines; None for no limit
    measured: bool = True  # False for the runs that only serve the measured one
    uneven_routing: bool = False  # set in a run that tries the worst routing of a mixture of experts

    def options_as(self, kind: type[_O]) -> _O:
        if not isinstance(self.options, kind):
            raise TypeError(f"a spec of workload={self.workload} has no {kind.__name__}")
        return self.options

    @property
    def kind(self) -> workloads.Workload:
        return workloads.load(self.workload)

    @property
    def job(self) -> JobOptions | None:
        """For a workload that runs a user's own program."""
        return self.options if isinstance(self.options, JobOptions) else None

    def with_job(self, **changes: Any) -> TrialSpec:
        return replace(self, options=replace(self.options_as(JobOptions), **changes))

    def aside(self, *, trace: bool = False) -> TrialSpec:
        """For a run that only serves the measured one: it has shapes only, is not timed, and has no later stages."""
        generation = self.generation and replace(self.generation, pretrained=False, prompt=None, warmup=1, repeats=0)
        alone = replace(self, min_budget=False, rerun_uncapped=False, notes=[], given=[], measured=False)
        return replace(alone, generation=generation, trace=trace)

    @property
    def without_its_options(self) -> str:
        """Words for a cure with another allocator, which may refuse the options that this one was given."""
        given = [key for key in self.given if key.startswith("allocator.")]
        return f", without {' or '.join(given)}," if given else ""

    def allocator_of(self, figures: Figures) -> AllocatorSpec:
        """The one that a run had, since a user's job may choose its own."""
        if "allocator_options" not in figures:
            return self.allocator
        return replace(AllocatorSpec.named(figures["allocator"]), options=figures["allocator_options"])

    @property
    def cap_bytes(self) -> int | None:
        """What the allocator will have, unless NCCL or a real card's context takes more. None for no limit."""
        if self.budget_bytes is None:
            return None
        return self.device.room(self.budget_bytes, self.device.total_bytes, is_pool=self.allocator.is_pool).cap_bytes

    @property
    def shares_with_cupy(self) -> bool:
        return bool(self.job and self.job.cupy)

    @property
    def torch_build(self) -> Build | None:
        """That of a job's own environment. None for alloclab's."""
        return self.job.environment.torch_build if self.job else None

    @property
    def real_numbers(self) -> bool:
        """Whether tensors hold values, and so take up memory that is really there."""
        return self.device.kind != "virtual" or bool(self.generation and self.generation.pretrained)

    @property
    def guards_files(self) -> bool:
        """Whether this runs a user's script that must be kept from changing their files."""
        if not self.job:
            return False
        return not self.measured or not (self.real_numbers or self.job.files == "direct")

    @property
    def guards_network(self) -> bool:
        """Whether this runs a user's script that must be kept from sending anything."""
        if not self.job or self.job.network == "direct":
            return False
        return not (self.measured and self.real_numbers)

    def probe_settings(self) -> Settings:
        settings = Settings(
            self.device,
            self.allocator.name,
            self.allocator.backend,
            self.allocator.options,
            budget_bytes=self.budget_bytes or self.device.total_bytes,
            real_numbers=self.real_numbers,
            cache_folder=str(cache_folder().absolute()),
            threads=self.threads,
            trace=self.trace,
            measured=self.measured,
            uneven_routing=self.uneven_routing,
        )
        shared = vars(settings).keys() & vars(self.job).keys() if self.job else ()
        return replace(settings, **{name: getattr(self.options, name) for name in shared})

    def first_figures(self) -> Figures:
        """What is known before the trial starts."""
        figures = Figures(workload=self.workload, device=self.device.name, device_kind=self.device.kind)
        if self.device.total_bytes:
            figures["device_bytes"] = self.device.total_bytes
        if self.budget_bytes is not None:
            figures["budget_bytes"] = self.budget_bytes
        return figures | {"real_numbers": self.real_numbers}

    def to_json(self) -> dict[str, Any]:
        return {"format_version": SPEC_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> TrialSpec:
        """Raises ValueError, with the field's name, for anything that is not a whole spec."""
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object")
        if data.get("format_version", SPEC_VERSION) != SPEC_VERSION:
            raise ValueError("a newer alloclab wrote this spec")
        spec = _validated(cls, data | {"options": {}})
        if spec.workload not in workloads.NAMES:
            raise ValueError(f"workload: must be one of {', '.join(workloads.NAMES)}")
        return replace(spec, options=_validated(spec.kind.options, data.get("options", {})))


def _validated(kind: type[_T], data: Any) -> _T:
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def read_spec(folder: Path) -> TrialSpec:
    try:
        return TrialSpec.from_json(json.loads((folder / SPEC).read_bytes()))
    except (OSError, ValueError) as error:
        raise BadInput(f"{folder / SPEC} is not a trial's spec: {error}") from error
