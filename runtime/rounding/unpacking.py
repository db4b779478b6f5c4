"""From the tensors of one module in a 4-bit checkpoint to those of `Rounded`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..config_fields import UnsupportedModel
from .formats import WeightFormat

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in its word, of each of eight neighbours


class Unpacked(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None = None


def unpack(
    kept_as: WeightFormat, words: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
) -> Unpacked:
    """The tensors come in the order of `tensor_index.stored_parts`."""
    if kept_as.stored_by == "compressed-tensors":
        return Unpacked(words.view(torch.uint8), scales, None if zeros is None else _nibbles(zeros.T).T)
    assert zeros is not None
    if kept_as.stored_by == "awq":
        codes, zeros = (_nibbles(each).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for each in (words, zeros))
        return Unpacked(_paired(codes), scales.T, zeros)
    zeros = _nibbles(zeros).T
    if kept_as.stored_by == "gptq":  # its first version stores each zero less 1
        zeros = (zeros + 1) & 15
    if groups is None:
        return Unpacked(words.T.contiguous().view(torch.uint8), scales.T, zeros)
    ranked, order = groups.sort(stable=True)  # so that the columns of a group lie together
    if not torch.equal(ranked.long(), torch.arange(len(groups), device="cpu") // (len(groups) // len(scales))):
        raise UnsupportedModel("the checkpoint has a g_idx whose groups are not all of group_size")
    return Unpacked(_paired(_nibbles(words.T)[:, order]), scales.T, zeros, order)


def _nibbles(words: Tensor) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, 8 * n], from the lowest bits up."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def _paired(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4
