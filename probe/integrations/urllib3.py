"""urllib3, and so requests, does not retry a request that a rehearsal refused. `http.client` checks its requests."""

from __future__ import annotations

import sys
from typing import Any

from ...devices.patching import Original, wrap
from ..in_rehearsal import Guards, comes_of_refusal

RELEASES = ("urllib3 2.8.1",)


def install(guards: Guards) -> None:
    if guards.network:
        wrap("urllib3.util.retry:Retry.increment", lazily=True)(_retry_unless_refused)


def _retry_unless_refused(increment: Original, *args: Any, **kwargs: Any) -> Any:
    if comes_of_refusal(sys.exc_info()[1]) and kwargs.get("error"):
        raise kwargs["error"]
    return increment(*args, **kwargs)
