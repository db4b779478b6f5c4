"""Each finding's entry, from its class."""

from __future__ import annotations

import dataclasses

from alloclab.trials.findings.base import KINDS, Finding

from .markdown import table, with_block

_HEADINGS = {"doubt": "Doubts", "inexact": "Inexact figures", "note": "Notes"}


def findings_page(page: str) -> str:
    codes, sections = list(dict.fromkeys(kind.code for kind in KINDS.values())), []
    for weight, heading in _HEADINGS.items():
        kinds = [
            kind for code in sorted(codes) for kind in KINDS.values() if (kind.code, kind.weight) == (code, weight)
        ]
        rows = [[f"`{kind.code}`", " ".join((kind.__doc__ or "").split()), _data_of(kind)] for kind in kinds]
        sections.append(f"## {heading}\n\n{table(['Code', 'What it means, and what to do', 'Data'], rows)}")
    return with_block(page, "\n\n".join(sections))


def _data_of(kind: type[Finding]) -> str:
    names = [field.name for field in dataclasses.fields(kind) if not field.kw_only]
    return ", ".join(f"`{name}`" for name in ([] if kind.name == kind.code else [f"kind={kind.name}"]) + names)
