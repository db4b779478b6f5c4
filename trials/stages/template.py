"""The parent's side of `worker/fork_server.py`: asks it for a worker, and keeps idle servers for the next."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import select
import subprocess
from pathlib import Path

from ..child import kill_group, module_command


class Template:
    """The parent's handle on a template process, and on the worker that it has forked."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.trial_pid: int | None = None
        self._code: int | None = None
        self._process = subprocess.Popen(
            module_command("worker.fork_server"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout

    @classmethod
    def fork(cls, folder: Path, environment: dict[str, str]) -> Template:
        """Starts the folder's trial. Imports read the environment, so only a template with the same one is reused."""
        template = _idle.pop() if _idle else cls(environment)
        if template.environment != environment or template._process.poll() is not None:
            template.close()
            template = cls(environment)
        with contextlib.suppress(BrokenPipeError):  # `poll` will say how it ended
            template._requests.write(json.dumps([str(folder), os.getcwd()]).encode() + b"\n")
        return template

    def poll(self) -> int | None:
        """The trial's exit code, once it has ended."""
        if self._code is not None:
            return self._code
        while select.select([self._answers], [], [], 0)[0]:
            if not (answer := self._answers.readline()):
                return self._process.wait()  # and the trial has died with it
            if self.trial_pid is not None:
                self.trial_pid, self._code = None, int(answer)
                return self._code
            self.trial_pid = int(answer)
        return None

    def end(self) -> None:
        """Ends the trial and its children, if they have not ended."""
        if self._code is None:
            self.close()
        else:
            self._code = None
            _idle.append(self)

    def close(self) -> None:
        if self.trial_pid is not None:
            kill_group(self.trial_pid)
        with self._process:
            self._process.kill()


_idle: list[Template] = []


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
