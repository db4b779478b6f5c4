"""Stands for Slurm's commands in a job, so that a batch script runs here and submits nothing.

The job runs this file by its path, as `slurm.py COMMAND ARGUMENTS`, so it needs only the standard library.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SUBMITTING = ("sbatch", "srun", "salloc")
SLURM_FOLDER = "slurm"  # has the stand-ins
_COMMANDS = (*SUBMITTING, "scancel", "scontrol", "squeue", "sinfo", "module")
_RANK_VARIABLE = "ALLOCLAB_SLURM_RANK"  # absent on a real card, where one rank cannot stand for others
_SKIPPED_VARIABLE, _SKIPPED = "ALLOCLAB_SLURM_SKIPPED", "skipped.jsonl"
_HEAD_BYTES = 1 << 16
# The options that take no value, or take one only after "=". The last are those of pyxis.
_SWITCH = re.compile(
    r"-[EHIKOQXZklsuv]|--(async|bcast|bell|compress|consolidate-segments|contiguous|disable-status|exact|exclusive"
    r"|external-launcher|get-user-env|hold|ignore-pbs|immediate|kill-command|kill-on-bad-exit|label|multi-prog|nice"
    r"|no-allocate|no-bell|no-kill|no-requeue|no-shell|oom-kill-step|overcommit|overlap|oversubscribe|parsable"
    r"|preserve-env|propagate|pty|quiet|quit-on-interrupt|reboot|requeue|resv-ports|send-libs|spread-job"
    r"|spread-segments|stepmgr|test-only|unbuffered|use-min-nodes|verbose|wait-for-children|x11"
    r"|(no-)?container-(mount-home|remap-root|entrypoint)|container-(writable|readonly))"
)
_SWITCHES_OF_SBATCH = ("-W", "--wait")  # srun's take seconds
# Slurm sets each of these variables only if its option was given.
_ONLY_IF_ASKED = {
    "ntasks_per_node": "SLURM_NTASKS_PER_NODE",
    "ntasks_per_gpu": "SLURM_NTASKS_PER_GPU",
    "cpus_per_task": "SLURM_CPUS_PER_TASK",
    "gpus": "SLURM_GPUS",
    "gpus_per_node": "SLURM_GPUS_PER_NODE",
    "gpus_per_task": "SLURM_GPUS_PER_TASK",
    "gpu_bind": "SLURM_GPU_BIND",
    "partition": "SLURM_JOB_PARTITION",
}


def _split(name: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The options, and the command after them."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        word = words[at]
        is_switch = _SWITCH.fullmatch(word) or (name == "sbatch" and word in _SWITCHES_OF_SBATCH)
        at += 1 if is_switch or "=" in word or (len(word) > 2 and word[1] != "-") else 2
    return list(words[:at]), list(words[at + (words[at : at + 1] == ["--"]) :])


def _least(text: str) -> int:
    """The first of a range or a list."""
    return int(re.split("[-,]", text)[0])


def _gpus(text: str) -> int:
    """As in 4, or volta:3,kepler:1."""
    counts = (each.rpartition(":")[2] for each in text.split(","))
    return sum(int(count) if count.isdigit() else 1 for count in counts)


def _gpus_among(resources: str) -> int:
    return sum(_gpus(each) for each in resources.split(",") if each.removeprefix("gres/").partition(":")[0] == "gpu")


def _parsed(options: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="slurm", add_help=False, exit_on_error=False)
    for names in ("-N --nodes", "-n --ntasks", "--ntasks-per-node --tasks-per-node", "--ntasks-per-gpu"):
        parser.add_argument(*names.split(), type=_least, default=0)
    for names in ("-c --cpus-per-task", "--gpus-per-node", "-G --gpus", "--gpus-per-task"):
        parser.add_argument(*names.split(), type=_gpus, default=0)
    parser.add_argument("--gres", type=_gpus_among, default=0)
    for names in ("-a --array", "-J --job-name", "-p --partition", "-D --chdir", "--wrap", "--export", "--gpu-bind"):
        parser.add_argument(*names.split(), default="")
    try:
        return parser.parse_known_args(options)[0]
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from error


def _rounded_up(count: int, parts: int) -> int:
    return -(-count // parts)


@dataclass
class _Layout:
    nodes: int = 1
    tasks: int = 1
    cards: int = 1  # of a node

    @property
    def per_node(self) -> int:
        return _rounded_up(self.tasks, self.nodes)

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> _Layout:
        """That of the allocation that this process is in."""
        nodes = int(variables.get("SLURM_NNODES", 1))
        return cls(nodes, int(variables.get("SLURM_NTASKS", nodes)), int(variables.get("SLURM_GPUS_ON_NODE", 1)))

    def within(self, asked: argparse.Namespace) -> _Layout:
        """A job or a step with these options. What they leave open stays as it is here."""
        tasks = asked.ntasks or (asked.gpus // asked.gpus_per_task if asked.gpus_per_task else 0)
        if tasks and asked.ntasks_per_node:
            nodes = asked.nodes or _rounded_up(tasks, asked.ntasks_per_node)
        else:
            nodes = asked.nodes or min(self.nodes, tasks or self.nodes)
        cards = asked.gpus_per_node or asked.gres or _rounded_up(asked.gpus, nodes)
        if asked.ntasks_per_gpu and not tasks:
            tasks = nodes * (cards or self.cards) * asked.ntasks_per_gpu
        tasks = tasks or nodes * (asked.ntasks_per_node or self.per_node)
        per_node = _rounded_up(tasks, nodes)
        if asked.ntasks_per_gpu:
            cards = cards or _rounded_up(per_node, asked.ntasks_per_gpu)
        return _Layout(nodes, tasks, cards or asked.gpus_per_task * per_node or self.cards)


def _cards(count: int) -> str:
    return ",".join(map(str, range(count)))


def _variables(asked: argparse.Namespace, layout: _Layout, name: str) -> dict[str, str]:
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), 1),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), layout.nodes),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME", "SLURM_SUBMIT_HOST"), "localhost"),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0),
        **dict.fromkeys(("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"), _cards(layout.cards)),
        **{variable: getattr(asked, option) for option, variable in _ONLY_IF_ASKED.items() if getattr(asked, option)},
        "SLURM_TASKS_PER_NODE": f"{layout.per_node}(x{layout.nodes})" if layout.nodes > 1 else layout.per_node,
        "SLURM_CPUS_ON_NODE": layout.per_node * (asked.cpus_per_task or 1),
        "SLURM_GPUS_ON_NODE": layout.cards,
        "SLURM_JOB_NAME": asked.job_name or name,
        "SLURM_SUBMIT_DIR": os.getcwd(),
    }
    if asked.ntasks or asked.ntasks_per_node or layout.tasks != layout.nodes:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), layout.tasks)
    variables |= dict(each.split("=", 1) for each in asked.export.split(",") if "=" in each)
    return {name: str(value) for name, value in variables.items()}


def _array(indices: str, skipped: str) -> dict[str, str]:
    """The variables of its first task. `indices` is such as 0,6,16-32:4%2."""
    ranges = []
    for part in indices.partition("%")[0].split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", part)):
            raise ValueError(f"--array={indices} is no list of indices")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    if not all(ranges):
        raise ValueError(f"--array={indices} has an empty range")
    first, last, count = min(each[0] for each in ranges), max(each[-1] for each in ranges), sum(map(len, ranges))
    if count > 1:
        _note(skipped, "array_tasks", task=first, tasks=count, last=last)
    numbers = {"ID": first, "MIN": first, "MAX": last, "COUNT": count, "STEP": ranges[0].step}
    return {"SLURM_ARRAY_JOB_ID": "1"} | {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in numbers.items()}


def _allocation(asked: argparse.Namespace, name: str, skipped: str) -> dict[str, str]:
    return _variables(asked, _Layout().within(asked), name) | (_array(asked.array, skipped) if asked.array else {})


def _note(skipped: str, code: str, **data: int) -> None:
    with open(skipped, "a") as file:
        file.write(json.dumps({"code": code, **data}) + "\n")


def skipped_tasks(folder: Path) -> list[dict[str, Any]]:
    """Findings about the tasks that the stand-ins in this folder did not run."""
    noted = folder / _SKIPPED
    return [json.loads(line) for line in noted.read_text().splitlines()] if noted.exists() else []


def _head(script: str) -> list[str]:
    with open(script, errors="replace", encoding="utf-8-sig") as file:
        return file.read(_HEAD_BYTES).splitlines()


def _directives(script: str) -> list[str]:
    """The options in its #SBATCH lines, which end at its first command."""
    options = []
    for line in _head(script) if os.path.isfile(script) else ():
        if line.startswith("#SBATCH"):
            options += shlex.split(line.removeprefix("#SBATCH"), comments=True)
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    if "hetjob" in options:
        raise ValueError("alloclab cannot run a heterogeneous job: give it one component at a time")
    return options


