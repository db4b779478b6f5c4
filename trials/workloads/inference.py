"""Our runtime: prefill a prompt, then decode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...devices.units import format_bytes
from ...runtime import Architecture, Settings, UnsupportedModel
from ...runtime.rounding.formats import KV_FORMATS, WEIGHT_FORMATS
from ...runtime.settings import SCHEDULES
from ...runtime.sizing import Sizing
from ...runtime.tensor_index import TensorIndex
from ..errors import BadInput, Unsupported
from ..keys import Keys
from ..records.options import InferenceOptions
from ..records.result import Result
from ..records.spec import TrialSpec
from ..worker.session import Session
from .generation import ELEMENT_BYTES, MOST_TOKENS, check_host_memory, check_length
from .model_config import resolve_model
from .timing import measure_speed, place_in_plan

if TYPE_CHECKING:
    from ...runtime import Engine

_OTHER_MODELS = "That is a limit of our own runtime: try workload=transformers"


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    if (batch := keys.whole("batch", 1, MOST_TOKENS)) > 1:
        raise BadInput(f"batch={batch}: our runtime takes one sequence at a time. workload=transformers takes a batch")
    settings, weight_format = _settings(keys), keys.choice("weight_format", WEIGHT_FORMATS)
    blocks = keys.whole_or_auto("num_gpu_blocks", 0, MOST_TOKENS)
    layers = keys.whole_or_auto("runtime.num_gpu_layers", 0, 4096)
    experts = keys.whole_or_auto("runtime.num_gpu_experts", 0, 4096)
    offload = keys.flag("runtime.offload_weights")
    if layers is not None and not offload:
        spec.notes.append("runtime.num_gpu_layers is ignored without runtime.offload_weights=true")

    generation = resolve_model(keys, spec.notes, check_config=lambda config: _check(config, keys, spec, settings))
    spec = replace(spec, generation=generation, options=InferenceOptions(settings, None, weight_format))
    sizing = sizing_of(spec)
    shapes = sizing.architecture
    try:
        if generation.pretrained and generation.folder:
            TensorIndex(Path(generation.folder), shapes)
    except UnsupportedModel as error:
        raise BadInput(f"model.name={generation.model}: {error}") from error
    check_length(generation, shapes.trained_tokens, spec.notes)
    if experts is not None and not shapes.mixture:
        spec.notes.append("runtime.num_gpu_experts is ignored: this model has no experts")
    if weight_format not in ("exact", sizing.kept_as.name):
        spec.notes.append(f"weight_format={weight_format} is ignored: the checkpoint is {sizing.kept_as.name}")
    if shapes.is_gemma and generation.dtype == "float16":
        spec.notes.append("warning: Gemma's activations can overflow float16, which ruins its text; float32 is safe")

    room = 1 << 62 if spec.cap_bytes is None else spec.cap_bytes
    sizing = sizing.placed(room, offload_weights=offload, layers=layers, blocks=blocks, experts=experts)
    if spec.device.kind == "cuda":
        check_host_memory(sizing.host_weight_bytes, sizing.host_kv_bytes, keys.trials_at_once)
    elif spec.real_numbers:  # the device's memory is host memory too
        weights = sizing.host_weight_bytes + sizing.device_weight_bytes
        check_host_memory(weights, sizing.host_kv_bytes + sizing.resident_kv_bytes, keys.trials_at_once)
    return with_sizing(spec, sizing)


def _settings(keys: Keys) -> Settings:
    schedule, kv_format = keys.choice("runtime.schedule", SCHEDULES), keys.choice("kv_format", KV_FORMATS)
    if schedule == "concat" and kv_format != "exact":
        raise BadInput(f"kv_format={kv_format}: runtime=concat keeps KV exact. Use any other runtime")
    settings = Settings(
        schedule=schedule,
        chunk=keys.get("chunk"),
        num_kv_buffers=keys.whole("num_kv_buffers", 1, 64),
        block_size=keys.whole("block_size", 1, MOST_TOKENS),
        preallocate_output=keys.flag("runtime.preallocate_output"),
        chunk_rope=keys.flag("runtime.chunk_rope"),
        compile=keys.flag("runtime.compile"),
        kv_format=kv_format,
    )
    if schedule == "streaming":
        return replace(settings, slot_tokens=keys.whole("runtime.slot_tokens", 1, MOST_TOKENS))
    return settings


def _check(config: dict[str, Any], keys: Keys, spec: TrialSpec, settings: Settings) -> None:
    try:
        shapes = Architecture.from_config(config)
        shapes.require_settings(settings)
        if spec.device.kind != "cpu":
            shapes.require_cuda_head_size()
    except UnsupportedModel as error:
        raise BadInput(f"model.name={keys.get('model.name')}: {error}. {_OTHER_MODELS}") from error


def sizing_of(spec: TrialSpec) -> Sizing:
    """Of a spec that `resolve` has made."""
    generation, options = spec.generation, spec.options_as(InferenceOptions)
    assert generation is not None
    return Sizing(
        Architecture.from_config(generation.config),
        options.settings,
        generation.tokens + generation.new_tokens - 1,  # the last new token is never fed back
        ELEMENT_BYTES[generation.dtype],
        options.num_gpu_layers,
        options.weight_format,
        options.num_gpu_experts or 0,
    )


def with_sizing(spec: TrialSpec, sizing: Sizing) -> TrialSpec:
    experts = sizing.num_gpu_experts if sizing.architecture.mixture else None
    return replace(
        spec, options=InferenceOptions(sizing.settings, sizing.num_gpu_layers, sizing.weight_format, experts)
    )


def run(spec: TrialSpec, session: Session) -> None:
    options = spec.options_as(InferenceOptions)
    generation, settings, result = spec.generation, options.settings, session.result
    assert generation is not None
    if settings.compile and spec.device.kind == "virtual" and spec.real_numbers:
        raise Unsupported(
            "runtime.compile=true with pretrained weights needs device=cuda or device=cpu: compiled kernels compute "
            "nothing on the virtual GPU. With model.weights=random it measures their memory"
        )
    sizing = sizing_of(spec)
    _describe(sizing, spec, result)
    # Triton's kernels compute nothing on the virtual GPU.
    triton = spec.device.kind == "cuda" or not spec.real_numbers
    with session.measuring():
        if session.gpu and (settings.compile or (triton and "lossy" in result)):
            from ...probe.compiling import prepare_for_compile

            prepare_for_compile(session)
        import torch

        from ...runtime import Engine, load_model
        from .prompts import Prompt

        session.report("load")
        model = load_model(
            generation.folder or generation.config,
            device=spec.device.torch_name,
            dtype=getattr(torch, generation.dtype),
            weight_format=options.weight_format,
            random_weights=not generation.pretrained,
            num_gpu_layers=options.num_gpu_layers,
            num_gpu_experts=options.num_gpu_experts,
            triton=triton,
            seed=generation.seed,
        )
        shapes, prompt = model.architecture, Prompt(generation, model.architecture.vocabulary)
        sizing = replace(sizing, architecture=shapes, max_tokens=len(prompt.ids) + generation.new_tokens - 1)
        result["tokens"] = len(prompt.ids)
        result["weight_bytes"] = sizing.device_weight_bytes
        result["num_gpu_layers"] = shapes.layers if sizing.num_gpu_layers is None else sizing.num_gpu_layers
        result["resident_kv_bytes"] = sizing.resident_kv_bytes
        session.report("load", 1)

        engine = Engine(model, settings, sizing.max_tokens, lambda share: session.advance("prefill", share))
        if spec.device.kind != "cpu":
            _describe_card(engine, result)

        def generate(prefilled: Callable[[], None]) -> list[int]:
            engine.prefill(prompt.ids)
            prefilled()
            return engine.generate(generation.new_tokens, prompt.stop_ids)

        first_request = place_in_plan(session)
        session.report("prefill")
        token_ids = generate(lambda: session.report("decode"))
        session.decoded(len(token_ids))
    if spec.device.kind != "cpu":
        result.update(h2d_bytes=model.traffic.h2d_bytes, d2h_bytes=model.traffic.d2h_bytes)
    if spec.real_numbers:
        result.update(prompt.answer(token_ids))
    result.update(measure_speed(session, generation, len(prompt.ids), generate, first_request))


def _describe(sizing: Sizing, spec: TrialSpec, result: Result) -> None:
    result["num_gpu_blocks"] = sizing.settings.num_gpu_blocks
    result["kv_format"], result["weight_format"] = sizing.settings.kv_format, sizing.kept_as.name
    if lossy := [f"{key}={result[key]}" for key in ("kv_format", "weight_format") if result[key] != "exact"]:
        result["lossy"] = lossy
        result["notes"].append(f"lossy: {' and '.join(lossy)} can change the model's answers")
    if sizing.architecture.mixture:
        result["num_gpu_experts"] = sizing.num_gpu_experts
        if not spec.real_numbers:
            result["notes"].append(
                f"with shapes only, routing is even: each of a layer's {sizing.architecture.experts} experts, "
                f"{sizing.num_gpu_experts} of them on the card, gets as many tokens. A real router has favourites, "
                f"which changes the copies and the time, and can add {format_bytes(sizing.uneven_routing_bytes)}"
            )


def _describe_card(engine: Engine, result: Result) -> None:
    from ...runtime.pinned import unpinned_bytes

    unpinned = unpinned_bytes(engine.model) + unpinned_bytes(engine.cache)
    result["host_pinned_bytes"] = engine.model.host_bytes + engine.cache.host_bytes - unpinned
    if unpinned:
        result["notes"].append(
            f"this host refused to pin {format_bytes(unpinned)} of the offloaded memory, as WSL2 and some "
            "kernels do. Its copies are slower and do not overlap compute; memory on the card is the same"
        )
    if engine.uses_twins:
        why = "Triton's kernels failed their check, as the log says" if engine.model.triton else "numbers are real"
        result["notes"].append(
            f"{why}, so plain PyTorch reads what is rounded. It takes more time and memory than the kernels would"
        )
