"""Which file holds each tensor of a checkpoint, checked against the architecture from the headers alone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from .architecture import Architecture
from .config_fields import UnsupportedModel
from .hub import GGUF_REFUSED
from .rounding.formats import MATRICES, Rounding, Shape
from .stored_names import HEAD, Key, in_text_model, stored_names

CODES, SCALES, ZEROS = "weight_packed", "weight_scale", "weight_zero_point"  # the parts of a 4-bit weight
_FLOATS, _WORDS = ("BF16", "F16", "F32", "F64"), ("I32",)
_NEEDLESS = ("rotary_emb.inv_freq", ".weight_shape")


class Stored(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: Shape


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        others = GGUF_REFUSED if any(folder.glob("*.gguf")) else "other formats are not read"
        raise UnsupportedModel(f"{folder} has no model.safetensors or {index.name}; {others}")
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnsupportedModel(f"{index} is not a safetensors index: {error!r}") from error


class TensorIndex:
    def __init__(self, folder: Path, shapes: Architecture) -> None:
        self.architecture = shapes
        self._tensors: dict[str, Stored] = {}
        for path in weight_files(folder):
            self._read_header(path)
        unused = set(self._tensors) - set(stored_names(Key(HEAD), shapes.family))
        for key, shape in shapes.weights():
            rounding = shapes.checkpoint_format.rounding if key.name in MATRICES else None
            for part, dtypes, dims in _parts(shape, rounding):
                self._check(names := stored_names(key, shapes.family, part), dtypes, dims)
                unused.difference_update(names)
        if unknown := sorted(name for name in unused if not name.endswith(_NEEDLESS)):
            raise UnsupportedModel(f"the checkpoint has tensors that its config does not explain, such as {unknown[0]}")

    def find(self, key: Key, part: str = "weight") -> list[Stored]:
        """The tensors that make up a fused weight, in row order."""
        return [self._tensors[name] for name in stored_names(key, self.architecture.family, part)]

    def _read_header(self, path: Path) -> None:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if plain := in_text_model(name):
                        header = file.get_slice(name)
                        self._tensors[plain] = Stored(path, name, header.get_dtype(), tuple(header.get_shape()))
        except (OSError, SafetensorError) as error:
            raise UnsupportedModel(f"cannot read {path}, which may be missing or cut short: {error}") from error

    def _check(self, names: list[str], dtypes: tuple[str, ...], dims: Shape) -> None:
        for name in names:
            if name not in self._tensors:
                raise UnsupportedModel(f"the checkpoint has no tensor {name}")
            if (dtype := self._tensors[name].dtype) not in dtypes:
                raise UnsupportedModel(f"{name} is stored as {dtype}, which is not supported")
        found = [self._tensors[name].shape for name in names]
        if any(len(each) != len(dims) or each[1:] != dims[1:] for each in found) or sum(f[0] for f in found) != dims[0]:
            raise UnsupportedModel(f"{', '.join(names)}: stored as {found}, but the config makes {dims} in all")


def _parts(shape: Shape, rounding: Rounding | None) -> list[tuple[str, tuple[str, ...], Shape]]:
    """What a weight is stored as. A word holds the codes of eight columns, or the zeros of eight rows."""
    if rounding is None:
        return [("weight", _FLOATS, shape)]
    rows, columns = shape
    groups = columns // (rounding.group or columns)
    zeros = [(ZEROS, _WORDS, (rows // 8, groups))] if rounding.zero is None else []
    return [(CODES, _WORDS, (rows, columns // 8)), (SCALES, _FLOATS, (rows, groups)), *zeros]