def _interpreter(script: str) -> list[str]:
    """Never a login shell, whose profile could take the stand-ins and the job's Python off the PATH."""
    first = next(iter(_head(script)), "")
    program, *flags = first[2:].split() if first.startswith("#!") and first[2:].strip() else ["bash"]
    flags = [flag.replace("l", "") if re.fullmatch(r"-[a-z]+", flag) else flag for flag in flags]
    here = program if os.path.exists(program) else os.path.basename(program)  # the cluster may keep it elsewhere
    return [here, *(flag for flag in flags if flag not in ("-", "--login"))]


def with_stand_ins(
    environment: Mapping[str, str], command: Sequence[str], folder: Path, rank: int | None
) -> dict[str, str]:
    """A job's environment, in which Slurm's commands lead here. `rank` is None unless the card is virtual.

    Raises ValueError for #SBATCH lines that cannot be read.
    """
    is_in_a_real_job = rank is None and "SLURM_JOB_ID" in environment  # whose srun submits nothing
    folder.mkdir()
    for name in ("sbatch", "salloc") if is_in_a_real_job else _COMMANDS:
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, name])} "$@"\n')
        (folder / name).chmod(0o755)
    result = {**environment, "PATH": os.pathsep.join([str(folder), environment.get("PATH", os.defpath)])}
    if not is_in_a_real_job:
        result["SLURM_CONF"] = str(folder / "none")  # so the real commands, given by their paths, find no cluster
    if rank is None:
        return result
    result |= {_RANK_VARIABLE: str(rank), _SKIPPED_VARIABLE: str(folder / _SKIPPED)}
    for script in () if "sbatch" in command[:3] else command[:3]:  # a batch script that is run as a plain one
        if not script.endswith(".py") and (options := _directives(script)):
            return result | _allocation(_parsed(options), os.path.basename(script), result[_SKIPPED_VARIABLE])
    return result


