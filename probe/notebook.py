"""`python -m alloclab.probe.notebook FILE` runs a notebook's cells in IPython's shell, as its kernel would.

The shell is in this process, so a cell's error is the job's. The file is only read.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

SUFFIX = ".ipynb"
_MOST_BYTES = 1 << 30  # outputs may hold pictures


def read_cells(path: Path) -> dict[int, str]:
    """The code cells, by their places among all cells, from 1. Raises ValueError with what is wrong."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is over 1 GiB: clear its outputs")
    try:
        notebook = json.loads(path.read_bytes())
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        cells = dict(enumerate(notebook["cells"], 1))
        code = {number: "".join(cell["source"]) for number, cell in cells.items() if cell["cell_type"] == "code"}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"it is not a notebook of Jupyter's format 4 ({error!r})") from error
    if not str(language).lower().startswith("python"):
        raise ValueError(f"its kernel is for {language}, and not for Python")
    return code


def _shell(path: Path, running: list[int]) -> Any:
    try:
        core = importlib.import_module("IPython.core.interactiveshell")
    except ModuleNotFoundError:
        sys.exit(f"a notebook needs IPython in the job's environment: {sys.executable} -m pip install ipython")

    class Compiler(core.CachingCompiler):
        def get_code_name(self, *_: Any) -> str:
            return f"{path}[cell {running[-1]}]"

    class Shell(core.InteractiveShell):
        def enable_gui(self, gui: str | None = None) -> None:
            """%matplotlib asks for one."""

        def _showtraceback(self, *_: Any) -> None:
            """Python prints it, as the job's own."""

    config = importlib.import_module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    return Shell.instance(config=config, compiler_class=Compiler)


def main() -> None:
    path, running = Path(sys.argv[1]).absolute(), []
    cells = read_cells(path)
    os.chdir(path.parent)
    sys.path[0], sys.argv[:] = str(path.parent), [str(path)]
    os.environ.setdefault("MPLBACKEND", "agg")
    shell = _shell(path, running)
    for number, source in cells.items():
        running.append(number)
        print(f"--- cell {number}", flush=True)
        shell.run_cell(source, store_history=True).raise_error()  # the history keeps outputs, and so their tensors


if __name__ == "__main__":
    main()
