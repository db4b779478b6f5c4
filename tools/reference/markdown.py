"""Tables, and the marked block of a page whose other text is written by hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_START = "<!-- Written by `python -m tools.reference`. Change the code, not this block. -->"
_END = "<!-- End of the generated block. -->"


def with_block(page: str, text: str) -> str:
    before, _, rest = page.partition(_START)
    _, found, after = rest.partition(_END)
    if not found:
        raise SystemExit(f"a page lacks these two lines, between which its generated text goes:\n{_START}\n{_END}")
    return f"{before}{_START}\n\n{text}\n\n{_END}{after}"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))