def _srun(options: list[str], command: list[str]) -> None:
    """Runs the one task that holds the chosen rank. A task with several cards starts a rank on each."""
    asked, skipped = _parsed(options), os.environ[_SKIPPED_VARIABLE]
    layout = _Layout.of(os.environ).within(asked)
    task = min(int(os.environ[_RANK_VARIABLE]) // max(layout.cards // layout.per_node, 1), layout.tasks - 1)
    node, place = divmod(task, layout.per_node)
    of_the_job = {name: os.environ[name] for name in ("SLURM_SUBMIT_DIR", "SLURM_CPUS_ON_NODE") if name in os.environ}
    name = os.environ.get("SLURM_JOB_NAME", os.path.basename(command[0]))
    variables = dict(os.environ) | _variables(asked, layout, name) | of_the_job
    variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(layout.tasks))
    variables |= {"SLURM_PROCID": str(task), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(place)}
    variables |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1", "SLURM_STEP_ID": "0"}
    # These two options bind each task to cards of its own, which it sees from index 0.
    own_cards = int(variables.get("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU" in variables))
    if own_cards and "SLURM_GPU_BIND" not in variables:
        variables["CUDA_VISIBLE_DEVICES"] = _cards(own_cards)
    if layout.tasks > 1:
        _note(skipped, "step_tasks", task=task, tasks=layout.tasks)
    if (sharing := int(variables.get("SLURM_NTASKS_PER_GPU", 1))) > 1:
        _note(skipped, "tasks_share_card", tasks=sharing)
    _start(command, asked, variables)


def _salloc(options: list[str], command: list[str]) -> None:
    asked = _parsed(options)
    _start(command, asked, _outside_any_job() | _allocation(asked, os.path.basename(command[0]), os.devnull))


def _sbatch(options: list[str], command: list[str]) -> None:
    if not command:
        wrapped = _parsed(options).wrap
        with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(os.environ[_SKIPPED_VARIABLE]), delete=False) as file:
            file.write(wrapped or sys.stdin.read())
        if not os.path.getsize(file.name):
            raise ValueError("give it a script to run")
        command = [file.name]
    script, *arguments = command
    asked = _parsed([*_directives(script), *options])
    if "--parsable" in options:  # the caller reads the job's id
        print(1, flush=True)
        os.dup2(2, 1)
    variables = _outside_any_job() | _allocation(asked, os.path.basename(script), os.environ[_SKIPPED_VARIABLE])
    _start([*_interpreter(script), os.path.abspath(script), *arguments], asked, variables)


def _outside_any_job() -> dict[str, str]:
    """The environment, without what an enclosing job asked for."""
    of_a_job = (*_ONLY_IF_ASKED.values(), "SLURM_NTASKS", "SLURM_NPROCS")
    return {name: value for name, value in os.environ.items() if name not in of_a_job}


def _start(command: list[str], asked: argparse.Namespace, variables: dict[str, str]) -> None:
    if asked.chdir:
        os.chdir(asked.chdir)
    os.execvpe(command[0], command, variables)


def _main(name: str, words: list[str]) -> None:
    if name == "scontrol" and words[:1] == ["show"] and words[1:2] in (["hostname"], ["hostnames"]):
        print(*["localhost"] * int(os.environ.get("SLURM_NNODES", 1)), sep="\n")
    if name not in SUBMITTING:
        return
    if _RANK_VARIABLE not in os.environ:
        sys.exit(f"{name}: alloclab submits nothing. Use a virtual card, or run alloclab inside the allocation")
    options, command = _split(name, words)
    if not command and name != "sbatch":
        sys.exit(f"{name}: give it a command to run")
    try:
        {"sbatch": _sbatch, "srun": _srun, "salloc": _salloc}[name](options, command)
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
