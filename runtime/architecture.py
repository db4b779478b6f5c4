"""A model's shapes, read from its transformers config."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .config_fields import (
    Config,
    NotWrittenOut,
    UnsupportedModel,
    checked,
    count,
    quantization_field,
    trained_tokens,
    windows,
)
from .kv_layout import KVShape
from .rounding.formats import EXACT, MATRICES, WEIGHT_FORMATS, Shape, WeightFormat
from .rounding.quantized import checkpoint_format, quantization_refused
from .settings import Settings
from .stored_names import EMBEDDING, FINAL_NORM, HEAD, Key, modules_of, spellings_of


@dataclass(frozen=True)
class Mixture:
    experts: int  # in each layer
    chosen: int  # by each token
    normalised: bool  # whether the shares of the chosen add up to 1

    @classmethod
    def from_config(cls, config: Config) -> Mixture:
        key = "num_local_experts" if "num_local_experts" in config else "num_experts"
        experts, chosen = count(config, key), count(config, "num_experts_per_tok")
        if chosen > experts:
            raise UnsupportedModel(f"num_experts_per_tok={chosen} is more than the {experts} experts")
        return cls(experts, chosen, config["model_type"] == "mixtral" or bool(config.get("norm_topk_prob")))

    @property
    def slots(self) -> int:
        """In the ring that brings experts from the host: enough for all of one token's to be on their way."""
        return max(self.chosen, 2)


