"""One file for each library that alloclab adapts. Each has a docstring, the `RELEASES` that tests run, and `install`.

`install` is called whether or not the job has the library, so it wraps `lazily`, and never imports the library itself.
"""

from __future__ import annotations

import ast
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Integration:
    """Its words and releases are read from its source, since importing it may import torch."""

    name: str  # of its file
    is_a_guard: bool = False  # it is installed as any Python of a rehearsal starts, and not when torch is imported

    def _source(self) -> ast.Module:
        return ast.parse(Path(__file__).with_name(f"{self.name}.py").read_text())

    @property
    def description(self) -> str:
        return ast.get_docstring(self._source()) or ""

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]

    @property
    def releases(self) -> tuple[str, ...]:
        assignments = (node for node in self._source().body if isinstance(node, ast.Assign))
        return next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "RELEASES")

    def install(self, given: Any) -> None:
        """A guard is given the rehearsal's `Guards`, and any other the trial's `Parts`."""
        importlib.import_module(f".{self.name}", __name__).install(given)


INTEGRATIONS = (
    Integration("accelerate"),
    Integration("aiohttp", is_a_guard=True),
    Integration("bitsandbytes"),
    Integration("deepspeed"),
    Integration("diffusers"),
    Integration("flash_attn"),
    Integration("httpx", is_a_guard=True),
    Integration("huggingface_hub", is_a_guard=True),
    Integration("lightning"),
    Integration("safetensors"),
    Integration("torchvision"),
    Integration("transformers"),
    Integration("transformers_4"),
    Integration("triton"),
    Integration("urllib3", is_a_guard=True),
    Integration("vllm"),
    Integration("vllm_requests"),
)
