"""How the engine orders its work and where it keeps KV."""

from __future__ import annotations

from dataclasses import dataclass

SCHEDULES = ("layerwise", "streaming", "concat", "gpu_only")


@dataclass(frozen=True)
class Settings:
    schedule: str = "layerwise"
    chunk: int = 4096  # tokens a step
    num_kv_buffers: int = 4  # ring slots
    num_gpu_blocks: int = 0  # the first blocks of KV, which stay on the card
    block_size: int = 1024  # tokens a block, in all layers
    slot_tokens: int = 16384  # streaming only: how much past KV one copy brings back
    preallocate_output: bool = False  # concat only
    chunk_rope: bool = False  # concat only
    compile: bool = False

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, not {self.schedule!r}")
        for key in ("chunk", "num_kv_buffers", "num_gpu_blocks", "block_size", "slot_tokens"):
            least = 0 if key == "num_gpu_blocks" else 1
            if type(value := getattr(self, key)) is not int or value < least:
                raise ValueError(f"{key} must be a whole number of at least {least}, not {value!r}")

    def resident_tokens(self, max_tokens: int) -> int:
        return max_tokens if self.schedule == "gpu_only" else min(self.num_gpu_blocks * self.block_size, max_tokens)

    def ring_tokens(self, max_tokens: int) -> int:
        """The size of a ring slot."""
        if self.schedule == "streaming":
            return min(self.slot_tokens, max_tokens - self.resident_tokens(max_tokens))
        return max_tokens
