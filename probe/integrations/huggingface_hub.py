"""Each file that `hf_hub_download` finishes is recorded, so that a rehearsal can keep it."""

from __future__ import annotations

from typing import Any

from ...devices.patching import Original, wrap
from ..in_rehearsal import Guards, record_download

RELEASES = ("huggingface_hub 2.8.0",)


def install(guards: Guards) -> None:
    if guards.files:
        wrap("huggingface_hub.file_download:hf_hub_download", lazily=True)(_download_then_record)


def _download_then_record(download: Original, *args: Any, **kwargs: Any) -> Any:
    path = download(*args, **kwargs)
    record_download(path)
    return path
