"""What is known of each tensor's values on the shapes-only virtual GPU, within a cap on host RAM.

The record hangs on the tensor's storage, so views share it, and its host memory is freed with the tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from ...devices.units import KIB, MIB
from .source_lines import Site

_CPU = torch.device("cpu")
_RECORD, _COUNTED_AT = "_alloclab_values", "_alloclab_counted_at"


class Certainty(IntEnum):
    """A result is as certain as the least certain of its inputs."""

    UNKNOWN = 0  # nobody computed it: weights, activations and anything large
    GUESSED = 1  # holds a placeholder, or was computed from one
    SPREAD = 2  # comes of indices that were spread evenly over every choice
    HEALTHY = 3  # comes of taking unknown numbers to be finite
    EXACT = 4


@dataclass(frozen=True)
class Limits:
    most_floats: int = 1 << 16  # elements of one tensor
    most_integers: int = 1 << 22
    most_ids: int = 1 << 25  # of integers with one or two dimensions, such as tokens and edges
    most_routing_integers: int = 1 << 26  # a one-hot mask is tokens x choices a token x experts
    # Each kind of value stops when all values together reach its cap. Floats steer least, so they stop first.
    float_cap_bytes: int = 128 * MIB
    integer_cap_bytes: int = 768 * MIB
    cap_bytes: int = 1024 * MIB  # for routing, and for tiny tensors such as counters and flags
    tiny_bytes: int = 4 * KIB


@dataclass(slots=True)
class _Record:
    certainty: Certainty
    constant: Tensor | None = None  # every element has this value, which takes no memory
    data: _Data | None = None


class _Data:
    """A host copy of a device storage, counted against its store's cap while it lives."""

    def __init__(self, storage: torch.UntypedStorage, store: ValueStore) -> None:
        self.storage, self.size_bytes, self._store = storage, storage.nbytes(), store
        store.held_bytes += self.size_bytes

    def __del__(self) -> None:
        self._store.held_bytes -= self.size_bytes

    def view_as(self, tensor: Tensor) -> Tensor:
        view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
        return view.set_(self.storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_NOTHING_KNOWN = _Record(Certainty.UNKNOWN)
_UNWRITTEN = _Record(Certainty.UNKNOWN)  # as torch.empty leaves it
_FROM_KERNEL = _Record(Certainty.UNKNOWN)  # as a Triton kernel leaves it
_PLAIN = _Record(Certainty.EXACT)  # an empty tensor, or a host tensor that never was on the card


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def placeholder(tensor: Tensor) -> Tensor:
    """Stands for each unknown element: 0 is a valid index, and 1.0 survives a logarithm and a division."""
    return torch.full((), 1.0 if is_float(tensor) else 0, dtype=tensor.dtype, device=_CPU)


def _record(tensor: Tensor) -> _Record:
    if tensor.layout != torch.strided:
        return _NOTHING_KNOWN
    if not tensor.numel():
        return _PLAIN
    storage = tensor.untyped_storage()
    record = getattr(storage, _RECORD, _UNWRITTEN if tensor.is_cuda else _PLAIN)
    resized = record.data is not None and record.data.size_bytes != storage.nbytes()
    retyped = record.constant is not None and record.constant.dtype != tensor.dtype
    return _NOTHING_KNOWN if resized or retyped else record


class Writes:
    """The storages on the card that were written between `start` and `stop`, as by the capture of a CUDA graph."""

    def __init__(self) -> None:
        self.storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def start(self) -> None:
        _open_writes.append(self)

    def stop(self) -> None:
        if self in _open_writes:
            _open_writes.remove(self)
        self.forget()  # a capture runs nothing

    @contextmanager
    def noting(self) -> Iterator[None]:
        """For work that does run."""
        _open_writes.append(self)
        try:
            yield
        finally:
            _open_writes.remove(self)

    def forget(self) -> None:
        for storage in self.storages.values():
            setattr(storage, _RECORD, _NOTHING_KNOWN)


_open_writes: list[Writes] = []


def _attach(tensor: Tensor, record: _Record) -> None:
    if tensor.layout == torch.strided and tensor.numel():
        storage = tensor.untyped_storage()
        setattr(storage, _RECORD, record)
        for writes in _open_writes:
            if tensor.is_cuda:
                writes.storages[id(storage)] = storage


def _is_whole(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes >= tensor.untyped_storage().nbytes()


def certainty_of(tensor: Tensor) -> Certainty:
    return _record(tensor).certainty


def is_unknown(value: object) -> bool:
    """Whether it is a plain tensor of floats on the card, none of which anybody computed. Nearly every one is."""
    if not (isinstance(value, Tensor) and value.is_cuda and value.layout is torch.strided and not value.is_nested):
        return False
    record = getattr(value.untyped_storage(), _RECORD, _UNWRITTEN)
    return record.certainty is Certainty.UNKNOWN and value.is_floating_point() and value.numel() > 0


def counted_at(indices: Tensor) -> Site | None:
    """The line where a guessed mask decided how many of these indices there are, if one did."""
    return getattr(indices.untyped_storage(), _COUNTED_AT, None) if indices.layout == torch.strided else None


def note_count(indices: Tensor, site: Site) -> None:
    setattr(indices.untyped_storage(), _COUNTED_AT, site)


def uniform_value(tensor: Tensor) -> Tensor | None:
    """The value of every element as a host scalar, if they are known to be all the same."""
    record = _record(tensor)
    if tensor.is_cuda and record.data is None:
        return placeholder(tensor) if record.constant is None else record.constant
    return read(tensor).reshape(()) if tensor.numel() == 1 else None


def read(tensor: Tensor) -> Tensor:
    """The values as a host tensor, with placeholders for unknown ones. It must not be written to."""
    if not tensor.is_cuda:
        return tensor
    record = _record(tensor)
    if record.data is not None:
        return record.data.view_as(tensor)
    return (placeholder(tensor) if record.constant is None else record.constant).expand(tensor.shape)


def forget(tensor: Tensor) -> None:
    if _open_writes or tensor.layout is not torch.strided or not tensor.numel():
        _attach(tensor, _NOTHING_KNOWN)
    else:
        setattr(tensor.untyped_storage(), _RECORD, _NOTHING_KNOWN)


def note_kernel_write(tensor: Tensor) -> None:
    _attach(tensor, _FROM_KERNEL)


def is_from_kernel(tensor: Tensor) -> bool:
    return _record(tensor) is _FROM_KERNEL


def mark(tensor: Tensor, certainty: Certainty) -> None:
    """Says how certain the values just written to the tensor are. The rest of its storage may be less so."""
    record = _record(tensor)
    if not _is_whole(tensor):
        certainty = min(certainty, record.certainty)
    _attach(tensor, _Record(certainty, record.constant, record.data))


def set_constant(tensor: Tensor, value: Tensor, certainty: Certainty) -> bool:
    """Gives every element one value. Returns False for a view of part of a storage, which cannot be kept that way."""
    if not _is_whole(tensor):
        return False
    _attach(tensor, _Record(certainty, constant=value.reshape(()).to(tensor.dtype, copy=True)))
    return True


class ValueStore:
    """Holds values element by element, which is what takes host RAM."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held_bytes = 0
        self.refused = 0  # tensors that were small enough, but came when the cap was reached

    def most_elements(self, tensor: Tensor, certainty: Certainty, *, of_a_mask: bool = False) -> int:
        """`of_a_mask`: its floats stand for a mask, as those of 0 and -inf that attention takes."""
        if certainty == Certainty.SPREAD:
            return self.limits.most_integers if is_float(tensor) else self.limits.most_routing_integers
        if is_float(tensor):
            return self.limits.most_integers if of_a_mask and tensor.dim() <= 2 else self.limits.most_floats
        is_ids = tensor.dim() <= 2 and certainty == Certainty.EXACT
        return self.limits.most_ids if is_ids else self.limits.most_integers

    def is_small(self, tensor: Tensor, certainty: Certainty = Certainty.GUESSED, *, of_a_mask: bool = False) -> bool:
        most = self.most_elements(tensor, certainty, of_a_mask=of_a_mask)
        return tensor.layout == torch.strided and tensor.numel() <= most

    def admits(self, tensor: Tensor, certainty: Certainty, *, of_a_mask: bool = False) -> bool:
        """Whether the values of the tensor's whole storage can be kept."""
        if tensor.layout != torch.strided:
            return False
        if not tensor.is_cuda or _record(tensor).data is not None:
            return True
        size_bytes = tensor.untyped_storage().nbytes()
        if size_bytes > self.most_elements(tensor, certainty, of_a_mask=of_a_mask) * tensor.element_size():
            return False
        if certainty == Certainty.SPREAD or size_bytes <= self.limits.tiny_bytes:
            cap_bytes = self.limits.cap_bytes
        else:
            cap_bytes = self.limits.float_cap_bytes if is_float(tensor) else self.limits.integer_cap_bytes
        if self.held_bytes + size_bytes > cap_bytes:
            self.refused += 1
            return False
        return True

    def writable(self, tensor: Tensor) -> Tensor:
        """The values as a host tensor that can be changed in place. Call `mark` after changing it."""
        record = _record(tensor)
        if not tensor.is_cuda:
            return tensor
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
        if record.data is not None:
            return record.data.view_as(tensor)
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=_CPU)
        whole = torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage)
        whole.fill_(placeholder(tensor) if record.constant is None else record.constant)
        data = _Data(storage, self)
        certainty = Certainty.EXACT if record is _UNWRITTEN else max(record.certainty, Certainty.GUESSED)
        _attach(tensor, _Record(certainty, data=data))
        return data.view_as(tensor)

    def write(self, tensor: Tensor, value: Tensor, certainty: Certainty) -> None:
        """Sets the tensor's values. It may keep `value` itself, so nothing else may use that afterwards."""
        same_layout = (value.dtype, value.shape, value.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
        if same_layout and tensor.is_cuda and _is_whole(tensor) and _is_whole(value) and value.is_contiguous():
            _attach(tensor, _Record(certainty, data=_Data(value.untyped_storage(), self)))
        else:
            self.writable(tensor).copy_(value)
            mark(tensor, certainty)
