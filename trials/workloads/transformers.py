"""Any causal LM, run by transformers' own `generate()`: the peer that our runtime is measured against."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ...runtime import Architecture, UnsupportedModel
from ...runtime.tensor_index import weight_files
from ..errors import BadInput, Unsupported
from ..findings.base import Finding
from ..findings.libraries import NoOutliers, OtherArchitecture, QuantizedWhileLoading, WeightsUntraced
from ..keys import Keys
from ..records.options import Options
from ..records.spec import Generation, TrialSpec
from ..run import Run
from ..worker.session import Session
from . import Workload
from .decoding import Decoding
from .generation import ELEMENT_BYTES, check_host_memory, check_length, why_not_bfloat16
from .model_config import resolve_model, uses_bitsandbytes
from .timing import measure_speed, place_in_plan

MODES = ("plain", "chunked", "offloaded")
_MOST_SEQUENCES = 1 << 16
_OUR_RUNTIME_KEYS = ("runtime", "num_gpu_blocks", "num_kv_buffers", "block_size", "kv_format", "weight_format")


@dataclass(frozen=True)
class TransformersOptions(Options):
    mode: Literal["plain", "chunked", "offloaded"]
    chunk: int
    batch: int = 1


def resolve(keys: Keys, spec: TrialSpec) -> TrialSpec:
    if lacking := why_not_bfloat16(keys, spec):
        spec.notes.append(f"{lacking}, so attention builds its whole score matrix; dtype=float16 does not")
    mode, batch = keys.choice("workload.mode", MODES), keys.whole("batch", 1, _MOST_SEQUENCES)
    generation = resolve_model(keys, spec.notes, bitsandbytes_on=spec.device.kind)
    options = TransformersOptions(mode, keys.get("chunk"), batch)
    spec = replace(spec, generation=generation, options=options)
    try:
        files = weight_files(Path(generation.folder)) if generation.pretrained and generation.folder else []
        weight_bytes, kv_bytes, pinned_bytes = sum(file.stat().st_size for file in files), 0, 0
    except (UnsupportedModel, OSError) as error:
        raise BadInput(f"model.name={generation.model}: {error}") from error
    if ignored := sorted(key for key in keys.given if key.partition(".")[0] in _OUR_RUNTIME_KEYS):
        spec.notes.append(f"workload=transformers ignores {', '.join(ignored)}: only workload=inference has them")
    trained = generation.config.get("max_position_embeddings") or generation.config.get("n_positions")
    try:
        shapes, element = Architecture.from_config(_unquantized(generation)), ELEMENT_BYTES[generation.dtype]
        trained, weight_bytes = shapes.trained_tokens, shapes.parameters * element
        token_bytes = batch * math.prod(shapes.kv_shape) * element  # of one layer
        kv_bytes = generation.tokens * shapes.layers * token_bytes
        pinned_bytes = offloaded_pinned_bytes(generation, options.chunk, shapes.layers, token_bytes)
    except UnsupportedModel:
        pass  # another family, whose KV is not known here
    if isinstance(trained, int):
        check_length(generation, trained, spec.notes)
    if spec.device.kind == "cuda":
        check_host_memory(0, pinned_bytes if mode == "offloaded" else 0, keys.trials_at_once)
    elif spec.real_numbers:
        check_host_memory(weight_bytes, pinned_bytes if mode == "offloaded" else kv_bytes, keys.trials_at_once)
    return spec


def offloaded_pinned_bytes(generation: Generation, chunk: int, layers: int, token_bytes: int) -> int:
    """Host RAM that transformers' offloaded cache pins. `token_bytes` is one token's keys and values in one layer.

    Each pass pins every layer's keys and values anew. PyTorch rounds each up to a power of two, and keeps a freed
    block for that size alone, so every size that the cache has grown through stays pinned.
    """
    last = generation.tokens + generation.new_tokens - 1
    lengths = [*range(chunk, generation.tokens, chunk), generation.tokens]
    sizes = {_power_of_two(length * token_bytes // 2) for length in lengths}
    size = max(sizes)
    while size < last * token_bytes // 2:  # decoding grows it a token at a time
        sizes.add(size := 2 * size)
    return 2 * layers * sum(sizes)


def _power_of_two(size_bytes: int) -> int:
    return 1 << (size_bytes - 1).bit_length()


def _unquantized(generation: Generation) -> dict[str, Any]:
    return {key: value for key, value in generation.config.items() if key != "quantization_config"}


class _RandomWeight:
    """An entry of a state dict that is made on the device when transformers reads it, as it reads a file's."""

    def __init__(self, like: Any, device: str) -> None:
        self._like, self._device = like, device

    def __getitem__(self, _everything: object) -> Any:
        weight = self._like.new_zeros(self._like.shape, device=self._device)
        return weight.normal_(std=0.02) if weight.is_floating_point() else weight


