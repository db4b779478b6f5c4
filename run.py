"""`python run.py ARGS` in a checkout is the same program as `alloclab ARGS` once installed."""

import os
import sys
from pathlib import Path

try:
    from alloclab.experiments.cli import main
except KeyboardInterrupt:
    sys.exit(130)
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("alloclab"):
        raise
    venv = Path(__file__).resolve().parent / ".venv"
    if not (venv / "installed").exists() or Path(sys.prefix).resolve() == venv:
        sys.exit("alloclab is not installed: run `make install` first")
    os.execv(venv / "bin/python", [str(venv / "bin/python"), *sys.argv])

if __name__ == "__main__":
    main()
