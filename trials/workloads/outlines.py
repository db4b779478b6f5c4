"""The outline of a model that runs through transformers' own layers. The survey needs torch, so a child makes it."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from ...runtime import UnsupportedModel
from ...runtime.outline import Outline
from ..child import PARENT_VARIABLE, describe_exit, die_with_parent, module_command
from ..imports import without_collection
from . import routes


def outline_of(config: dict[str, Any], dtype: str) -> Outline:
    answer = _surveyed(json.dumps(config), dtype)
    if "refusal" in answer:
        raise UnsupportedModel(answer["refusal"])
    return TypeAdapter(Outline).validate_python(answer)


@functools.cache
def _surveyed(config: str, dtype: str) -> dict[str, Any]:
    environment = os.environ | {PARENT_VARIABLE: str(os.getpid()), "CUDA_VISIBLE_DEVICES": ""}
    command = [*module_command("workloads.outlines"), dtype]
    done = subprocess.run(command, input=config, env=environment, capture_output=True, text=True)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        return {"refusal": f"the process that looks at this model {describe_exit(done.returncode)}: {last_words}"}
    return json.loads(done.stdout.splitlines()[-1])


def _main(dtype: str) -> None:
    die_with_parent()
    with without_collection():
        import torch

        from ...runtime.adapter.survey import survey_config

    try:
        answer = asdict(survey_config(json.load(sys.stdin), getattr(torch, dtype)).outline)
    except UnsupportedModel as error:
        answer = {"refusal": routes.with_route(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    _main(sys.argv[1])
