"""Checks the model and prompt of a workload that generates text."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...devices import host_memory
from ...devices.units import GIB, format_bytes
from ...runtime import Architecture, UnsupportedModel, hub
from ..errors import BadInput
from ..keys import Keys, is_one_string
from ..records.spec import Generation, TrialSpec
from ..text_files import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
MOST_TOKENS = 1 << 24  # positions are exact in fp32 up to here
_MOST_PROMPT_BYTES = 16 << 20
_FIRST_CHARACTERS = 1 << 16
_CUT_TOKENS = 256  # far more than cutting a word in two can add
_PROCESS_BYTES = GIB  # torch and transformers, before any tensor


@functools.cache
def _fetch(name: str, *, weights: bool) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    return hub.fetch(name, weights=weights)


def why_not_bfloat16(keys: Keys, spec: TrialSpec) -> str | None:
    """If the user asked for it on a card that lacks it. Where it is only the default, float16 takes its place."""
    if keys.get("dtype") != "bfloat16" or not spec.device.lacks_bfloat16:
        return None
    card = spec.device.name
    lacking = f"the {card} has no fused attention or fast products in bfloat16, which need compute capability 8.0"
    if "dtype" in keys.given:
        return lacking
    keys.config["dtype"] = "float16"
    spec.notes.append(f"this trial uses float16, which takes the same memory: {lacking}")
    return None


def resolve_generation(keys: Keys, notes: list[str]) -> Generation:
    pretrained = keys.choice("model.weights", ("random", "pretrained")) == "pretrained"
    name = keys.text("model.name", "a hub id or a folder")
    settings: dict[str, Any] = {
        "dtype": keys.choice("dtype", ELEMENT_BYTES),
        "new_tokens": keys.whole("new_tokens", 1, MOST_TOKENS),
        "allow_untrained_length": keys.flag("allow_untrained_length"),
        "seed": keys.whole("seed", 0, 2**32 - 1),
        "warmup": keys.whole("warmup", 1, 1000),
        "repeats": keys.whole("repeats", 0, 1000),
    }
    tokens, prompt = keys.whole("tokens", 1, MOST_TOKENS), _prompt(keys, pretrained, notes)
    folder, config = None, keys.get("model.config")
    if pretrained or not isinstance(config, dict) or "model.name" in keys.given:
        try:
            folder = _fetch(name, weights=pretrained).absolute()
            config = hub.read_config(folder)
        except hub.ModelNotFound as error:
            raise BadInput(f"model.name: {error}") from error
    if folder and pretrained:
        tokenizer = _tokenizer(folder)
        if prompt is not None:
            if "tokens" in keys.given:
                notes.append("tokens is ignored: a given prompt is used as it is")
            limit = None if settings["allow_untrained_length"] else trained_length(config)
            tokens = keys.config["tokens"] = _count_tokens(tokenizer, prompt, limit)
    return Generation(name, folder and str(folder), config, pretrained, tokens=tokens, prompt=prompt, **settings)


def trained_length(config: dict[str, Any]) -> int | None:
    try:
        return Architecture.from_config(config).trained_tokens
    except UnsupportedModel:  # another family, which transformers may still run
        config = config.get("text_config") or config
        length = config.get("max_position_embeddings") or config.get("n_positions")
        return length if isinstance(length, int) and length > 0 else None


def _count_tokens(tokenizer: Tokenizer, prompt: str, limit: int | None) -> int:
    """Tokenizing takes over a second a megabyte, so a prompt is refused as soon as its beginning is too long."""
    characters = _FIRST_CHARACTERS
    while limit and characters < len(prompt):
        if len(tokenizer.encode(prompt[:characters])) > limit + _CUT_TOKENS:
            raise BadInput(
                f"the prompt's first {characters:,} of {len(prompt):,} characters go past the {limit} tokens that "
                "the model was trained for: shorten it, or set allow_untrained_length=true"
            )
        characters *= 2
    return len(tokenizer.encode(prompt))


@functools.cache
def _tokenizer(folder: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(
            f"model.name: cannot read {folder / 'tokenizer.json'} ({error}). Pretrained weights need it; "
            "model.weights=random does not"
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _prompt(keys: Keys, pretrained: bool, notes: list[str]) -> str | None:
    given = [key for key in ("prompt", "prompt_file") if keys.get(key) is not None]
    if not given:
        return None
    if len(given) == 2:
        raise BadInput("prompt and prompt_file are both set: give only one")
    if given == ["prompt"]:
        text = keys.text("prompt", "some text")
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise BadInput("prompt is not valid UTF-8: check the terminal's encoding, or use prompt_file")
        if is_one_string(text):
            notes.append("the quotes around the prompt are part of it: it needs only the shell's")
    else:
        path = keys.text("prompt_file", "the path of a text file")
        if not (text := read_text(path, "prompt_file", _MOST_PROMPT_BYTES, notes)):
            raise BadInput(f"prompt_file: {path} is empty")
    if not pretrained:
        raise BadInput(f"{given[0]} needs real weights: use model.weights=pretrained, or model=smollm2_135m")
    return text


def check_length(generation: Generation, trained_tokens: int, notes: list[str]) -> None:
    if generation.tokens + generation.new_tokens - 1 <= trained_tokens:
        return
    past = (
        f"tokens={generation.tokens} with new_tokens={generation.new_tokens} goes past the {trained_tokens} "
        "that the model was trained for"
    )
    if generation.pretrained and not generation.allow_untrained_length:
        raise BadInput(f"{past}: shorten it, or set allow_untrained_length=true")
    notes.append(f"warning: {past}. The memory figures hold, but real text would degrade")


def check_host_memory(weight_bytes: int, kv_bytes: int, trials_at_once: int = 1) -> None:
    available = host_memory.available_host_bytes()
    if not weight_bytes + kv_bytes or trials_at_once * (weight_bytes + kv_bytes + _PROCESS_BYTES) <= available:
        return
    kept = (
        f"this trial would keep {format_bytes(kv_bytes)} of KV and {format_bytes(weight_bytes)} of weights in host RAM"
    )
    if fitting := max(available, 0) // (weight_bytes + kv_bytes + _PROCESS_BYTES):
        raise BadInput(
            f"jobs: {kept}, {trials_at_once} trials may run at once, and {format_bytes(available)} is available. "
            f"Set jobs={fitting}"
        )
    raise BadInput(
        f"tokens: {kept}, and {format_bytes(max(available - _PROCESS_BYTES, 0))} is available. Lower tokens, or use a "
        "virtual card with model.weights=random, which stores nothing"
    )
