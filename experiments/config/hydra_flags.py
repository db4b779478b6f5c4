"""Hydra's flags that answer instead of running: `--help`, `--info`, `--cfg` and tab completion."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, cast
from unittest import mock

import hydra
import yaml
from hydra._internal.utils import get_args_parser

from ...trials.errors import BadInput
from ...trials.keys import GROUPS, lookup
from ..commands import COMMANDS
from ..reports.terminal import printable
from .compose import composed_aside
from .overrides import in_our_words, key_of
from .trials import check_trials
from .user_command import SEPARATOR

_TAKE_NO_KEYS = {"explain", "diff", "report", "ui"}


def answer_flags(ours: Sequence[str], suffix: Sequence[str]) -> bool:
    """False if there is no such flag. `suffix` is `--` and the job's command, if there is one."""
    flags = get_args_parser().parse_intermixed_args(ours)
    if flags.help or flags.hydra_help:
        _ask_hydra(ours)
    elif flags.resolve and not flags.cfg:
        raise BadInput("--resolve goes with --cfg job, which always resolves")
    elif flags.shell_completion:
        _complete(flags.overrides)
    elif flags.cfg == "job":
        _print_configs(flags, suffix)
    elif not (flags.cfg or flags.info):
        return False
    elif flags.multirun or flags.run or (flags.cfg and flags.info):
        raise BadInput("--info, --cfg hydra and --cfg all describe one trial, and go with no other flag. Try --cfg job")
    else:
        _ask_hydra(ours)
    return True


def _ask_hydra(arguments: Sequence[str]) -> None:
    """Hydra prints the answer itself. With HYDRA_FULL_ERROR it raises an error, instead of exiting with 1."""
    with (
        mock.patch.object(sys, "argv", [sys.argv[0], *arguments]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        in_our_words(),
    ):
        cast(Any, hydra.main("pkg://alloclab.conf", "config", version_base="1.3")(lambda _: None))()


def _print_configs(flags: argparse.Namespace, suffix: Sequence[str]) -> None:
    """As each trial's config.yaml would be: checked, and with what checking settles. One YAML document for each."""
    places = ["--config-dir", flags.config_dir] if flags.config_dir else []
    with composed_aside([*["-m"] * flags.multirun, *flags.overrides, *places, *suffix], may_launch=True) as configs:
        trial_set = check_trials(configs)
    for trial in trial_set.trials:
        config = trial.config if flags.package in (None, "_global_") else lookup(trial.config, flags.package)
        if config is None:
            raise BadInput(f"--package {flags.package}: that key is unknown or unset")
        if trial_set.sweep_folder:
            print(f"--- # {printable(trial.name)}")
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")


def _complete(overrides: Sequence[str]) -> None:
    action, _, shell = overrides[0].partition("=") if len(overrides) == 1 else ("", "", "")
    if action not in ("install", "uninstall", "query") or shell not in ("bash", "zsh", "fish"):
        raise BadInput("--shell-completion takes install=SHELL or uninstall=SHELL, for bash, zsh or fish")
    if action == "query":
        print(*_completions(shell), sep="\n" if shell == "fish" else " ")
    else:
        _ask_hydra(["--shell-completion", *overrides])


def _completions(shell: str) -> list[str]:
    """Hydra is shown only the choices of groups and the last word, since it would fail on our commands and flags."""
    program, *words = os.environ.get("COMP_LINE", "").split(" ")
    words = words[1:] if os.path.basename(program).startswith("python") else words
    *earlier, last = words or [""]
    if SEPARATOR in earlier or last.startswith("-") or set(earlier[:1]) & _TAKE_NO_KEYS:
        return []  # the shell then offers files
    chosen = [each for each in earlier if key_of(each) in GROUPS and "=" in each and "," not in each]
    places = [f"--config-dir={each}" for each in re.findall(r"(?:--config-dir|-cd)[= ](\S+)", " ".join(earlier))]
    key, _, values = last.partition("=")
    done = values[: values.rfind(",") + 1]  # of a sweep's list
    line = " ".join(["alloclab", *chosen, f"{key}={values.removeprefix(done)}" if done else last])
    with (
        mock.patch.dict(os.environ, COMP_LINE=line),
        contextlib.redirect_stdout(io.StringIO()) as said,
        contextlib.suppress(BadInput),  # half a command line is often a wrong one
    ):
        _ask_hydra(["--shell-completion", f"query={shell}", *places])
    commands = [] if earlier else [name for name in COMMANDS if name.startswith(last)]
    return [*commands, *(each.replace("=", f"={done}", 1) for each in said.getvalue().split())]
