"""One trial's process, seen from the parent. However the process ends, the trial gets a result."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from pathlib import Path

from .child import PARENT_VARIABLE, kill_group, module_command
from .files import (
    ENDED,
    LOG,
    PICTURE,
    PLAN,
    PROGRESS,
    RESULT,
    SPEC,
    TRACE,
    Result,
    read_progress,
    read_result,
    write_json,
    write_result,
)
from .spec import TrialSpec
from .template import Template

INTERRUPTED = "interrupted"


class _Spawned:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        with (folder / LOG).open("wb") as log:
            self._process = subprocess.Popen(
                [*module_command("trial"), str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # so that its own children can be ended with it
            )

    def poll(self) -> int | None:
        return self._process.poll()

    def end(self) -> None:
        kill_group(self._process.pid)
        self._process.wait()


class TrialProcess:
    """Start it from the main thread: the trial dies with the thread that started it."""

    def __init__(
        self, spec: TrialSpec, folder: Path, environment: dict[str, str] | None = None, *, one_of_many: bool = False
    ) -> None:
        self._spec, self._folder = spec, folder
        self.phase, self.share, self._offset = "start", 0.0, 0
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (ENDED, RESULT, PROGRESS, TRACE, PLAN, PICTURE):  # the user may have named a used folder
            (folder / stale).unlink(missing_ok=True)
        (folder / LOG).write_bytes(b"")
        write_json(folder / SPEC, spec.to_json())
        self._deadline = time.monotonic() + spec.timeout_s
        variables = {**os.environ, PARENT_VARIABLE: str(os.getpid()), "PYTHONFAULTHANDLER": "1", **(environment or {})}
        # A script must do its own imports, and a real driver does not survive a fork.
        forks = one_of_many and spec.device.kind == "virtual" and spec.generation is not None
        self._process = Template.fork(folder, variables) if forks else _Spawned(folder, variables)

    def poll(self) -> Result | None:
        samples, self._offset = read_progress(self._folder, self._offset)
        if samples:
            self.phase, self.share = samples[-1]["phase"], samples[-1]["share"]
        if (code := self._process.poll()) is not None:
            return self._end("failed", _describe_exit(code))
        if time.monotonic() > self._deadline:
            return self._end("timeout", f"stopped after timeout_s={self._spec.timeout_s}, in phase {self.phase}")
        return None

    def wait(self) -> Result:
        try:
            while (result := self.poll()) is None:
                time.sleep(0.02)
        except BaseException:
            self.interrupt()
            raise
        return result

    def interrupt(self) -> Result:
        return self._end("failed", INTERRUPTED)

    def _end(self, status: str, reason: str) -> Result:
        self._process.end()
        result = read_result(self._folder)
        if result is None:
            result = write_result(self._folder, {"status": status, "reason": reason, **self._spec.first_fields()})
        return result


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the trial process exited with code {code} and no result"
    if code == -signal.SIGKILL:
        return "the trial process was killed (SIGKILL), perhaps by the kernel for lack of host RAM"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"the trial process was ended by {name} ({signal.strsignal(-code)})"
