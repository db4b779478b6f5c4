"""`alloclab fit`: a command's largest or smallest value, its smallest card, or our runtime's best settings."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from ...trials.conclusion import Conclusion
from ...trials.errors import BadInput
from ...trials.keys import PLACEHOLDER
from .. import verbose
from ..config.compose import compose_all
from ..config.composed import Composed
from ..config.quoting import command_line
from ..config.user_command import SEPARATOR, split_command, without_secrets
from ..fitting.answers import print_answers, print_cards
from ..fitting.largest_value import find_largest
from ..fitting.rounds import FillsAnyCard, Rounds
from ..fitting.search import Search, UncappedRuns, cap_bytes_of
from ..fitting.settings import fit_settings
from ..fitting.smallest_card import find_smallest_card, print_smallest_card
from ..fitting.smallest_value import find_smallest
from ..fitting.vllm import search_vllm
from .run import execute

_DESCRIPTION = """With `-- COMMAND`: the largest value of the {} in it that fits, or the smallest if memory falls
as it grows, as with --nproc_per_node={}. Without {}, the smallest card. device=A,B gives the answer for each card,
and names the fastest, or the cheapest with device.price=A:PRICE,B:PRICE.
Otherwise the fastest settings of our runtime that fit."""


def main(arguments: Sequence[str]) -> int:
    arguments = without_secrets(arguments)
    ours, command = split_command(arguments)
    parser = argparse.ArgumentParser(prog="alloclab fit", description=_DESCRIPTION)
    parser.add_argument("--longest", action="store_true", help="for a model: the longest context instead")
    parser.add_argument("--json", action="store_true", help="for a command: print the answer as JSON")
    parser.add_argument(*verbose.FLAGS, action="store_true", help=verbose.HELP)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what is fixed: model, tokens, device, ...")
    options = parser.parse_intermixed_args(ours)
    if options.longest and command:
        raise BadInput(
            "--longest is for our runtime and workload=transformers. For a command, put {} where its length goes"
        )
    if options.json and not command:
        raise BadInput("--json is for a command after --")
    configs = compose_all(["-m", *options.overrides, *([SEPARATOR, *command] if command else [])])
    assert configs[0].sweep_folder
    rounds = Rounds(command_line(["fit", *arguments]), configs[0].sweep_folder, execute)
    if not command:
        fit_settings(configs, rounds, longest=options.longest)
        return 0

    if isinstance(prices := configs[0].config["device"].get("price"), dict) and "device" not in configs[0].given:
        configs = [each.changed({"device": card}) for card in prices for each in configs]
    _require_one_job(configs)
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        if any(PLACEHOLDER in word for word in command):
            answer = _best_values(configs, rounds)
        else:
            answer = _each_card(configs, rounds) if len(_cards(configs)) > 1 else _smallest_cards(configs, rounds)
    if options.json:
        print(json.dumps(answer, indent=2))
    return 0


def _cards(configs: Sequence[Composed]) -> list[str]:
    return list(dict.fromkeys(each.choices["device"] for each in configs))


def _require_one_job(configs: Sequence[Composed]) -> None:
    jobs = {str(each.config | {"allocator": None, "device": None}) for each in configs}
    if len(jobs) > 1 or len({(each.choices["device"], each.choices["allocator"]) for each in configs}) < len(configs):
        raise BadInput("fit compares allocators and devices on one job: give one value for every other key")


def _best_values(configs: Sequence[Composed], rounds: Rounds) -> dict[str, Any]:
    for composed in configs:
        cap_bytes_of(composed)  # bad input is refused before anything runs
    best, searches = _search(configs, rounds)
    print_answers(searches, best)
    cards = {card: _as_json([each for each in searches if each.card == card], best) for card in _cards(configs)}
    if len(cards) == 1:
        return cards[searches[0].card]
    return {"devices": cards} | rounds.best_among([each.results[each.answer] for each in searches if each.answer])


def _search(configs: Sequence[Composed], rounds: Rounds) -> tuple[str, Sequence[Search]]:
    try:
        runs = UncappedRuns(configs[0], rounds)
    except FillsAnyCard as found:
        return search_vllm(configs, found.vllm, found.value, rounds)
    best, find = ("smallest", find_smallest) if runs.memory_falls else ("largest", find_largest)
    return best, find(configs, runs, rounds)


def _as_json(searches: Sequence[Search], best: str) -> dict[str, Any]:
    answers = {each.allocator: each.answer for each in searches}
    return {best: answers} | _doubts_of({each.allocator: each.results[each.answer] for each in searches if each.answer})


def _doubts_of(by_allocator: dict[str, Conclusion]) -> dict[str, Any]:
    if not any(each.doubts for each in by_allocator.values()):
        return {}
    return {"doubts": {allocator: each.doubts for allocator, each in by_allocator.items() if each.doubts}}


def _each_card(configs: Sequence[Composed], rounds: Rounds) -> dict[str, Any]:
    cells, by_card = {}, {card: {} for card in _cards(configs)}
    results = rounds.run(configs, report=False, rerun_uncapped=False, min_budget=False)
    for composed, result in zip(configs, results, strict=True):
        card, allocator = composed.choices["device"], composed.choices["allocator"]
        cells[card, allocator] = result.words if result.fits_as_given else "does not fit"
        by_card[card][allocator] = result
    print_cards("Where the job fits", cells)
    cards = {
        card: {"fits": {allocator: each.fits_as_given for allocator, each in found.items()}} | _doubts_of(found)
        for card, found in by_card.items()
    }
    return {"devices": cards} | rounds.best_among(results)


def _smallest_cards(configs: Sequence[Composed], rounds: Rounds) -> dict[str, Any]:
    if any(key.partition(".")[0] in ("device", "budget") for key in configs[0].given):
        raise BadInput("without {} in the command, fit chooses the card: give a list of devices or none, and no budget")
    peak_bytes, _ = rounds.run_uncapped(configs[0].changed({"device": "rtx3090"}), "job")
    found = [find_smallest_card(composed, peak_bytes, rounds) for composed in configs]
    cards, conclusions = {}, {}
    for composed, card in zip(configs, found, strict=True):
        print_smallest_card(composed, peak_bytes, card)
        cards[composed.choices["allocator"]] = card[0] if card else None
        if card:
            conclusions[composed.choices["allocator"]] = card[1]
    return {"smallest_card": cards} | _doubts_of(conclusions)
