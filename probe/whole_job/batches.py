"""Reads a DataLoader's data ahead on the host, to find its largest batches."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

_MOST_BATCHES, _MOST_ELEMENTS, _LONGEST_S = 50_000, 1 << 30, 30
_ALIKE_PICTURES = 16  # batches; pictures are slow to read, and those that were resized or cropped stay alike
_PARTS_COMPARED, _DEEPEST = 4, 6

Shape = tuple[int, ...]
Sizes = tuple[int, ...]  # all elements, the longest side, and the elements of each of the first parts


def _parts(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Its tensors, arrays and texts."""
    if isinstance(batch, str) or isinstance(getattr(batch, "shape", None), tuple):
        yield batch
    elif depth < _DEEPEST:
        if isinstance(batch, list | tuple) and batch and isinstance(batch[0], int | float):
            yield torch.empty(len(batch), device="meta")
        elif isinstance(batch, Mapping | list | tuple):
            for each in batch.values() if isinstance(batch, Mapping) else batch:
                yield from _parts(each, depth + 1)
        elif dataclasses.is_dataclass(batch) or hasattr(batch, "to"):  # such as a batch of graphs
            yield from _parts(getattr(batch, "__dict__", None), depth + 1)


def _shapes(batch: Any) -> list[Shape]:
    return [(len(part),) if isinstance(part, str) else tuple(part.shape) for part in _parts(batch)]


def sizes_of(batch: Any) -> Sizes:
    shapes = _shapes(batch)
    elements = [math.prod(shape) for shape in shapes]
    longest = max((side for shape in shapes for side in shape[len(shape) > 1 :]), default=0)
    of_parts = elements if isinstance(batch, Mapping | tuple | list) and len(elements) <= _PARTS_COMPARED else []
    return sum(elements), longest, *of_parts, *[0] * (_PARTS_COMPARED - len(of_parts))


def is_on_card(batch: Any) -> bool:
    return any(getattr(part, "is_cuda", False) for part in _parts(batch))


def all_ranks_batches(loader: DataLoader[Any]) -> Any:
    """A batch sampler, if the loader's own gives this rank only a share."""
    sampler: Any = loader.batch_sampler
    if getattr(sampler, "num_processes", 1) > 1 and not getattr(sampler, "split_batches", True):  # Accelerate's
        return sampler.batch_sampler
    rows = getattr(sampler, "sampler", None)
    if type(sampler) is BatchSampler and isinstance(rows, DistributedSampler) and rows.num_replicas > 1:
        return BatchSampler(range(len(rows.dataset)), sampler.batch_size, drop_last=False)  # type: ignore[arg-type]
    return None


def _second_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The job's own iterator stays where it is."""
    how: dict[str, Any] = {"collate_fn": loader.collate_fn}
    if loader.worker_init_fn and loader.num_workers and isinstance(loader.dataset, IterableDataset):
        how |= {"num_workers": 1, "worker_init_fn": loader.worker_init_fn}
    if isinstance(loader.dataset, IterableDataset):
        return DataLoader(loader.dataset, loader.batch_size, **how)
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, None, sampler=loader.sampler, **how)
    return DataLoader(loader.dataset, batch_sampler=all_ranks_batches(loader) or loader.batch_sampler, **how)


def has_fixed_batches(loader: DataLoader[Any]) -> bool:
    """Whether every epoch puts the same rows together."""
    sampler: Any = all_ranks_batches(loader) if hasattr(loader.batch_sampler, "num_processes") else loader.batch_sampler
    if sampler is None:
        return not isinstance(loader.dataset, IterableDataset)
    is_in_order = type(sampler) is BatchSampler and isinstance(sampler.sampler, SequentialSampler)
    return is_in_order or getattr(sampler, "batch_size", None) == 1


@dataclasses.dataclass
class ReadAhead:
    larger: list[Any]  # the batches that are larger in some way than those that the job has had
    unread_after: int | None  # how many were read, if there are more
    are_alike: bool  # in their sizes, but for the last, which may be short


def read_ahead(loader: DataLoader[Any], seen: Sizes, *, stops_if_alike: bool = False) -> ReadAhead:
    largest: dict[int, Any] = {}  # by the index of a size
    most, elements, count, kinds, sizes = list(seen), 0, 0, {seen}, seen
    deadline = time.monotonic() + _LONGEST_S
    unread_after: int | None = None
    try:
        with _disable_current_modes():
            for batch in _second_loader(loader):
                kinds.add(sizes)
                are_pictures = count == _ALIKE_PICTURES and any(len(each) > 3 for each in _shapes(batch))
                has_read_enough = count >= _MOST_BATCHES or elements >= _MOST_ELEMENTS or time.monotonic() > deadline
                if has_read_enough or (stops_if_alike and are_pictures and len(kinds) == 1):
                    unread_after = count
                    break
                count, sizes = count + 1, sizes_of(batch)
                elements += sizes[0]
                for index, size in enumerate(sizes):
                    if size > most[index]:
                        most[index], largest[index] = size, batch
    except Exception:  # the job's own dataset, which may not bear a second reader
        unread_after = count
    larger = list({id(batch): batch for batch in largest.values()}.values())
    return ReadAhead(larger, unread_after, are_alike=len(kinds) == 1 and not larger)
