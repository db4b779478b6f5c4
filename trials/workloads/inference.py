"""Our runtime: prefill a prompt, then decode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...devices.patching import Original, wrap
from ...runtime import Architecture, Settings
from ...runtime.outline import Outline
from ...runtime.rounding.formats import WEIGHT_FORMATS
from ...runtime.sizing import Sizing
from ..errors import BadInput, Unsupported
from ..findings.libraries import EvenExperts, Lossy, Unpinned, WithoutKernels
from ..keys import Keys
from ..records.options import Options
from ..records.spec import AllocatorSpec, TrialSpec
from ..run import Run
from ..worker.session import Session
from . import Leaner, Workload
from .generation import ELEMENT_BYTES, MOST_TOKENS, check_host_memory, check_length, why_not_bfloat16
from .leaner import leaner_sizing
from .model_config import resolve_model
from .runtime_choice import about_outline, check_checkpoint, settings_for, shapes_of
from .timing import measure_speed, place_in_plan

if TYPE_CHECKING:
    from ...runtime import Engine

_SMALL_CHUNK_TOKENS = 128  # a norm of so few tokens takes no longer than its launch


@dataclass(frozen=True)
class InferenceOptions(Options):
    settings: Settings
    num_gpu_layers: int | None  # None unless weights are offloaded
    weight_format: str = "exact"
    num_gpu_experts: int | None = None  # of each layer, on the card; None for a model that has no experts
    outline: Outline | None = None  # for a model that runs through transformers' own layers


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    if lacking := why_not_bfloat16(keys, spec):
        raise BadInput(f"dtype=bfloat16: {lacking}. Use dtype=float16, which takes the same memory")
    if (batch := keys.whole("batch", 1, MOST_TOKENS)) > 1:
        raise BadInput(f"batch={batch}: our runtime takes one sequence at a time. workload=transformers takes a batch")
    weight_format = keys.choice("weight_format", WEIGHT_FORMATS)
    blocks = keys.whole_or_auto("num_gpu_blocks", 0, MOST_TOKENS)
    layers = keys.whole_or_auto("runtime.num_gpu_layers", 0, 4096)
    experts = keys.whole_or_auto("runtime.num_gpu_experts", 0, 4096)
    offload = keys.flag("runtime.offload_weights")
    if layers is not None and not offload:
        spec.notes.append("runtime.num_gpu_layers is ignored without runtime.offload_weights=true")

    generation = resolve_model(keys, spec.notes, check_config=lambda config: settings_for(config, keys, spec))
    shapes, settings = shapes_of(generation.config, keys, spec), settings_for(generation.config, keys, spec)
    outline = shapes if isinstance(shapes, Outline) else None
    spec = replace(spec, generation=generation, options=InferenceOptions(settings, None, weight_format, None, outline))
    sizing = sizing_of(spec)
    if outline:
        spec.notes.extend(about_outline(outline, settings, keys))
    if generation.pretrained and generation.folder:
        check_checkpoint(generation, Path(generation.folder), shapes)
    check_length(generation, shapes.trained_tokens, spec.notes)
    if experts is not None and not shapes.mixture:
        spec.notes.append("runtime.num_gpu_experts is ignored: this model has no experts")
    if weight_format not in ("exact", sizing.kept_as.name):
        spec.notes.append(f"weight_format={weight_format} is ignored: the checkpoint is {sizing.kept_as.name}")
    if shapes.family.startswith("gemma") and generation.dtype == "float16":
        spec.notes.append("warning: Gemma's activations can overflow float16, which ruins its text; float32 is safe")

    room = 1 << 62 if spec.cap_bytes is None else spec.cap_bytes
    sizing = sizing.placed(room, offload_weights=offload, layers=layers, blocks=blocks, experts=experts)
    weights, kv = sizing.host_weight_bytes, sizing.host_kv_bytes
    if outline and generation.pretrained:  # transformers loads them all into host memory first
        weights += sizing.host_weight_bytes + sizing.device_weight_bytes
    if spec.device.kind != "cuda":  # the device's memory is host memory too
        weights, kv = weights + sizing.device_weight_bytes, kv + sizing.resident_kv_bytes
    if spec.real_numbers:
        check_host_memory(weights, kv, keys.trials_at_once)
    return with_sizing(spec, sizing)


def sizing_of(spec: TrialSpec) -> Sizing:
    """Of a spec that `resolve` has made."""
    generation, options = spec.generation, spec.options_as(InferenceOptions)
    assert generation is not None
    return Sizing(
        options.outline or Architecture.from_config(generation.config),
        options.settings,
        generation.tokens + generation.new_tokens - 1,  # the last new token is never fed back
        ELEMENT_BYTES[generation.dtype],
        options.num_gpu_layers,
        options.weight_format,
        options.num_gpu_experts or 0,
    )


def with_sizing(spec: TrialSpec, sizing: Sizing) -> TrialSpec:
    experts = sizing.num_gpu_experts if sizing.architecture.mixture else None
    outline = spec.options_as(InferenceOptions).outline
    options = InferenceOptions(sizing.settings, sizing.num_gpu_layers, sizing.weight_format, experts, outline)
    return replace(spec, options=options)


def _leaner(spec: TrialSpec) -> Leaner | None:
    if spec.cap_bytes is None or not (found := leaner_sizing(sizing_of(spec), spec.cap_bytes)):
        return None
    sizing, keys = found
    changed = replace(with_sizing(spec, sizing).aside(), device=spec.device.as_virtual())
    if spec.allocator.name == "planned":  # its plan is for the old settings
        keys, changed = [*keys, "allocator=caching"], replace(changed, allocator=AllocatorSpec.named("caching"))
    if "chunk_size" in spec.given:  # a command may not have both names
        keys = [key.replace("chunk=", "chunk_size=") for key in keys]
    return Leaner(keys, sizing.host_weight_bytes + sizing.host_kv_bytes, changed)


def run(spec: TrialSpec, session: Session) -> Run:
    options = spec.options_as(InferenceOptions)
    generation, settings, figures = spec.generation, options.settings, session.figures
    assert generation is not None
    if settings.compile and spec.device.kind == "virtual" and spec.real_numbers:
        raise Unsupported(
            "runtime.compile=true with pretrained weights needs device=cuda or device=cpu: compiled kernels compute "
            "nothing on the virtual GPU. With model.weights=random it measures their memory"
        )
    sizing = sizing_of(spec)
    _describe(sizing, session)
    session.small_norms = settings.chunk <= _SMALL_CHUNK_TOKENS
    with session.measuring():
        if session.gpu:
            from ...probe.compiling import prepare_for_compile

            prepare_for_compile(session, typical_length=generation.tokens + generation.new_tokens // 2)
        import torch

        from ...runtime import Engine, load_model
        from .prompts import Prompt

        if options.outline and not spec.real_numbers:
            _leave_experts_unwatched()
        session.report("load")
        model = load_model(
            generation.folder or generation.config,
            device=spec.device.torch_name,
            dtype=getattr(torch, generation.dtype),
            weight_format=options.weight_format,
            random_weights=not generation.pretrained,
            num_gpu_layers=options.num_gpu_layers,
            num_gpu_experts=options.num_gpu_experts,
            seed=generation.seed,
        )
        shapes, prompt = model.architecture, Prompt(generation, model.architecture.vocabulary)
        sizing = replace(sizing, architecture=shapes, max_tokens=len(prompt.ids) + generation.new_tokens - 1)
        figures["tokens"] = len(prompt.ids)
        figures["weight_bytes"] = sizing.device_weight_bytes
        figures["num_gpu_layers"] = shapes.layers if sizing.num_gpu_layers is None else sizing.num_gpu_layers
        figures["resident_kv_bytes"] = sizing.resident_kv_bytes
        session.report("load", 1)

        if options.outline:
            session.watch_foreign_code()
        session.start_clock()
        engine = Engine(model, settings, sizing.max_tokens, lambda share: session.advance("prefill", share))
        if spec.device.kind != "cpu":
            _describe_card(engine, session)

        def generate(prefilled: Callable[[], None]) -> list[int]:
            engine.prefill(prompt.ids)
            prefilled()
            return engine.generate(generation.new_tokens, prompt.stop_ids)

        first_request = place_in_plan(session)
        session.report("prefill")
        token_ids = generate(lambda: session.report("decode"))
        session.decoded(len(token_ids))
    if spec.device.kind != "cpu":
        figures.update(h2d_bytes=model.traffic.h2d_bytes, d2h_bytes=model.traffic.d2h_bytes)
    if spec.real_numbers:
        figures.update(prompt.answer(token_ids))
    figures.update(measure_speed(session, generation, len(prompt.ids), generate, first_request))
    return session.run()


def _leave_experts_unwatched() -> None:
    """With shapes only, our loop over experts steers by no value. Watching it would take most of a mixture's run."""
    from torch.utils._python_dispatch import _disable_current_modes

    @wrap("alloclab.runtime.experts:Experts.apply")
    def unwatched(apply: Original, *args: Any) -> Any:
        with _disable_current_modes():
            return apply(*args)


