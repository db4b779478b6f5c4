"""Hydra's flags that answer instead of running: `--cfg job` and tab completion."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
from collections.abc import Sequence
from unittest import mock

import yaml
from hydra._internal.utils import get_args_parser

from ...trials.errors import BadInput
from ...trials.keys import GROUPS, lookup
from ..commands import COMMANDS
from ..reports.terminal import printable
from .compose import composed_aside, run_hydra
from .overrides import config_flags, key_of
from .trials import check_trials
from .user_command import SEPARATOR

_TAKE_NO_KEYS = {"explain", "diff", "report", "ui"}


def answer_flags(ours: Sequence[str], suffix: Sequence[str], *, remote: bool) -> bool:
    """False if the command is left to Hydra. `suffix` is `--` and the job's command, if there is one."""
    flags = get_args_parser().parse_args(ours)
    if flags.help or flags.hydra_help:
        return False
    if flags.resolve and not flags.cfg:
        raise BadInput("--resolve goes with --cfg job, which always resolves")
    if flags.shell_completion:
        _complete(flags.overrides)
        return True
    if flags.cfg == "job":
        places = config_flags([each for each in ours if each not in flags.overrides])
        _print_configs(flags, [*flags.overrides, *places], suffix, remote)
        return True
    if (flags.cfg or flags.info) and (flags.multirun or flags.run or (flags.cfg and flags.info)):
        raise BadInput("--info, --cfg hydra and --cfg all describe one trial, and go with no other flag. Try --cfg job")
    return False


def _print_configs(flags: argparse.Namespace, arguments: Sequence[str], suffix: Sequence[str], remote: bool) -> None:
    """As each trial's config.yaml would be: checked, and with what checking settles. One YAML document for each."""
    with composed_aside([*["-m"] * flags.multirun, *arguments, *suffix]) as configs:
        for composed in configs:
            composed.remote = remote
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
        run_hydra(lambda _: None, ["--shell-completion", *overrides], as_typed=True)


def _completions(shell: str) -> list[str]:
    """Hydra is shown only the choices of groups and the last word, since it would fail on our commands and flags."""
    program, *words = os.environ.get("COMP_LINE", "").split(" ")
    words = words[1:] if os.path.basename(program).startswith("python") else words
    *earlier, last = words or [""]
    if SEPARATOR in earlier or last.startswith("-") or set(earlier[:1]) & _TAKE_NO_KEYS:
        return []  # the shell then offers files
    chosen = [each for each in earlier if key_of(each) in GROUPS and "=" in each and "," not in each]
    key, _, values = last.partition("=")
    done = values[: values.rfind(",") + 1]  # of a sweep's list
    line = " ".join(["alloclab", *chosen, f"{key}={values.removeprefix(done)}" if done else last])
    with (
        mock.patch.dict(os.environ, COMP_LINE=line),
        contextlib.redirect_stdout(io.StringIO()) as said,
        contextlib.suppress(BadInput),  # half a command line is often a wrong one
    ):
        run_hydra(lambda _: None, ["--shell-completion", f"query={shell}", *config_flags(earlier)], as_typed=True)
    commands = [] if earlier else [name for name in COMMANDS if name.startswith(last)]
    return [*commands, *(each.replace("=", f"={done}", 1) for each in said.getvalue().split())]
