"""Keeps tokens, keys and passwords out of all that is saved or shown.

As a command line is read, each secret in it moves to a variable, whose name takes its place until the job is started.
What the job then prints or writes is searched for the values.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from ..errors import BadInput

_PREFIX = "ALLOCLAB_SECRET_"
_STAND_IN = re.compile(rf"{_PREFIX}\d+")
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|apikey|credentials?|authorization|webhook(_url)?|_pwd)$"
    r"|(^|_)(key|key_id|pass|auth|pat|dsn|sig|signature)$|(^|_)(secret|password)_(?!file|path)"
)
# A tokenizer's tokens, and the keys of a data set or a sort.
_ORDINARY_NAME = re.compile(
    r"(^|_)([be]os|pad|unk|sep|cls|mask|special|start|end|stop|max|min|per|num|placeholder|initializer)_token$"
    r"|(^|_)(text|label|image|input|output|target|prompt|response|column|metric|sort|group|cache|data|json)_key$"
)
_ORDINARY_VALUE = re.compile(
    r"true|false|none|null|\d{1,3}|.*\{\}.*|(?-i:\$\{?[A-Z_]+\}?)|" + _STAND_IN.pattern, re.IGNORECASE
)
# In one argument, which may be a whole shell script or JSON: NAME=VALUE, --NAME VALUE, "NAME": "VALUE" or a header.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=(?:(?P<name>[\w.-]{1,80})["']?(?:=|:\s*)|(?P<flag>--?[\w.-]{1,80})\s+(?!-))"""
    r"""(?:(?:Bearer|Basic)\s+)?(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?P<bare>[^\s"'&;,\]]+)))"""
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]{0,200}:([^/\s]{1,2000})@")
# Shorter values are ordinary words in what a job prints.
_SHORTEST_GIVEN, _SHORTEST_INHERITED = 4, 8


def is_secret_name(name: str) -> bool:
    words = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-+")).lower()
    return bool(_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def is_secret(name: str, value: str) -> bool:
    return bool(value) and is_secret_name(name) and not _ORDINARY_VALUE.fullmatch(value)


def _stand_in_for(value: str) -> str:
    names = (f"{_PREFIX}{number}" for number in itertools.count(1))
    return next(name for name in names if os.environ.setdefault(name, value) == value)


def secret_spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span(1) for match in _URL_PASSWORD.finditer(text) if not _ORDINARY_VALUE.fullmatch(match[1])]
    for match in _NAMED_VALUE.finditer(text):
        part = next(part for part in ("double", "single", "bare") if match[part])
        if is_secret(match["name"] or match["flag"], match[part]):
            spans.append(match.span(part))
    return sorted(spans)


def hidden_within(text: str) -> str:
    pieces, done = [], 0
    for start, end in secret_spans(text):
        if start >= done:
            pieces += text[done:start], _stand_in_for(text[start:end])
            done = end
    return "".join(pieces) + text[done:]


def hidden(words: Sequence[str]) -> list[str]:
    """A command's words, with a variable's name in the place of each secret."""
    result = []
    for before, word in itertools.pairwise(["", *words]):
        name, _, value = word.partition("=")
        if re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-") and is_secret(before, word):
            result.append(_stand_in_for(word))
        elif re.fullmatch(r"\+*[\w.-]+", name) and is_secret(name, value):
            result.append(f"{name}={_stand_in_for(value)}")
        else:
            result.append(hidden_within(word))
    return result


def revealed(words: Iterable[str]) -> list[str]:
    def value_of(stand_in: re.Match[str]) -> str:
        if stand_in[0] not in os.environ:
            raise BadInput(f"{stand_in[0]} stands for a secret that was not saved: write it there, or export that name")
        return os.environ[stand_in[0]]

    return [_STAND_IN.sub(value_of, word) for word in words]


def without_stand_ins(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _STAND_IN.fullmatch(name)}


class Scrubber:
    """Knows the secrets of this process's command line and environment."""

    def __init__(self) -> None:
        values = set()
        for name, value in os.environ.items():
            values.update(_URL_PASSWORD.findall(value))
            if _STAND_IN.fullmatch(name) or (
                is_secret_name(name) and len(value) >= _SHORTEST_INHERITED and not os.path.exists(value)
            ):
                values.add(value)
        self._values: list[bytes] = []
        self.learn(values)

    def learn(self, values: Iterable[str]) -> None:
        new = (os.fsencode(value) for value in values if len(value) >= _SHORTEST_GIVEN)
        self._values = sorted({*self._values, *new}, key=len, reverse=True)

    def finds_any(self, data: bytes) -> bool:
        return any(value in data for value in self._values)

    def data(self, data: bytes) -> bytes:
        for value in self._values:
            data = re.sub((rb"\b%b\b" if value.isalpha() else b"%b") % re.escape(value), b"***", data)
        return re.sub(_URL_PASSWORD.pattern.encode(), lambda match: match[0].replace(match[1] + b"@", b"***@"), data)

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="backslashreplace")).decode()
