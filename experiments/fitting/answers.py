"""Prints what the searches for a value found."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from ..reports.terminal import row, say
from .rounds import show, spare_of, verb_of
from .search import Search
from .smallest_value import Descent


def print_answers(searches: Sequence[Search], best: str) -> None:
    """`best` is "largest" or "smallest"."""
    has_cards = len({search.card for search in searches}) > 1
    for search in searches:
        where = f"On {search.card} under {search.allocator}" if has_cards else f"Under {search.allocator}"
        _print_answer(search, where, best)
    if has_cards:
        cells = {(search.card, search.allocator): _cell(search) for search in searches}
        print_cards(f"The {best} value that fits", cells)


def _print_answer(search: Search, where: str, best: str) -> None:
    if value := search.answer:
        result = search.results[value]
        say((f"{where} the {best} value that {verb_of(result)} is {value}", "bold"))
        row("spare", spare_of(result.figures))
        show(search.composed.changed({"value": value}), result.doubts)
    else:
        ran = [value for value, result in search.results.items() if result.is_decided]
        say((f"{where} no value fits", "bold red"), _nearest_miss(search, ran, best) if ran else "")
    if isinstance(search, Descent) and (failed := search.failed):
        reason = search.results[failed[0]].reason.partition("\n")[0]
        row("not run", f"the job failed at {', '.join(map(str, failed))}, so those are passed over: {reason}")


def _nearest_miss(search: Search, ran: list[int], best: str) -> str:
    value = min(ran) if best == "largest" else max(ran)
    verdict = oom["verdict"] if (oom := search.results[value].oom) else "the job caught the error"
    return f": {value} ran out of memory ({verdict})" + ("" if best == "largest" else ", and none above it ran")


def _cell(search: Search) -> str:
    if not search.answer:
        return "none"
    words = verb_of(search.results[search.answer]).removeprefix("fits").strip(", ")
    return f"{search.answer} ({words})" if words else str(search.answer)


def print_cards(title: str, cells: dict[tuple[str, str], str]) -> None:
    """A row for each card, and a column for each allocator."""
    cards, allocators = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    table = Table("card", *map(escape, allocators), box=None)
    for card in cards:
        table.add_row(Text(card), *(Text(cells[card, allocator]) for allocator in allocators))
    say("\n", (title, "bold"))
    Console(highlight=False).print(table)
