"""What to do with a model that a workload refuses. Each route is one that works for that kind of model."""

from __future__ import annotations

from typing import Any

from ...runtime import UnsupportedModel
from ...runtime.architecture import written_out
from ...runtime.config_fields import LeavesInterface, NotInTransformers, quantization_field
from ...runtime.rounding.quantized import method_of

# Those that vLLM has been seen to size on the virtual GPU from a config alone.
_SIZED_BY_VLLM = ("awq", "gptq", "fp8", "mxfp4")
_UNQUANTIZED = "To measure the model in 16 bits, give a copy of its config.json without that field"


def for_quantized(config: dict[str, Any]) -> str:
    """For one that the workload at hand does not read."""
    method = method_of(config, quantization_field(config) or "")
    if method == "bitsandbytes":
        return "Use workload=transformers, which reads it"
    if _runtime_reads(config):
        return "Use workload=inference, which reads it"
    if method in _SIZED_BY_VLLM and _is_usual(config.get("quantization_config") or {}):
        return (
            "No workload of ours reads it. vLLM sizes this format from the config alone: run "
            f"`alloclab -- vllm serve FOLDER --skip-tokenizer-init`. {_UNQUANTIZED}"
        )
    return f"alloclab knows no way to measure it from its config. {_UNQUANTIZED}"


def _is_usual(settings: dict[str, Any]) -> bool:
    """AWQ and GPTQ also have other widths and layouts."""
    return settings.get("bits", 4) == 4 and str(settings.get("version", "")).lower() not in ("gemv", "gemv_fast")


def _runtime_reads(config: dict[str, Any]) -> bool:
    try:
        return written_out(config, on_card=True) is not None
    except UnsupportedModel:
        return False


def with_route(error: UnsupportedModel) -> str:
    """The runtime's refusal of one that is not quantized."""
    if isinstance(error, LeavesInterface):
        return f"{error}. Use workload=transformers workload.mode=plain, which leaves its cache and attention alone"
    if isinstance(error, NotInTransformers):
        return f"{error}. No workload of ours runs it: measure a script that does, with `alloclab -- python SCRIPT`"
    return str(error)