def _describe(sizing: Sizing, session: Session) -> None:
    figures = session.figures
    figures["schedule"] = sizing.settings.schedule
    figures["layer_code"] = "transformers" if isinstance(sizing.architecture, Outline) else "alloclab"
    figures["num_gpu_blocks"] = sizing.settings.num_gpu_blocks
    figures["kv_format"], figures["weight_format"] = sizing.settings.kv_format, sizing.kept_as.name
    if lossy := [f"{key}={figures[key]}" for key in ("kv_format", "weight_format") if figures[key] != "exact"]:
        figures["lossy"] = lossy
        session.findings.append(Lossy(" and ".join(lossy)))
    if sizing.architecture.mixture:
        figures["num_gpu_experts"] = on_card = sizing.num_gpu_experts
        if not session.spec.real_numbers:
            session.findings.append(EvenExperts(sizing.architecture.experts, on_card, sizing.uneven_routing_bytes))
            session.capture.found("uneven_experts", size_bytes=sizing.uneven_routing_bytes)


def _describe_card(engine: Engine, session: Session) -> None:
    from ...runtime.pinned import unpinned_bytes

    holders = engine.model, *engine.caches
    unpinned = sum(map(unpinned_bytes, holders))
    session.figures["host_pinned_bytes"] = sum(each.host_bytes for each in holders) - unpinned
    session.figures["decode_graphs"] = engine.graphs
    if unpinned:
        session.findings.append(Unpinned(unpinned))
    if engine.uses_references:
        session.findings.append(WithoutKernels(failed_check=engine.model.triton))


WORKLOAD = Workload(InferenceOptions, resolve, run, leaner=_leaner)
