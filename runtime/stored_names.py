"""What each of our weights is called in a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

EMBEDDING, FINAL_NORM, HEAD = "embedding", "final_norm", "head"

_MODULES = {  # our fused weight -> the checkpoint's modules, in row order
    EMBEDDING: ["model.embed_tokens"],
    FINAL_NORM: ["model.norm"],
    HEAD: ["lm_head"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
    "attention_norm": ["input_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
}
_BY_FAMILY = {
    "gemma3_text": {
        "out_norm": ["post_attention_layernorm"],
        "mlp_norm": ["pre_feedforward_layernorm"],
        "down_norm": ["post_feedforward_layernorm"],
    },
    "mixtral": {
        "router": ["block_sparse_moe.gate"],
        "gate_up": ["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"],
        "down": ["block_sparse_moe.experts.{}.w2"],
    },
    "qwen3_moe": {
        "router": ["mlp.gate"],
        "gate_up": ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
        "down": ["mlp.experts.{}.down_proj"],
    },
}
# A multimodal checkpoint, as transformers has laid it out at different times.
_TEXT_MODEL = {"language_model.": "", "model.language_model.": "model."}
_OTHER_MODELS = ("vision_tower.", "multi_modal_projector.")


class Key(NamedTuple):
    """One of our weights."""

    name: str
    layer: int | None = None
    expert: int | None = None


def modules_of(key: Key, family: str) -> list[str]:
    name, prefix = key.name.removesuffix("_bias"), "" if key.layer is None else f"model.layers.{key.layer}."
    return [prefix + module.format(key.expert) for module in _BY_FAMILY.get(family, {}).get(name) or _MODULES[name]]


def stored_names(key: Key, family: str, part: str = "weight") -> list[str]:
    return [f"{module}.{'bias' if key.name.endswith('_bias') else part}" for module in modules_of(key, family)]


def in_text_model(stored: str) -> str | None:
    """A tensor's name as the text model alone would store it. None if it is no part of that."""
    for prefix, plain in _TEXT_MODEL.items():
        if stored.startswith(prefix):
            return plain + stored.removeprefix(prefix)
    return None if stored.removeprefix("model.").startswith(_OTHER_MODELS) else stored


def spellings_of(module: str) -> list[str]:
    """A module's name in a text model, and in each layout of a multimodal one."""
    return [module, *(prefix + module.removeprefix(plain) for prefix, plain in _TEXT_MODEL.items())]
