"""The key-value store through which ranks meet, for a rank that has no others to wait for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from torch._C._distributed_c10d import Store

_NCCL_ID_BYTES = 128


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class LoneStore(Store):
    """Takes TCPStore's arguments, and opens no socket."""

    refuse: ClassVar[Callable[..., NoReturn]]
    _alive: ClassVar[list[LoneStore]] = []  # C++ may hold a store after Python has let go of its methods

    def __init__(self, host_name: str = "", port: int = 0, world_size: int | None = None, *_: Any, **__: Any) -> None:
        super().__init__()
        self.host, self.port, self._ranks = host_name, port, max(world_size or 1, 1)
        self._values: dict[str, bytes] = {}
        self._alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _as_bytes(value)

    def get(self, key: str) -> bytes:
        if key in self._values:
            return self._values[key]
        if "/cuda/" in key:  # a group's first rank would have left NCCL's id here
            return bytes(_NCCL_ID_BYTES)
        LoneStore.refuse("waits_for_key", key=key)

    def add(self, key: str, value: int) -> int:
        total = int(self._values.get(key, 0)) + value * self._ranks
        self.set(key, str(total))
        return total

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        if self._values.get(key, b"") == _as_bytes(expected_value):
            self.set(key, desired_value)
        return self._values.get(key, _as_bytes(expected_value))

    def wait(self, *_: Any) -> None:  # type: ignore[override]
        pass

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> LoneStore:
        return self
