"""Stands for Slurm's commands in a job, so that a batch script runs here and submits nothing.

The job runs this file by its path, as `slurm.py COMMAND ARGUMENTS`, so it needs only the standard library.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

SUBMITTING = ("sbatch", "srun", "salloc")
_COMMANDS = (*SUBMITTING, "scancel", "scontrol", "squeue", "sinfo", "module")
_RANK_VARIABLE = "ALLOCLAB_SLURM_RANK"  # absent on a real card, where one rank cannot stand for others
_HEAD_BYTES = 1 << 16
# The options of srun and sbatch that take no value. Any other does.
_SWITCHES = [
    "-H",
    "-K",
    "-O",
    "-Q",
    "-W",
    "-X",
    "-Z",
    "-k",
    "-l",
    "-s",
    "-u",
    "-v",
    "--contiguous",
    "--exact",
    "--exclusive",
    "--hold",
    "--kill-on-bad-exit",
    "--label",
    "--no-kill",
    "--no-requeue",
    "--overcommit",
    "--overlap",
    "--oversubscribe",
    "--parsable",
    "--preserve-env",
    "--pty",
    "--quiet",
    "--requeue",
    "--spread-job",
    "--test-only",
    "--unbuffered",
    "--use-min-nodes",
    "--verbose",
    "--wait",
    "--get-user-env",
    "--container-mount-home",
    "--no-container-mount-home",
    "--container-writable",
    "--container-remap-root",
    "--no-container-entrypoint",
]


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The options, and the command after them."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        word = words[at]
        has_value = "=" in word or word in _SWITCHES or (len(word) > 2 and word[1] != "-")
        at += 1 if has_value else 2
    return list(words[:at]), list(words[at + (words[at : at + 1] == ["--"]) :])


def _count(text: str) -> int:
    """The first of a range, or the number in gpu:a100:4."""
    gpus = next((each for each in text.split(",") if each.startswith("gpu")), text)
    number = re.fullmatch(r"(\d+)(-\d+)?", gpus.rpartition(":")[2])
    return int(number[1]) if number else int(gpus.startswith("gpu"))


def _parsed(options: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="slurm", add_help=False, allow_abbrev=False)
    for names in ("-N --nodes", "-n --ntasks", "--ntasks-per-node --tasks-per-node", "-c --cpus-per-task"):
        parser.add_argument(*names.split(), type=_count, default=0)
    for names in ("--gpus-per-node", "--gres", "-G --gpus", "--gpus-per-task"):
        parser.add_argument(*names.split(), type=_count, default=0)
    for names in ("-a --array", "-J --job-name", "--wrap"):
        parser.add_argument(*names.split())
    return parser.parse_known_args(options)[0]


def _allocation(options: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
    """The variables of a job with these options, within the one that has the variables `outer`."""
    asked = _parsed(options)
    nodes = asked.nodes or int(outer.get("SLURM_NNODES", 1))
    per_node = asked.ntasks_per_node or -(-asked.ntasks // nodes) or int(outer.get("SLURM_NTASKS_PER_NODE", 1))
    tasks = asked.ntasks or nodes * per_node
    cards = asked.gpus_per_node or asked.gres or asked.gpus // nodes or asked.gpus_per_task * per_node
    cards = cards or int(outer.get("SLURM_GPUS_ON_NODE", 1))
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), 1),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), tasks),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), cards),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "localhost"),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0),
        "SLURM_NTASKS_PER_NODE": per_node,
        "SLURM_CPUS_PER_TASK": asked.cpus_per_task or outer.get("SLURM_CPUS_PER_TASK", 1),
        "SLURM_JOB_NAME": asked.job_name or outer.get("SLURM_JOB_NAME", "job"),
        "SLURM_SUBMIT_DIR": outer.get("SLURM_SUBMIT_DIR", os.getcwd()),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(cards))),
    }
    if first_task := re.match(r"\d+", asked.array or ""):
        variables |= {"SLURM_ARRAY_JOB_ID": 1, "SLURM_ARRAY_TASK_ID": first_task[0]}
    return {name: str(value) for name, value in variables.items()}


def _directives(script: str) -> list[str]:
    """The options in its #SBATCH lines."""
    if not os.path.isfile(script):
        return []
    with open(script, errors="replace", encoding="utf-8-sig") as file:
        lines = re.findall(r"^#SBATCH\s(.*)", file.read(_HEAD_BYTES), re.MULTILINE)
    return [word for line in lines for word in re.sub(r"\s#.*", "", line).split()]


def with_stand_ins(
    environment: Mapping[str, str], command: Sequence[str], folder: Path, rank: int | None
) -> dict[str, str]:
    """A job's environment, in which Slurm's commands lead here. `rank` is None unless the card is virtual."""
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
    result[_RANK_VARIABLE] = str(rank)
    scripts = [word for word in command[:3] if not word.endswith(".py")]
    options = next(filter(None, map(_directives, scripts)), None)
    return result | _allocation(options, {}) if options else result


def _srun(words: list[str]) -> None:
    """Runs the one task that holds the chosen rank. A task with several cards starts a rank on each."""
    options, command = _split(words)
    variables = _allocation(options, os.environ)
    tasks, per_node, cards = (int(variables[f"SLURM_{name}"]) for name in ("NTASKS", "NTASKS_PER_NODE", "GPUS_ON_NODE"))
    task = min(int(os.environ[_RANK_VARIABLE]) // max(cards // per_node, 1), tasks - 1)
    node, place = divmod(task, per_node)
    variables |= {"SLURM_PROCID": str(task), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(place)}
    os.execvpe(command[0], command, os.environ | variables)


def _sbatch(words: list[str]) -> None:
    options, command = _split(words)
    if wrapped := _parsed(options).wrap:
        command = ["-c", wrapped]
    os.execvpe("bash", ["bash", *command], os.environ | _allocation([*_directives(command[0]), *options], {}))


def _main(name: str, words: list[str]) -> None:
    if name == "scontrol" and words[:1] == ["show"] and words[1:2] in (["hostname"], ["hostnames"]):
        print(*["localhost"] * int(os.environ.get("SLURM_NNODES", 1)), sep="\n")
    if name not in SUBMITTING:
        return
    if _RANK_VARIABLE not in os.environ:
        sys.exit(f"{name}: alloclab submits nothing. Use a virtual card, or run alloclab inside the allocation")
    if not _split(words)[1] and not _parsed(words).wrap:
        sys.exit(f"{name}: give it a script or a command to run")
    try:
        (_sbatch if name == "sbatch" else _srun)(words)
    except OSError as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
