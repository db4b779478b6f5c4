"""Rewrite the generated text in the manual's reference."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from .commands import commands_page
from .conf import cards_page, keys_page
from .findings import findings_page
from .probe import levers_page, libraries_page

# Each function takes a page as it is, which is empty if the page is new, and returns it as it should be.
PAGES: dict[str, Callable[[str], str]] = {
    "cards.md": cards_page,
    "commands.md": commands_page,
    "findings.md": findings_page,
    "keys.md": keys_page,
    "levers.md": levers_page,
    "libraries.md": libraries_page,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.reference", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs/reference"), help="default: %(default)s")
    folder = parser.parse_args().folder
    for name, rewrite in PAGES.items():
        path = folder / name
        old = path.read_text() if path.exists() else ""
        new = rewrite(old)
        if new != old:
            path.write_text(new)
            print(f"rewrote {path}")


if __name__ == "__main__":
    main()
