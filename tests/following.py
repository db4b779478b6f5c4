"""Follows a page of the manual: runs its `console` blocks, and checks what they show.

Its `diff` blocks are edits of train.py, and its `sh` blocks are not run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from command_line import ROOT, environment

BLOCK = re.compile(r"^```(console|diff)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
FIGURE = re.compile(r"(\d+(?:\.\d+)?) ?(GiB|MiB|s\b|%)")

# Releases of torch and transformers move the figures a little. The words and all other numbers must be as shown.
SCALE = {"GiB": 1024, "MiB": 1, "s": 1, "%": 1}
TOLERANCE = {"GiB": 50, "MiB": 50, "s": 0.03, "%": 2}  # after scaling, so sizes are in MiB


def one_line(text):
    """Where lines wrap depends on the terminal and on the lengths of paths."""
    return " ".join(text.split())


def end_of(part, printed, start):
    """Where the first match of `part` after `start` ends, or None."""
    pieces = FIGURE.split(part)
    words, figures = pieces[::3], list(zip(pieces[1::3], pieces[2::3], strict=True))
    pattern = re.compile(FIGURE.pattern.join(map(re.escape, words)))
    for match in pattern.finditer(printed, start):
        found = zip(match.groups()[::2], match.groups()[1::2], strict=True)
        if all(map(is_close, figures, found)):
            return match.end()
    return None


def is_close(shown, found):
    (shown_number, unit), (found_number, found_unit) = shown, found
    same_kind = unit == found_unit or {unit, found_unit} == {"GiB", "MiB"}
    difference = float(shown_number) * SCALE[unit] - float(found_number) * SCALE[found_unit]
    return same_kind and abs(difference) <= TOLERANCE[unit]


def first_missing(shown, printed):
    """The first stretch of `shown`, between its `...`, that `printed` lacks in that order."""
    position = 0
    for part in one_line(shown).split("..."):
        position = end_of(part.strip(), one_line(printed), position)
        if position is None:
            return part
    return None


def edit(script, diff):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert script.read_text().count(before) == 1
    script.write_text(script.read_text().replace(before, after))


def follow(page, tmp_path, vllm=None):
    """Returns how many commands ran. With `vllm`, an environment, those that name it run, and otherwise the others."""
    folder, ran = tmp_path / "checkout", 0
    shutil.copytree(ROOT / "examples", folder / "examples")
    first = [f"{vllm}/bin"] if vllm else []
    activated = environment(
        tmp_path, PATH=os.pathsep.join([*first, str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    for kind, block in BLOCK.findall((ROOT / page).read_text()):
        if kind == "diff":
            edit(folder / "train.py", block)
            continue
        for command, shown in COMMAND.findall(block):
            if command.startswith("cd "):
                folder = (folder / command.removeprefix("cd ")).resolve()
            elif ("vllm" in command) == bool(vllm):
                done = subprocess.run(
                    ["bash", "-c", command], cwd=folder, env=activated, capture_output=True, text=True
                )
                assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
                assert first_missing(shown, done.stdout) is None, f"{command}\n{done.stdout}"
                ran += 1
    return ran
