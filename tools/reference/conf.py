"""What conf/ says: the default of each key, and the cards."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from .markdown import table, with_block

_CONF = Path(__file__).resolve().parents[2] / "conf"


def keys_page(page: str) -> str:
    """Fills in the second column of each row. The other two are written by hand."""
    defaults = _defaults()

    def filled(row: re.Match[str]) -> str:
        if row[1] not in defaults:
            raise SystemExit(f"keys.md has a row for {row[1]}, which is not in conf/")
        return f"| `{row[1]}` | {defaults[row[1]]} |"

    return re.sub(r"^\| `([\w.]+)` \|[^|]*\|", filled, page, flags=re.MULTILINE)


def cards_page(page: str) -> str:
    rows = []
    cards = [card for card in _choices("device").values() if card["kind"] == "virtual"]
    for card in sorted(cards, key=lambda card: float(card["memory"].removesuffix("GiB"))):
        name = card["name"]
        is_estimate = re.search(r"^context:.*estimate", (_CONF / f"device/{name}.yaml").read_text(), re.MULTILINE)
        context = card["context"] + (", estimated" if is_estimate else "")
        rates = [str(card[key]) for key in ("half_tflops", "float_tflops", "memory_gb_s", "link_gb_s")]
        rows.append([f"`{name}`", card["memory"], context, card["capability"], *rates])
    columns = ["`device=`", "Memory", "Context", "Capability", "16-bit TFLOPS", "fp32 TFLOPS", "Memory, GB/s"]
    return with_block(page, table([*columns, "PCIe, GB/s"], rows))


def _choices(group: str) -> dict[str, dict[str, Any]]:
    return {path.stem: yaml.safe_load(path.read_text()) for path in sorted((_CONF / group).glob("*.yaml"))}


def _defaults() -> dict[str, str]:
    config = yaml.safe_load((_CONF / "config.yaml").read_text())
    defaults = {key: _shown(value) for key, value in config.items()}
    defaults |= {f"mlflow.{key}": _shown(value) for key, value in config["mlflow"].items()}
    chosen = {group: name for entry in config["defaults"] if entry != "_self_" for group, name in entry.items()}
    for group, name in chosen.items():
        choices = _choices(group)
        others = ", ".join(f"`{other}`" for other in choices if other != name)
        defaults[group] = f"{_shown(name)}. Also {others}"
        defaults |= _options(group, choices)
    return defaults


def _options(group: str, choices: dict[str, dict[str, Any]]) -> dict[str, str]:
    values: dict[str, set[str]] = defaultdict(set)
    for options in choices.values():
        for option, value in options.items():
            values[f"{group}.{option}"].add(_shown(value))
    return {key: shown.pop() if len(shown) == 1 else f"set by `{group}`" for key, shown in values.items()}


def _shown(value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, dict):
        return "see the file"
    return f"`{yaml.safe_dump(value).splitlines()[0]}`"
