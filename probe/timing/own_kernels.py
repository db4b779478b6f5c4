"""The work of our runtime's Triton kernels, where it is not one pass over their arguments.

Instructions are those of a kernel's inner loop for each stored number, counted in its compiled code.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...devices.device import Device
from .work import Rates, Work, spans_of

PRODUCT = "_product"
PRODUCT_INSTRUCTIONS = {"exact": 3.4, 8: 4.1, 4: 4.8}
ATTEND_INSTRUCTIONS = {"exact": 3.9, 8: 8.3, 4: 8.0}
INSTRUCTIONS_A_QUERY = 1.3  # more, for each query of a KV head, where Triton uses no tensor cores
_ISSUED_A_CYCLE = 0.57 * 128  # by an SM: the share of its limit that a product in 4 bits reached on an H100


def work_of(card: Device, kernel: str, arguments: Mapping[str, Any], typical_length: int | None) -> Work | None:
    """A kernel in a graph reads the sequence's length on the card, so it is timed at `typical_length`, or else full."""
    if kernel == "_store":
        return Work(spans_of([arguments["kv"]] * 2))
    if kernel == PRODUCT:
        inputs, numbers = len(arguments["x"]), arguments["rows"] * arguments["COLUMNS"]
        matrix = spans_of(arguments[name] for name in ("codes", "scales", "zeros"))
        spans = _scaled(matrix, 1 if arguments["chosen"] is None else inputs)
        instructions = inputs * numbers * PRODUCT_INSTRUCTIONS.get(arguments["BITS"], PRODUCT_INSTRUCTIONS["exact"])
        return Work(spans + spans_of((arguments["x"], arguments["out"])), _seconds(card, instructions))
    if kernel != "_attend_split":
        return None
    tokens = rows = arguments["rows"]
    if arguments["position"] is not None and typical_length:
        tokens = min(typical_length, rows)
    each = sum(ATTEND_INSTRUCTIONS.get(arguments[bits], ATTEND_INSTRUCTIONS["exact"]) for bits in ("K_BITS", "V_BITS"))
    if card.capability < (8, 0) or arguments["q"].itemsize > 2:
        each += 2 * INSTRUCTIONS_A_QUERY * arguments["PADDED_QUERIES"]
    keys = tokens * arguments["q"].shape[1] // arguments["QUERIES"] * arguments["PADDED_SIZE"]
    stored = spans_of(arguments[name] for name in ("k_codes", "k_scales", "v_codes", "v_scales"))
    return Work(_scaled(stored, tokens / rows) + spans_of([arguments["split_out"]]), _seconds(card, keys * each))


def _scaled(spans: list[int], factor: float) -> list[int]:
    return [round(number * factor) if index % 2 else number for index, number in enumerate(spans)]


def _seconds(card: Device, instructions: float) -> float:
    return instructions / _ISSUED_A_CYCLE / Rates.of(card).sm_cycles if card.float_tflops else 0
