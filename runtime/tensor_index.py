"""Which file holds each tensor of a checkpoint, checked against the architecture from the headers alone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from .architecture import Architecture
from .config_fields import UnsupportedModel
from .hub import GGUF_REFUSED
from .rounding.formats import EXACT, MATRICES, Shape, WeightFormat
from .stored_names import HEAD, Key, in_text_model, stored_names

_FLOATS, _WORDS = ("BF16", "F16", "F32", "F64"), ("I32",)
_NEEDLESS = ("rotary_emb.inv_freq", ".weight_shape")


class Stored(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: Shape


class Part(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    shape: Shape  # for a fused weight, of all its modules together
    rows_axis: int | None = 0  # along which they join; None where each has the whole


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
            for part in stored_parts(shapes.checkpoint_format if key.name in MATRICES else EXACT, shape):
                self._check(names := stored_names(key, shapes.family, part.name), part)
                unused.difference_update(names)
        if unknown := sorted(name for name in unused if not self._is_needless(name)):
            raise UnsupportedModel(f"the checkpoint has tensors that its config does not explain, such as {unknown[0]}")

    def _is_needless(self, name: str) -> bool:
        """AutoGPTQ saved a bias of zeros for every weight, and the group of each column even if they are in order."""
        stored = self._tensors[name]
        if not (
            self.architecture.checkpoint_format.stored_by.startswith("gptq") and name.endswith((".bias", ".g_idx"))
        ):
            return name.endswith(_NEEDLESS)
        if stored.dtype not in ("F16", "F32", "I32"):
            return False
        with safe_open(stored.file, framework="numpy") as file:
            numbers = file.get_tensor(stored.name)
        return not (numbers.any() if name.endswith(".bias") else (numbers[1:] < numbers[:-1]).any())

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

    def _check(self, names: list[str], part: Part) -> None:
        for name in names:
            if name not in self._tensors:
                raise UnsupportedModel(f"the checkpoint has no tensor {name}")
            if (dtype := self._tensors[name].dtype) not in part.dtypes:
                raise UnsupportedModel(f"{name} is stored as {dtype}, which is not supported")
        found, axis = [self._tensors[name].shape for name in names], part.rows_axis
        if axis is None:
            matches = all(each == part.shape for each in found)
        else:
            rest = [each[:axis] + each[axis + 1 :] for each in (part.shape, *found)]
            is_alike = all(len(each) == len(part.shape) for each in found) and len(set(rest)) == 1
            matches = is_alike and sum(each[axis] for each in found) == part.shape[axis]
        if not matches:
            raise UnsupportedModel(f"{', '.join(names)}: stored as {found}, but the config makes {part.shape} in all")


def stored_parts(kept_as: WeightFormat, shape: Shape) -> list[Part]:
    """What a weight is stored as: its numbers, or its codes, scales and zeros. A word holds eight codes or zeros."""
    if (rounding := kept_as.rounding) is None:
        return [Part("weight", _FLOATS, shape)]
    rows, columns = shape
    groups = columns // (rounding.group or columns)
    if kept_as.stored_by == "compressed-tensors":
        zeros = [Part("weight_zero_point", _WORDS, (rows // 8, groups))] if rounding.zero is None else []
        return [
            Part("weight_packed", _WORDS, (rows, columns // 8)),
            Part("weight_scale", _FLOATS, (rows, groups)),
            *zeros,
        ]
    codes = (columns, rows // 8) if kept_as.stored_by == "awq" else (columns // 8, rows)
    return [
        Part("qweight", _WORDS, codes, 1),
        Part("scales", _FLOATS, (groups, rows), 1),
        Part("qzeros", _WORDS, (groups, rows // 8), 1),
        *([Part("g_idx", _WORDS, (columns,), None)] if rounding.is_reordered else []),
    ]
