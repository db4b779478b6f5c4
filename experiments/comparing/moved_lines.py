"""Finds where each source line of one run is in another, after edits have moved it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeVar

from ...traces.format import Frame

_T = TypeVar("_T")


@dataclass
class Traits:
    """What a line can be recognised by."""

    checksum: str | None  # of its text. A recording has none
    reaches: set[str] = field(default_factory=set)  # the functions that allocate on its behalf
    allocated_bytes: int = 0  # in the whole run


Lines = dict[int, Traits]  # those of one function, by number


def moved_lines(old: Mapping[Frame, Traits], new: Mapping[Frame, Traits]) -> dict[Frame, Frame]:
    """For each old line that is still there, its place among the new. A line is looked for in its own function."""
    files = _same_files(old, new)
    new_functions, moved = _by_function(new), {}
    for (file, function), lines in _by_function(old).items():
        if others := new_functions.get((files.get(file, file), function)):
            for number, other in _pairs(lines, others).items():
                moved[file, number, function] = files.get(file, file), other, function
    return moved


def _same_files(old: Iterable[Frame], new: Iterable[Frame]) -> dict[str, str]:
    """Files whose folder has another name, as a project's has in another checkout, and a script that was copied."""
    old_files, new_files = ({file for file, _, _ in frames} for frames in (old, new))
    gone, come = sorted(old_files - new_files), sorted(new_files - old_files)
    same = dict(_alike(gone, come, lambda file: PurePath(file).name, lambda file: PurePath(file).name))
    old_scripts = {file for file, _, function in old if function == "<module>" and file in gone} - same.keys()
    new_scripts = {file for file, _, function in new if function == "<module>" and file in come} - set(same.values())
    return same | {old_scripts.pop(): new_scripts.pop()} if len(old_scripts) == len(new_scripts) == 1 else same


def _by_function(lines: Mapping[Frame, Traits]) -> dict[tuple[str, str], Lines]:
    functions: dict[tuple[str, str], Lines] = defaultdict(dict)
    for (file, number, function), traits in sorted(lines.items(), key=lambda item: item[0]):
        functions[file, function][number] = traits
    return functions


def _pairs(old: Lines, new: Lines) -> dict[int, int]:
    """By their text if both runs have it, else by what they do. Those that are left move as their neighbours did."""
    signs: list[Callable[[Traits], Hashable]] = [lambda line: line.checksum]
    if not all(line.checksum for line in (*old.values(), *new.values())):
        signs = [
            lambda line: frozenset(line.reaches),
            lambda line: (frozenset(line.reaches), line.allocated_bytes),
            lambda line: frozenset(line.reaches),  # again, for a line that changed size beside one that is new
        ]
    pairs: dict[int, int] = {}
    for sign in signs:
        taken = set(pairs.values())
        old_left, new_left = [each for each in old if each not in pairs], [each for each in new if each not in taken]
        old_signs, new_signs = ({number: sign(line) for number, line in lines.items()} for lines in (old, new))
        pairs.update(_alike(old_left, new_left, old_signs.get, new_signs.get))

    anchors, free = sorted(pairs), new.keys() - pairs.values()
    for number in [each for each in old if each not in pairs]:
        after = bisect.bisect(anchors, number)
        shifts = [pairs[anchor] - anchor for anchor in anchors[max(after - 1, 0) : after + 1]] or [0]
        if (place := next((number + shift for shift in shifts if number + shift in free), None)) is not None:
            pairs[number] = place
            free.remove(place)
    return pairs


def _alike(
    old: Iterable[_T], new: Iterable[_T], old_sign: Callable[[_T], Hashable], new_sign: Callable[[_T], Hashable]
) -> list[tuple[_T, _T]]:
    """Pairs, in order, the items that share a sign, where there are as many of them on each side."""
    sides: dict[Hashable, tuple[list[_T], list[_T]]] = defaultdict(lambda: ([], []))
    for item in old:
        sides[old_sign(item)][0].append(item)
    for item in new:
        sides[new_sign(item)][1].append(item)
    return [pair for left, right in sides.values() if len(left) == len(right) for pair in zip(left, right, strict=True)]
