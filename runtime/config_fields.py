"""Reads a transformers config without transformers. Anything that the layer code would get wrong is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

# Each family, with what transformers assumes of it where a config is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "qwen2": {"sliding_window": 4096},
    "qwen3": {"sliding_window": 4096, "head_dim": 128},
    "qwen3_moe": {
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "gemma3_text": {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
}
_TEXT_FAMILIES = {"gemma3": "gemma3_text", "mistral3": "mistral"}  # of multimodal models, where their config is silent
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_LAYER_TYPES = ("full_attention", "sliding_attention")
# As written by transformers, by early releases of compressed-tensors, and by MLX.
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")


class UnsupportedModel(ValueError):
    pass


class NotWrittenOut(UnsupportedModel):
    """Our own layer code would get this model wrong."""


class LeavesInterface(UnsupportedModel):
    """transformers runs this model, but not over our cache."""


class NotInTransformers(UnsupportedModel):
    """transformers has no causal language model for this config."""


def text_config(config: Config) -> Config:
    """Of a multimodal Gemma 3 or Mistral 3, its text model's. Any other config is its own."""
    if not isinstance(family := config.get("model_type"), str) or family not in _TEXT_FAMILIES:
        return config
    _refuse_other_classes(config, f"{family}forconditionalgeneration", f"{family}forcausallm")
    if not isinstance(text := config.get("text_config") or {}, Mapping):
        raise UnsupportedModel(f"the config's text_config must be a mapping, not {text!r}")
    shared = {key: config[key] for key in (*_QUANTIZATION_FIELDS, "tie_word_embeddings") if config.get(key) is not None}
    return {"model_type": _TEXT_FAMILIES[family], **text, **shared, "architectures": None}


def checked(config: Config) -> Config:
    """The text model's config with its family's defaults, if the layer code can run it."""
    config = text_config(config)
    require("model_type", family := config.get("model_type"), *FAMILIES)
    config = FAMILIES[str(family)] | dict(config)
    if family == "gemma3_text":
        require("hidden_activation", config.get("hidden_activation", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            require(key, config.get(key) or None, None)
    else:
        require("hidden_act", config.get("hidden_act", "silu"), "silu", "swish")
    if family == "qwen3_moe":  # every layer is a mixture
        require("decoder_sparse_step", config.get("decoder_sparse_step", 1), 1)
        require("mlp_only_layers", config.get("mlp_only_layers") or [], [])
    for rope in _ropes(config):
        require("rope_type", rope["rope_type"], *ROPE_TYPES)
        share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        require("partial_rotary_factor", share, 1)
    require("is_causal", config.get("is_causal", True), True)
    for kind in config.get("layer_types") or ():
        require("layer_types", kind, *_LAYER_TYPES)
    _refuse_other_classes(config, f"{str(family).removesuffix('_text').replace('_', '')}forcausallm")
    return config


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotWrittenOut(f"{key}={value!r} is not supported, only {', '.join(map(str, supported))}")


def _refuse_other_classes(config: Config, *endings: str) -> None:
    for name in config.get("architectures") or ():
        if not str(name).lower().endswith(endings):
            raise UnsupportedModel(f"the architecture {name!r} is not supported, only the family's own ForCausalLM")


def quantization_field(config: Config) -> str | None:
    """The name of the field that says that the weights are quantized, if there is one. A multimodal model may have it
    in the config of one of its parts."""
    parts = {"": config} | {f"{key}.": value for key, value in config.items() if isinstance(value, Mapping)}
    for prefix, part in parts.items():
        for field in _QUANTIZATION_FIELDS:
            if part.get(field):
                return prefix + field
    return None


def count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    most = 4096 if key in ("num_hidden_layers", "num_experts", "num_local_experts") else 1 << 31
    if type(value) is not int or not 0 < value <= most:
        raise UnsupportedModel(f"the config's {key} must be a whole number from 1 to {most}, not {value!r}")
    return value


def _ropes(config: Config) -> list[dict[str, Any]]:
    """The parameters of RoPE. If each type of layer has its own, those of full attention come first."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_type = [rope[kind] or {} for kind in _LAYER_TYPES if kind in rope] if isinstance(rope, Mapping) else []
    if not all(isinstance(each, Mapping) for each in (rope, *by_type)):
        raise UnsupportedModel(f"the config's RoPE parameters must be a mapping, not {rope!r}")
    return [{"rope_type": each.get("type", "default"), **each} for each in by_type or [rope]]


def trained_tokens(config: Config) -> int:
    tokens, rope = count(config, "max_position_embeddings", 2048), _ropes(config)[0]
    # These scalings are often added to a config whose max_position_embeddings is left as it was.
    if rope["rope_type"] in ("yarn", "dynamic") and isinstance(factor := rope.get("factor"), int | float):
        return max(tokens, int(count(rope, "original_max_position_embeddings", tokens) * factor))
    return tokens


def windows(config: Config, layers: int) -> tuple[int | None, ...]:
    family = config["model_type"]
    slides = config.get("use_sliding_window") if family.startswith("qwen") else family != "llama"
    window = count(config, "sliding_window") if slides and config.get("sliding_window") is not None else None
    if family in ("mixtral", "qwen3_moe"):
        return (window,) * layers
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise UnsupportedModel(f"the config has {len(kinds)} layer_types for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if family == "gemma3_text":
        period = count(config, "sliding_window_pattern", 6)
        return tuple(window if (layer + 1) % period else None for layer in range(layers))
    first = 0 if family == "mistral" else config.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in range(layers))
