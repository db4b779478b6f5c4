"""Learns the secrets that a job loads from files such as `.env` and `~/.netrc`, before the job can print them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..records.secrets import Scrubber, is_secret, secret_spans
from .layer import Layer

_MOST_BYTES = 1 << 16
_NAME = re.compile(
    r"(^|[._-])(env|envrc|dotenv|netrc|pgpass|pypirc|npmrc|s3cfg|kaggle|secrets?|credentials?|token|stored_tokens|key)"
    r"($|[._-])",
    re.IGNORECASE,
)
_CODE = re.compile(r"\.(pyc?|so)$|/(site|dist)-packages/")
_ASSIGNMENT = re.compile(
    r"""^\s*(?:export\s+)?["']?([\w.-]{1,80})["']?[ \t]*[=:][ \t]*(?:"([^"]+)"|'([^']+)'|(\S.*?)(?:\s+\#.*|\s*)$)""",
    re.MULTILINE,
)
_UNNAMED = re.compile(
    r"""\bpassword[ \t]+"?([^\s"]+)"""  # .netrc
    r"|^(?:[^:\s]*:){4}(\S+)\r?$"  # .pgpass
    r"|\A\s*([^\s=:]{16,})\s*\Z",  # a file that is one token
    re.MULTILINE,
)
_RANDOM = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20}")  # as in a key, whatever its variable is called


def is_named_for_secrets(path: str | Path) -> bool:
    return bool(_NAME.search(os.path.basename(path))) and not _CODE.search(str(path))


def secrets_in(path: str | Path) -> Iterator[str]:
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _MOST_BYTES):
        return
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    yield from (text[start:end] for start, end in secret_spans(text))
    yield from ("".join(groups) for groups in _UNNAMED.findall(text))
    for name, *groups in _ASSIGNMENT.findall(text):
        value = "".join(groups)
        if is_secret(name, value) or (_RANDOM.search(value) and not os.path.exists(value)):
            yield from value.splitlines()


class JobScrubber(Scrubber):
    """The layer lists a file before the job opens it, so its secrets are known by the time that they are printed."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer, self._offset = layer, 0
        self.catch_up()

    def catch_up(self) -> None:
        paths, self._offset = self._layer.reads_since(self._offset)
        self.learn(secret for path in paths if is_named_for_secrets(path) for secret in secrets_in(path))
