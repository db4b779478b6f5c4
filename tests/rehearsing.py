"""Runs plain programs in a rehearsal."""

import os
import subprocess
import sys
import textwrap

from alloclab.probe.torch_import import followed
from alloclab.trials.rehearsal.layer import Layer
from alloclab.trials.rehearsal.rehearsal import Rehearsal


def tree(folder):
    """Everything that a user could miss, by path."""
    found = {}
    for path in folder.rglob("*"):
        contents = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        status = path.lstat()
        found[str(path.relative_to(folder))] = (contents, status.st_mode, contents and status.st_mtime_ns)
    return found


def files_in(folder):
    return {name: contents for name, (contents, _, _) in tree(folder).items() if contents is not None}


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def python(code):
    return [sys.executable, "-B", "-c", textwrap.dedent(code)]


def shell(code):
    return ["bash", "-euc", textwrap.dedent(code)]


class Job:
    def __init__(self, work, *, stage=None, untouched=(), files=True, network=True, **variables):
        self.work = work
        self.stage = stage or work.parent / "stage"
        self.rehearsal = Rehearsal(self.stage, work, guards_files=files, guards_network=network, untouched=untouched)
        self.environment = followed(self.rehearsal.environment({**os.environ, **variables}), str(self.stage))

    def run(self, command, status=0):
        ended = subprocess.run(
            command, cwd=self.work, env=self.environment, capture_output=True, text=True, timeout=120
        )
        assert ended.returncode == status, ended.stderr
        return ended.stdout

    def refused(self):
        return Layer(self.stage).refused_connections()

    def finish(self):
        return "\n".join(self.rehearsal.finish(keeps_changes=True))
