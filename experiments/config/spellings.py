"""Other ways in which people write a value: 64k, 90%, bf16, RTX3090. What is not recognised is left as it is."""

from __future__ import annotations

import re
from decimal import Decimal

from ...devices.presets import choices_of
from ...trials.keys import GROUPS

_COUNTS = ("tokens", "new_tokens", "chunk", "chunk_size", "block_size", "runtime.slot_tokens", "model.tokens")
_COUNT_UNITS = {"k": 1 << 10, "m": 1 << 20}  # as context lengths are quoted: 64k is 65,536
_NUMBER = r"(\d{1,12}(?:\.\d{1,12})?)"
_DTYPES = {
    "bfloat16": ("bf16", "bfloat"),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
}
_NICKNAMES = {
    "device": {"gpu": "cuda", "cuda0": "cuda"},
    "allocator": {"expandablesegments": "expandable", "cudamallocasync": "async", "native": "caching"},
    "workload": {"hf": "transformers"},
    "model": {"llama318b": "llama3_8b", "llama8b": "llama3_8b"},
}
_MAKERS_WORDS = r"nvidia|geforce|tesla|sxm[45]?|hbm[23]e?"  # in names as nvidia-smi prints them


def respell(key: str, value: str) -> str:
    """`value` is in Hydra's grammar, and may hold several: `a,b`, `choice(a,b)` or `range(a,b,c)`."""
    return re.sub(r"[^,()]+", lambda item: _respell_one(key, item[0].strip()) or item[0], value)


def _respell_one(key: str, item: str) -> str | None:
    if key in _COUNTS:
        return _count(item)
    if key == "utilization" and (percent := re.fullmatch(rf"{_NUMBER} ?%", item)):
        return f"{Decimal(percent[1]) / 100:f}"
    if key == "dtype":
        word = item.lower().removeprefix("torch.")
        return next((name for name, others in _DTYPES.items() if word in (name, *others)), None)
    if key in (*GROUPS, "experiment"):
        return _choice(key, item)
    return None


def _count(item: str) -> str | None:
    if match := re.fullmatch(rf"{_NUMBER} ?([km])", item.lower()):
        count = Decimal(match[1]) * _COUNT_UNITS[match[2]]
    elif re.fullmatch(rf"{_NUMBER}e\d", item.lower()):
        count = Decimal(item)
    else:
        return None
    return str(int(count)) if count == int(count) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _choice(group: str, item: str) -> str | None:
    typed = _letters(re.sub(_MAKERS_WORDS, "", item.lower()) if group == "device" else item)
    if nickname := _NICKNAMES.get(group, {}).get(typed):
        return nickname
    matches = [name for name in choices_of(group) if typed in _spellings_of(group, name)]
    return matches[0] if len(matches) == 1 else None


def _spellings_of(group: str, name: str) -> set[str]:
    """A card or a model may go without its size, where only one has the name, and a card without `rtx`."""
    spellings = {name}
    if group in ("device", "model"):
        spellings |= {name.partition("_")[0], name.removeprefix("rtx"), re.sub(r"(?<=\d)gb$", "g", name)}
        spellings.add(name.removesuffix("gb"))
    return {_letters(each) for each in spellings}
