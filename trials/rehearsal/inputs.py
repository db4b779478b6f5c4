"""What a job read, so that its result or plan is reused only while all of that is unchanged."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..records.secrets import is_secret_name

_CHANGED = "changed while the job ran"
# These appear beside the user's files. A module's source stands for its bytecode, which any Python may write.
_OURS = re.compile(r"outputs|multirun|mlruns|mlflow\.db.*|__pycache__|.*\.cpython-\d.*\.pyc")
# These tell one terminal or login from the next, or are set by alloclab itself. Any other may steer a job.
_SESSIONS_OWN = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|STY|WINDOW(ID)?|GPG_TTY|DO_NOT_TRACK|OC_CAUSE"
    r"|(COLOR|LC_)?TERM(INAL|CAP)?|TERM_(SESSION_ID|PROGRAM|PROGRAM_VERSION)|WT_SESSION|WSL_INTEROP|JPY_PARENT_PID"
    r"|XDG_(SESSION_\w+|SEAT|VTNR|RUNTIME_DIR)|ALLOCLAB_(?!SECRET_)\w+"
    r"|SLURMD?_(?!ARRAY_TASK|NTASKS|NNODES|JOB_NUM_NODES|GPUS|PROCID|LOCALID)\w+"
    r"|(SSH|TMUX|DBUS|VSCODE|GNOME|KITTY|KONSOLE|ITERM|ALACRITTY|WEZTERM|ZELLIJ|PYTEST|HYDRA|_?MLFLOW)(_.*)?"
)
_DIGITS_OF_A_SECRET = 4  # enough to show a change, and too few to confirm a guess


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _stamp(path: str, since_ns: int | None = None) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return "absent"
    if not stat.S_ISREG(status.st_mode):
        return "there"
    return _CHANGED if since_ns and status.st_ctime_ns > since_ns else f"{status.st_size} {status.st_mtime_ns}"


def _listing(folder: str, suffixes: set[str]) -> str:
    """Python lists the script's folder to import from it, so only the kinds of file that were read there count."""
    try:
        names = [name for name in os.listdir(folder) if not _OURS.fullmatch(name)]
    except OSError:
        return "absent"
    return _digest(sorted(name for name in names if not suffixes or os.path.splitext(name)[1] in suffixes))


def _stamps(paths: Iterable[str], since_ns: int | None = None) -> dict[str, str]:
    """By path. A path that ends in /* is a listing, and one that starts with $ is a variable."""
    stamps = {path: _stamp(path, since_ns) for path in paths if path[0] == "/" and not _OURS.fullmatch(Path(path).name)}
    suffixes = defaultdict(set)
    for path in (path for path, stamp in stamps.items() if stamp not in ("absent", "there")):
        suffixes[os.path.realpath(os.path.dirname(path))].add(os.path.splitext(path)[1])
    stamps |= {path: _listing(path[:-1], suffixes[path[:-2]]) for path in stamps if path.endswith("/*")}
    return stamps | {f"${name}": _variable(name) for name in os.environ if not _SESSIONS_OWN.fullmatch(name)}


def _variable(name: str) -> str:
    return _digest(os.environ[name])[: _DIGITS_OF_A_SECRET if is_secret_name(name) else None]


def save_inputs(file: Path, paths: Iterable[str], since_ns: int) -> None:
    _save(file, _stamps(paths, since_ns))


def _save(file: Path, stamps: dict[str, str]) -> None:
    file.write_bytes(gzip.compress(json.dumps(stamps).encode(), compresslevel=1))


def _saved(file: Path) -> dict[str, str] | None:
    try:
        return dict(json.loads(gzip.decompress(file.read_bytes())))
    except (OSError, EOFError, zlib.error, TypeError, ValueError):
        return None


def save_variables_of_this_shell(file: Path) -> None:
    """For a job that it submitted, to which a cluster's node has added variables of its own."""
    if saved := _saved(file):
        _save(file, {name: stamp for name, stamp in saved.items() if name[0] != "$"} | _stamps([]))


def add_inputs(file: Path, other: Path) -> None:
    """Without the other's record the first is not whole, and goes."""
    if file.exists() and other.exists():
        both = json.loads(gzip.decompress(other.read_bytes())) | json.loads(gzip.decompress(file.read_bytes()))
        file.write_bytes(gzip.compress(json.dumps(both).encode(), compresslevel=1))
    else:
        file.unlink(missing_ok=True)


def changed_input(file: Path) -> str | None:
    """The name of one that is no longer as the job found it."""
    if (before := _saved(file)) is None:
        return "the record of what it read"
    now = _stamps(before)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    return min(changed, key=lambda name: name.endswith("*"), default=None)  # a file says more than its folder
