"""`alloclab fit`: a command's largest value or smallest card, or our runtime's best settings."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from ...trials.errors import BadInput
from ...trials.keys import PLACEHOLDER
from ..config.compose import compose_all
from ..config.composed import Composed
from ..config.quoting import command_line
from ..config.user_command import SEPARATOR, split_command, without_secrets
from ..fitting.largest_value import find_largest, print_largest
from ..fitting.rounds import Rounds
from ..fitting.settings import fit_settings
from ..fitting.smallest_card import find_smallest_card, print_smallest_card
from .run import execute

_DESCRIPTION = """With `-- COMMAND`: the largest value of the {} in it that fits, or without {} the smallest card.
Otherwise the fastest settings of our runtime that fit."""


def main(arguments: Sequence[str]) -> int:
    arguments = without_secrets(arguments)
    ours, command = split_command(arguments)
    parser = argparse.ArgumentParser(prog="alloclab fit", description=_DESCRIPTION)
    parser.add_argument("--longest", action="store_true", help="for our runtime: the longest context instead")
    parser.add_argument("--json", action="store_true", help="for a command: print the answer as JSON")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what is fixed: model, tokens, device, ...")
    options = parser.parse_intermixed_args(ours)
    if options.longest and command:
        raise BadInput("--longest is for our runtime. For a command, put {} where its length goes")
    if options.json and not command:
        raise BadInput("--json is for a command after --")
    configs = compose_all(["-m", *options.overrides, *([SEPARATOR, *command] if command else [])])
    assert configs[0].sweep_folder
    rounds = Rounds(command_line(["fit", *arguments]), configs[0].sweep_folder, execute)
    if not command:
        fit_settings(configs, rounds, longest=options.longest)
        return 0

    _require_only_allocators_vary(configs)
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        has_value = any(PLACEHOLDER in word for word in command)
        answer = _largest_values(configs, rounds) if has_value else _smallest_cards(configs, rounds)
    if options.json:
        print(json.dumps(answer, indent=2))
    return 0


def _require_only_allocators_vary(configs: Sequence[Composed]) -> None:
    jobs = {str(each.config | {"allocator": None}) for each in configs}
    if len(jobs) > 1 or len({each.choices["allocator"] for each in configs}) < len(configs):
        raise BadInput("fit compares allocators on one job: give one value for every other key")


def _largest_values(configs: Sequence[Composed], rounds: Rounds) -> dict[str, Any]:
    brackets = find_largest(configs, rounds)
    doubts = {}
    for bracket in brackets:
        print_largest(bracket)
        if bracket.largest and "doubts" in bracket.results[bracket.largest]:
            doubts[bracket.allocator] = bracket.results[bracket.largest]["doubts"]
    largest = {bracket.allocator: bracket.largest or None for bracket in brackets}
    return {"largest": largest, "doubts": doubts} if doubts else {"largest": largest}


def _smallest_cards(configs: Sequence[Composed], rounds: Rounds) -> dict[str, Any]:
    if any(key.partition(".")[0] in ("device", "budget") for key in configs[0].given):
        raise BadInput("without {} in the command, fit chooses the card: give no device or budget")
    uncapped, _ = rounds.run_uncapped(configs[0].changed({"device": "rtx3090"}), "job")
    found = [find_smallest_card(composed, uncapped["peak_live_bytes"], rounds) for composed in configs]
    cards, doubts = {}, {}
    for composed, card in zip(configs, found, strict=True):
        print_smallest_card(composed, uncapped["peak_live_bytes"], card)
        cards[composed.choices["allocator"]] = card[0] if card else None
        if card and "doubts" in card[1]:
            doubts[composed.choices["allocator"]] = card[1]["doubts"]
    return {"smallest_card": cards, "doubts": doubts} if doubts else {"smallest_card": cards}
