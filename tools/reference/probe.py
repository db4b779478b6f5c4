"""The levers, and the libraries that alloclab adapts."""

from __future__ import annotations

from alloclab.probe.integrations import INTEGRATIONS
from alloclab.probe.levers import LEVERS

from .markdown import table, with_block


def levers_page(page: str) -> str:
    rows = [[f"`{name}`", lever.summary, "yes" if lever.changes_results else "no"] for name, lever in LEVERS.items()]
    return with_block(page, table(["Lever", "What it gives the job", "Changes the results"], rows))


def libraries_page(page: str) -> str:
    rows = [[f"`{each.name}`", each.summary, ", ".join(each.releases)] for each in INTEGRATIONS]
    return with_block(page, table(["File", "What alloclab changes", "Checked with"], rows))
