"""How the engine orders its work and where it keeps KV."""

from __future__ import annotations

from dataclasses import dataclass

from .rounding.formats import KV_FORMATS

SCHEDULES = ("layerwise", "streaming", "concat", "gpu_only")
_APPEND_TOKENS = 1024  # enough to keep a card busy, in less memory than a prefill by layer has freed


@dataclass(frozen=True)
class Settings:
    schedule: str = "layerwise"
    chunk: int = 4096  # tokens a step
    num_kv_buffers: int = 4  # ring slots
    num_gpu_blocks: int = 0  # the first blocks of KV, which stay on the card
    block_size: int = 1024  # tokens a block, in all layers
    slot_tokens: int = 16384  # streaming: how much past KV one copy brings back
    preallocate_output: bool = False  # concat only
    chunk_rope: bool = False  # concat only
    compile: bool = False
    kv_format: str = "exact"  # or the bits of keys and values, which is lossy
    borrow_kv: bool = False  # layerwise only: prefill works in the memory of resident KV, which waits on the host
    graphs: bool = True  # whether decode replays CUDA graphs, where the model and the device allow it

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, not {self.schedule!r}")
        if self.kv_format not in KV_FORMATS:
            raise ValueError(f"kv_format must be one of {', '.join(KV_FORMATS)}, not {self.kv_format!r}")
        if self.schedule == "concat" and self.kv_format != "exact":
            raise ValueError(f"kv_format={self.kv_format} needs another schedule: concat keeps KV exact")
        if self.borrow_kv and self.schedule != "layerwise":
            raise ValueError(f"borrow_kv needs the schedule layerwise, not {self.schedule}")
        for key in ("chunk", "num_kv_buffers", "num_gpu_blocks", "block_size", "slot_tokens"):
            least = 0 if key == "num_gpu_blocks" else 1
            if type(value := getattr(self, key)) is not int or value < least:
                raise ValueError(f"{key} must be a whole number of at least {least}, not {value!r}")

    def resident_tokens(self, max_tokens: int) -> int:
        return max_tokens if self.schedule == "gpu_only" else min(self.num_gpu_blocks * self.block_size, max_tokens)

    @property
    def works_by_layer(self) -> bool:
        """Whether prefill takes the whole prompt through one layer before the next."""
        return self.schedule in ("layerwise", "concat")

    @property
    def wants_graphs(self) -> bool:
        return self.graphs and self.schedule != "concat"  # which is a baseline

    @property
    def step_tokens(self) -> int:
        """The most tokens that go through all layers together."""
        return min(self.chunk, _APPEND_TOKENS) if self.works_by_layer else self.chunk
