"""Each command's own help."""

from __future__ import annotations

import contextlib
import io
import os

from alloclab.experiments import api
from alloclab.experiments.commands import COMMANDS

from .markdown import with_block


def commands_page(page: str) -> str:
    os.environ["COLUMNS"] = "120"  # argparse wraps at the terminal's width
    return with_block(page, "\n\n".join(f"### {name}\n\n```text\n{_help_of(name)}```" for name in COMMANDS))


def _help_of(name: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        api.command(name, "--help")
    return said.getvalue()
