"""Our runtime: prefill a prompt, then decode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...devices.units import format_bytes
from ...runtime import Architecture, Settings, UnsupportedModel
from ...runtime.settings import SCHEDULES
from ...runtime.sizing import Sizing
from ...runtime.tensor_index import TensorIndex
from ..errors import BadInput, Unsupported
from ..keys import Keys
from ..records.options import InferenceOptions
from ..records.spec import TrialSpec
from ..worker.session import Session
from .generation import ELEMENT_BYTES, MOST_TOKENS, check_host_memory, check_length
from .model_config import resolve_model
from .timing import measure_speed, place_in_plan

_OTHER_MODELS = "That is a limit of our own runtime: try workload=transformers"


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    if (batch := keys.whole("batch", 1, MOST_TOKENS)) > 1:
        raise BadInput(f"batch={batch}: our runtime takes one sequence at a time. workload=transformers takes a batch")
    settings = Settings(
        schedule=keys.choice("runtime.schedule", SCHEDULES),
        chunk=keys.get("chunk"),
        num_kv_buffers=keys.whole("num_kv_buffers", 1, 64),
        block_size=keys.whole("block_size", 1, MOST_TOKENS),
        preallocate_output=keys.flag("runtime.preallocate_output"),
        chunk_rope=keys.flag("runtime.chunk_rope"),
        compile=keys.flag("runtime.compile"),
    )
    if settings.schedule == "streaming":
        settings = replace(settings, slot_tokens=keys.whole("runtime.slot_tokens", 1, MOST_TOKENS))
    blocks = keys.whole_or_auto("num_gpu_blocks", 0, MOST_TOKENS)
    layers = keys.whole_or_auto("runtime.num_gpu_layers", 0, 4096)
    offload = keys.flag("runtime.offload_weights")
    if layers is not None and not offload:
        spec.notes.append("runtime.num_gpu_layers is ignored without runtime.offload_weights=true")

    generation = resolve_model(keys, spec.notes)
    spec = replace(spec, generation=generation)
    try:
        shapes = Architecture.from_config(generation.config)
        if spec.device.kind != "cpu":
            shapes.require_cuda_head_size()
    except UnsupportedModel as error:
        raise BadInput(f"model.name={generation.model}: {error}. {_OTHER_MODELS}") from error
    try:
        if generation.pretrained and generation.folder:
            TensorIndex(Path(generation.folder), shapes)
    except UnsupportedModel as error:
        raise BadInput(f"model.name={generation.model}: {error}") from error
    check_length(generation, shapes.trained_tokens, spec.notes)

    max_tokens = generation.tokens + generation.new_tokens - 1  # the last new token is never fed back
    sizing = Sizing(shapes, settings, max_tokens, ELEMENT_BYTES[generation.dtype]).with_blocks(blocks or 0)
    room = 1 << 62 if spec.cap_bytes is None else spec.cap_bytes
    if offload and layers is None:
        sizing = sizing.with_most_layers(room)
    elif offload and layers is not None:
        sizing = replace(sizing, num_gpu_layers=min(layers, shapes.layers))
    if blocks is None:
        sizing = sizing.with_most_blocks(room)

    if spec.device.kind == "cuda":
        check_host_memory(sizing.host_weight_bytes, sizing.host_kv_bytes, keys.trials_at_once)
    elif spec.real_numbers:  # the device's memory is host memory too
        weights = sizing.host_weight_bytes + sizing.device_weight_bytes
        check_host_memory(weights, sizing.host_kv_bytes + sizing.resident_kv_bytes, keys.trials_at_once)
    return replace(spec, options=InferenceOptions(sizing.settings, sizing.num_gpu_layers))


def sizing_of(spec: TrialSpec) -> Sizing:
    """Of a spec that `resolve` has made."""
    generation = spec.generation
    assert generation is not None
    shapes, options = Architecture.from_config(generation.config), spec.options_as(InferenceOptions)
    max_tokens = generation.tokens + generation.new_tokens - 1
    return Sizing(shapes, options.settings, max_tokens, ELEMENT_BYTES[generation.dtype], options.num_gpu_layers)


def run(spec: TrialSpec, session: Session) -> None:
    options = spec.options_as(InferenceOptions)
    generation, settings, result = spec.generation, options.settings, session.result
    assert generation is not None
    if settings.compile and spec.device.kind == "virtual" and spec.real_numbers:
        raise Unsupported(
            "runtime.compile=true with pretrained weights needs device=cuda or device=cpu: compiled kernels compute "
            "nothing on the virtual GPU. With model.weights=random it measures their memory"
        )
    result["num_gpu_blocks"] = settings.num_gpu_blocks
    with session.measuring():
        if settings.compile and session.gpu:
            from ...probe.compiling import prepare_for_compile

            prepare_for_compile(session)
        import torch

        from ...runtime import Engine, load_model
        from ...runtime.pinned import unpinned_bytes
        from .prompts import Prompt

        session.report("load")
        model = load_model(
            generation.folder or generation.config,
            device=spec.device.torch_name,
            dtype=getattr(torch, generation.dtype),
            random_weights=not generation.pretrained,
            num_gpu_layers=options.num_gpu_layers,
            seed=generation.seed,
        )
        shapes, prompt = model.architecture, Prompt(generation, model.architecture.vocabulary)
        max_tokens = len(prompt.ids) + generation.new_tokens - 1
        sizing = Sizing(shapes, settings, max_tokens, model.dtype.itemsize, options.num_gpu_layers)
        result["tokens"] = len(prompt.ids)
        result["weight_bytes"] = sizing.device_weight_bytes
        result["num_gpu_layers"] = shapes.layers if sizing.num_gpu_layers is None else sizing.num_gpu_layers
        result["resident_kv_bytes"] = sizing.resident_kv_bytes
        session.report("load", 1)

        engine = Engine(model, settings, max_tokens, lambda share: session.advance("prefill", share))
        if spec.device.kind != "cpu":
            unpinned = unpinned_bytes(model) + unpinned_bytes(engine.cache)
            result["host_pinned_bytes"] = model.host_bytes + engine.cache.host_bytes - unpinned
            if unpinned:
                result["notes"].append(
                    f"this host refused to pin {format_bytes(unpinned)} of the offloaded memory, as WSL2 and some "
                    "kernels do. Its copies are slower and do not overlap compute; memory on the card is the same"
                )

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
