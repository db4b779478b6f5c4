"""Plans that earlier trials made, kept by everything that could change them."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from ...allocators.plan import Plan, PlanError
from ...devices.whole_file import whole_file
from ..records.files import INPUTS, PLAN, cache_folder
from ..rehearsal.inputs import changed_input


class CachedPlan:
    def __init__(self, fingerprint: str, *, has_inputs: bool) -> None:
        self._path = cache_folder() / "plans" / f"{fingerprint}.zip"
        self._inputs = self._path.with_suffix(INPUTS) if has_inputs else None

    def copy_to(self, folder: Path) -> bool:
        """False if there is none, or it is damaged, or something that its script read has changed."""
        if self._inputs and changed_input(self._inputs):
            return False
        try:
            plan = Plan.load(self._path)
        except PlanError:
            return False
        plan.save(folder / PLAN)
        return True

    def keep_from(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # a read-only home costs only time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(self._path) as partial:
                shutil.copyfile(folder / PLAN, partial)
            if self._inputs:
                shutil.copyfile(folder / INPUTS, self._inputs)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