@dataclass(frozen=True)
class WeightSizes:
    layer_bytes: tuple[int, ...]  # of each layer, without its experts
    table_bytes: int  # of the embedding and the head
    fixed_bytes: int  # of weights that never leave the card
    expert_bytes: int  # of one expert
    expert_layers: int


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    mlp: int  # in a mixture, of one expert
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_tokens: int
    norm_eps: float
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    query_scale: float  # beyond the usual one over the root of head_size
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees, its own included; None is all
    mixture: Mixture | None
    checkpoint_format: WeightFormat = EXACT

    @classmethod
    def from_config(cls, config: Config) -> Architecture:
        config = checked(config)
        family, layers = config["model_type"], count(config, "num_hidden_layers")
        heads, hidden = count(config, "num_attention_heads"), count(config, "hidden_size")
        kv_heads, head_size = count(config, "num_key_value_heads", heads), count(config, "head_dim", hidden // heads)
        if heads % kv_heads or head_size % 2:
            raise UnsupportedModel(f"{heads} heads of size {head_size} over {kv_heads} KV heads is not supported")
        attention_bias = family not in ("mistral", "mixtral", "qwen2") and bool(config.get("attention_bias"))
        shapes = cls(
            family=family,
            layers=layers,
            hidden=hidden,
            mlp=count(config, "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=count(config, "vocab_size"),
            trained_tokens=trained_tokens(config),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied_head=bool(config.get("tie_word_embeddings")),
            qkv_bias=attention_bias or family == "qwen2",
            out_bias=attention_bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
            query_scale=(head_size / count(config, "query_pre_attn_scalar")) ** 0.5 if family == "gemma3_text" else 1,
            windows=windows(config, layers),
            mixture=Mixture.from_config(config) if family in ("mixtral", "qwen3_moe") else None,
        )
        return shapes._with_format_of(config)

    def _with_format_of(self, config: Config) -> Architecture:
        modules = (each for key, _ in self.weights() if key.name in MATRICES for each in modules_of(key, self.family))
        stored = checkpoint_format(config, (name for module in modules for name in spellings_of(module)))
        if stored.rounding:
            step = stored.rounding.group or 8  # eight codes make a word
            for columns in (self.hidden, self.mlp, self.heads * self.head_size):
                if columns % step:
                    raise UnsupportedModel(f"a 4-bit weight of {columns} columns has no whole groups of {step}")
        return replace(self, checkpoint_format=stored)

    def weight_format(self, name: str) -> WeightFormat:
        """What the model is kept in, if this format is asked for."""
        if name not in WEIGHT_FORMATS:
            raise ValueError(f"weight_format must be one of {', '.join(WEIGHT_FORMATS)}, not {name!r}")
        if name == "int8" and (self.hidden % 4 or self.mlp % 4 or self.heads * self.head_size % 4):
            raise UnsupportedModel("weight_format=int8 needs weights whose widths are multiples of 4")
        return self.checkpoint_format if self.checkpoint_format.rounding else WEIGHT_FORMATS[name]

    def weight_sizes(self, kept_as: WeightFormat, element_bytes: int) -> WeightSizes:
        layer, expert = (kept_as.packed_bytes(each, element_bytes) for each in (self.layer_shapes(), self.mlp_shapes()))
        tables, norm = self.table_parameters * element_bytes, self.hidden * element_bytes
        return WeightSizes((layer,) * self.layers, tables, norm, expert, self.layers)

    def require_cuda_head_size(self) -> None:
        if self.head_size % 8 or self.head_size > 256:
            raise NotWrittenOut(f"head_dim={self.head_size} is not supported on a GPU, only multiples of 8 up to 256")

    def require_settings(self, settings: Settings) -> None:
        if settings.compile and self.mixture:
            raise UnsupportedModel("compile is not supported for a mixture of experts, whose routing the host reads")
        self.kv_groups[0].require_format(settings.kv_format)

    @property
    def is_gemma(self) -> bool:
        """Gemma scales its embedding, stores each norm's weight less 1, and norms what each half of a layer adds."""
        return self.family == "gemma3_text"

    @property
    def activation(self) -> str:
        return "gelu" if self.is_gemma else "silu"

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Of one token in one layer: its keys, then its values."""
        return 2, self.kv_heads, self.head_size

    @property
    def kv_groups(self) -> tuple[KVShape]:
        return (KVShape(self.heads, self.kv_heads, self.head_size, self.windows),)

    @property
    def experts(self) -> int:
        return self.mixture.experts if self.mixture else 0

    def mlp_shapes(self) -> dict[str, Shape]:
        """An MLP's weights or one expert's, with gate and up fused."""
        return {"gate_up": (2 * self.mlp, self.hidden), "down": (self.hidden, self.mlp)}

    def layer_shapes(self) -> dict[str, Shape]:
        """One layer's weights but its experts, with Q, K and V fused."""
        shapes: dict[str, Shape] = {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "out": (self.hidden, self.heads * self.head_size),
            **({"router": (self.experts, self.hidden)} if self.mixture else self.mlp_shapes()),
            "attention_norm": (self.hidden,),
            "mlp_norm": (self.hidden,),
        }
        biased = {"qkv": self.qkv_bias, "out": self.out_bias, "gate_up": self.mlp_bias, "down": self.mlp_bias}
        shapes |= {f"{name}_bias": shapes[name][:1] for name, has_bias in biased.items() if has_bias}
        if self.qk_norm:
            shapes |= {"q_norm": (self.head_size,), "k_norm": (self.head_size,)}
        if self.is_gemma:
            shapes |= {"out_norm": (self.hidden,), "down_norm": (self.hidden,)}
        return shapes

    def weights(self) -> Iterator[tuple[Key, Shape]]:
        yield Key(EMBEDDING), (self.vocabulary, self.hidden)
        yield Key(FINAL_NORM), (self.hidden,)
        if not self.tied_head:
            yield Key(HEAD), (self.vocabulary, self.hidden)
        for layer in range(self.layers):
            yield from ((Key(name, layer), shape) for name, shape in self.layer_shapes().items())
            for expert in range(self.experts):
                yield from ((Key(name, layer, expert), shape) for name, shape in self.mlp_shapes().items())

    @property
    def table_parameters(self) -> int:
        """The embedding and the output head."""
        return self.vocabulary * self.hidden * (1 if self.tied_head else 2)

    @property
    def parameters(self) -> int:
        layer = sum(map(math.prod, self.layer_shapes().values())) + self.experts * 3 * self.mlp * self.hidden
        return self.layers * layer + self.table_parameters + self.hidden


def written_out(config: Config, *, on_card: bool) -> Architecture | None:
    """None for a model that needs transformers' own layers."""
    try:
        shapes = Architecture.from_config(config)
        if on_card:
            shapes.require_cuda_head_size()
    except NotWrittenOut as error:
        if field := quantization_field(config):
            why = f"the runtime reads quantized weights only for the models that it writes out ({error})"
            raise quantization_refused(config, field, why) from error
        return None
    return shapes
