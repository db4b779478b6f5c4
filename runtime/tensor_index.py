"""Which file holds each tensor of a checkpoint, checked against the architecture from the headers alone."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .architecture import Architecture, UnsupportedModel

EMBEDDING, FINAL_NORM, HEAD = "embedding", "final_norm", "head"

_STORED = {  # our fused weight -> the checkpoint's modules, in row order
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
_FLOATS = ("BF16", "F16", "F32", "F64")


def stored_names(name: str, layer: int | None) -> list[str]:
    prefix = "" if layer is None else f"model.layers.{layer}."
    suffix = "bias" if name.endswith("_bias") else "weight"
    return [f"{prefix}{module}.{suffix}" for module in _STORED[name.removesuffix("_bias")]]


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise UnsupportedModel(f"{folder} has no model.safetensors or {index.name}; other formats are not read")
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnsupportedModel(f"{index} is not a safetensors index: {error!r}") from error


class TensorIndex:
    def __init__(self, folder: Path, shapes: Architecture) -> None:
        self.files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for path in weight_files(folder):
            self._read_header(path)
        table = shapes.vocabulary, shapes.hidden
        wanted: list[tuple[str, int | None, tuple[int, ...]]] = [
            (EMBEDDING, None, table),
            (FINAL_NORM, None, table[1:]),
        ]
        if not shapes.tied_head:
            wanted.append((HEAD, None, table))
        wanted += [(name, i, dims) for i in range(shapes.layers) for name, dims in shapes.layer_shapes().items()]
        unused = set(self.files) - set(stored_names(HEAD, None))
        for name, layer, dims in wanted:
            self._check(stored_names(name, layer), dims)
            unused -= set(stored_names(name, layer))
        if unknown := sorted(name for name in unused if not name.endswith("rotary_emb.inv_freq")):
            raise UnsupportedModel(f"the checkpoint has tensors that its config does not explain, such as {unknown[0]}")

    def _read_header(self, path: Path) -> None:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    if header.get_dtype() not in _FLOATS:
                        raise UnsupportedModel(f"{name} is stored as {header.get_dtype()}, which is not supported")
                    self.files[name], self._shapes[name] = path, tuple(header.get_shape())
        except (OSError, SafetensorError) as error:
            raise UnsupportedModel(f"cannot read {path}, which may be missing or cut short: {error}") from error

    def _check(self, names: list[str], dims: tuple[int, ...]) -> None:
        if missing := [name for name in names if name not in self._shapes]:
            raise UnsupportedModel(f"the checkpoint has no tensor {missing[0]}")
        found = [self._shapes[name] for name in names]
        if any(len(each) != len(dims) or each[1:] != dims[1:] for each in found) or sum(f[0] for f in found) != dims[0]:
            raise UnsupportedModel(f"{', '.join(names)}: stored as {found}, but the config makes {dims} in all")
