"""Reads a loader's samples ahead on the host, and measures each as its own collate function leaves it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from ..leaping.sizes import Sizes, is_on_card, parts_of, sizes_of

MOST_READ, MOST_ELEMENTS, LONGEST_S = 200_000, 1 << 32, 30
_ALIKE = 256  # samples from all over the data, which settle it where unlike ones could not be stacked
_GOLDEN = (math.sqrt(5) - 1) / 2

Indices = Sequence[Any]


def batch_of(loader: DataLoader[Any], indices: Indices) -> Any:
    """As the loader would make it."""
    dataset = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[indices[0]])
    several = getattr(dataset, "__getitems__", None)
    return loader.collate_fn(several(list(indices)) if several else [dataset[index] for index in indices])


def _spread(indices: Indices) -> Iterator[Any]:
    """All of them, in an order whose every beginning covers the whole range."""
    count = len(indices)
    stride = next(each for each in range(max(int(count * _GOLDEN), 1), 2 * count + 2) if math.gcd(each, count) == 1)
    return (indices[(count - 1 + number * stride) % count] for number in range(count))


def _measure_of(loader: DataLoader[Any], first: Any) -> Callable[[Any], Sizes]:
    """A collate function may tokenize, load or cut. On the card it would take memory, and some need pairs."""
    if not is_on_card(loader.dataset[first]):
        for copies in (1, 2):
            try:
                if not is_on_card(batch_of(loader, [first] * copies)):
                    return lambda index, copies=copies: sizes_of(batch_of(loader, [index] * copies))
            except Exception:  # the job's own function, which may refuse a batch of this size
                continue
    return lambda index: sizes_of(loader.dataset[index])


def _must_be_alike(loader: DataLoader[Any], index: Any) -> bool:
    """Whether the collate function refuses a batch in which one sample is a little shorter."""
    sample = loader.dataset[index]
    arrays = [part for part in parts_of(sample) if len(getattr(part, "shape", ())) and part.shape[-1] > 1]
    if loader.batch_sampler is None or not arrays or is_on_card(sample):
        return False
    largest = max(arrays, key=lambda part: math.prod(part.shape))
    shorter = tree_map(lambda part: part[..., 1:] if part is largest else part, sample)
    try:
        loader.collate_fn([sample, sample])
    except Exception:
        return False
    try:
        loader.collate_fn([sample, shorter])
    except Exception:
        return True
    return False


@dataclass
class Rows:
    sizes: dict[Any, Sizes] = field(default_factory=dict)  # by index, of those that were read
    is_whole: bool = True  # those stand for all

    @property
    def are_alike(self) -> bool:
        return len(set(self.sizes.values())) <= 1


def read_rows(loader: DataLoader[Any], batches: list[Indices], *, is_shuffled: bool) -> Rows:
    """Those of an epoch's batches. Where samples have to be alike to be stacked, one stands for its batch."""
    stacks = len(batches[0]) > 1 and _must_be_alike(loader, batches[0][0])
    is_by_batch = stacks and not is_shuffled
    indices = [batch[0] for batch in batches] if is_by_batch else [index for batch in batches for index in batch]
    rows, measure, kinds = Rows(), _measure_of(loader, indices[0]), {}
    deadline, elements = time.monotonic() + LONGEST_S, 0
    for count, index in enumerate(_spread(indices)):
        if stacks and is_shuffled and count == _ALIKE and len(kinds) == 1:
            break
        if count >= MOST_READ or elements >= MOST_ELEMENTS or time.monotonic() > deadline:
            rows.is_whole = False
            break
        sizes = measure(index)
        rows.sizes[index] = kinds.setdefault(sizes, sizes)
        elements += sizes[0]
    if is_by_batch:
        rows.sizes |= {index: rows.sizes[batch[0]] for batch in batches if batch[0] in rows.sizes for index in batch}
    return rows
