"""A diffusers pipeline downloads its whole repository before it loads a model. Here it leaves the weights out."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ..hooks import Hooks
from .wrapping import Arguments, wrap

_MODULE = "diffusers.pipelines.pipeline_utils"
_WEIGHTS = ("*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack")


def install(hooks: Hooks) -> None:
    wrap(hooks, _MODULE, "snapshot_download", ("ignore_patterns",), _download_without_weights)
    wrap(hooks, _MODULE, "_identify_model_variants", ("folder", "variant"), _find_variants)


def _download_without_weights(download: Callable[[], str], arguments: Arguments) -> str:
    arguments["ignore_patterns"] = [*(arguments["ignore_patterns"] or ()), *_WEIGHTS]
    return download()


def _find_variants(find: Callable[[], dict[str, str]], arguments: Arguments) -> dict[str, str]:
    """The models that have weights of the variant, such as fp16. If none has, all are taken to."""
    if (found := find()) or arguments["variant"] is None:
        return found
    return {config.parent.name: arguments["variant"] for config in Path(arguments["folder"]).glob("*/config.json")}