def _load_quantized(generation: Generation, device: str) -> Any:
    import torch
    from transformers.models.auto.configuration_auto import AutoConfig
    from transformers.models.auto.modeling_auto import AutoModelForCausalLM
    from transformers.utils.quantization_config import BitsAndBytesConfig

    from ...probe.integrations.transformers import saved_layout

    placing = {"dtype": getattr(torch, generation.dtype), "device_map": device, "use_kernels": False}
    if generation.pretrained and generation.folder:
        return AutoModelForCausalLM.from_pretrained(generation.folder, trust_remote_code=False, **placing)
    config = AutoConfig.for_model(**_unquantized(generation))
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, dtype=placing["dtype"], trust_remote_code=False)
    torch.manual_seed(generation.seed)
    return type(outline).from_pretrained(
        None,
        config=config,
        state_dict={name: _RandomWeight(like, device) for name, like in saved_layout(outline).items()},
        quantization_config=BitsAndBytesConfig.from_dict(generation.config["quantization_config"]),
        **placing,
    )


def _load(generation: Generation, device: str) -> Any:
    import torch
    from transformers.models.auto.configuration_auto import AutoConfig
    from transformers.models.auto.modeling_auto import AutoModelForCausalLM

    dtype = getattr(torch, generation.dtype)
    try:
        if uses_bitsandbytes(generation.config):
            return _load_quantized(generation, device)
        config = AutoConfig.for_model(**generation.config)
        if generation.pretrained and generation.folder:
            model: Any = AutoModelForCausalLM.from_pretrained(generation.folder, dtype=dtype, trust_remote_code=False)
            return model.to(device)
        torch.manual_seed(generation.seed)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except ValueError as error:
        kind = generation.config.get("model_type")
        raise Unsupported(f"transformers cannot run model_type={kind!r} as a causal LM: {str(error)[:120]}") from error


def _limits_of(model: Any, generation: Generation) -> Iterator[Finding]:
    named, built = generation.config.get("architectures") or [], type(model).__name__
    if named and built not in named:  # as with a vision tower, which the causal LM leaves out
        yield OtherArchitecture(named[0], built)
    if uses_bitsandbytes(generation.config) and not generation.pretrained:
        yield QuantizedWhileLoading()
        if model.config.quantization_config.load_in_8bit:
            yield NoOutliers()


def run(spec: TrialSpec, session: Session) -> Run:
    options = spec.options_as(TransformersOptions)
    generation, mode, figures = spec.generation, options.mode, session.figures
    assert generation is not None
    if mode == "offloaded" and spec.device.kind == "cpu":
        raise Unsupported("workload.mode=offloaded needs a real or virtual GPU: on the CPU use chunked or plain")
    with session.measuring(foreign_code=True):
        import torch
        from transformers.generation.configuration_utils import GenerationConfig

        from .prompts import Prompt

        session.report("load")
        model = _load(generation, spec.device.torch_name)
        session.findings += _limits_of(model, generation)
        figures["batch"] = options.batch
        prompt = Prompt(generation, model.get_input_embeddings().num_embeddings)
        tokens = figures["tokens"] = len(prompt.ids)
        figures["weight_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
        model.generation_config = GenerationConfig(  # greedy, whatever the model's own settings say
            max_new_tokens=generation.new_tokens,
            eos_token_id=sorted(prompt.stop_ids) or None,
            pad_token_id=min(prompt.stop_ids, default=None),
            prefill_chunk_size=None if mode == "plain" else options.chunk,
            cache_implementation={"offloaded": "offloaded", "chunked": "dynamic"}.get(mode),
        )

        decoding = Decoding(session)

        def generate(prefilled: Callable[[], None]) -> list[int]:
            def watch(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                if so_far.shape[1] == tokens:
                    prefilled()
                decoding.at_token(so_far.shape[1])
                return scores

            ids = prompt.ids.repeat(options.batch, 1).to(model.device)
            out = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[watch])
            return out[0, tokens:].tolist()

        chunks = 1 if mode == "plain" else math.ceil(tokens / options.chunk)
        shares = (done / chunks for done in range(1, chunks + 1))
        hook = model.register_forward_hook(lambda *_: session.advance("prefill", next(shares, 0)))
        first_request = place_in_plan(session)
        session.report("prefill")
        before = session.gpu and (session.gpu.counters.h2d_bytes, session.gpu.counters.d2h_bytes)
        with decoding.leaping():
            token_ids = generate(lambda: session.report("decode"))
        leapt_s, *leapt_bytes = decoding.left_out()
        session.decoded(len(token_ids), leapt_s)
        hook.remove()
    if figures.get("peak_live_bytes", math.inf) < figures["weight_bytes"]:
        session.findings.append(WeightsUntraced())
    if session.gpu and before:
        figures["h2d_bytes"] = session.gpu.counters.h2d_bytes - before[0] + round(leapt_bytes[0])
        figures["d2h_bytes"] = session.gpu.counters.d2h_bytes - before[1] + round(leapt_bytes[1])
    if spec.real_numbers:
        figures.update(prompt.answer(token_ids))
    figures.update(measure_speed(session, generation, tokens, generate, first_request))
    return session.run()


WORKLOAD = Workload(TransformersOptions, resolve, run)
