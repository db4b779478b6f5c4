"""For each lever: what it did in words, and the lines that do the same when they are written into the job."""

from __future__ import annotations

from ...devices.units import format_bytes
from ...trials.records.cure import LeverUse

_LEFT_ALONE = {
    "no_optimizer": "it needs a torch.optim.Optimizer over the parameters of an nn.Module, and the job made none",
    "already": "the job does this already",
    "other_optimizer": "it does not apply to {name}",
    "no_blocks": "{model} has no switch for it, and no blocks that repeat",
    "half_weights": "the weights are in 16 bits already",
    "no_bfloat16": "this card has no fast bfloat16",
    "no_bitsandbytes": "the job's environment lacks bitsandbytes",
    "dtensors": "bitsandbytes cannot step the DTensors of fully_shard or tensor parallelism",
}
_SIDE_EFFECTS = {
    "updates_statistics": "the blocks update their buffers or counters, such as running statistics, twice a step",
    "draws_again": "the blocks draw from a generator that checkpoint does not rewind, such as Python's random, so "
    "their gradients are for other numbers than the forward pass had",
}
_IMPORT = "from torch.utils.checkpoint import checkpoint"
_WRAP_BLOCK = "block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
_NOT_REENTRANT = '{"use_reentrant": False}'
_AUTOCAST = 'torch.autocast("cuda", dtype=torch.bfloat16)'

Edit = tuple[str, list[str]]  # where the lines go, and the lines


def why_unchanged(use: LeverUse) -> str:
    words = _LEFT_ALONE.get(use.get("how", ""), "it found nothing to change")
    return words.format(name=use.get("name"), model=use.get("model"))


def edit_of(lever: str, use: LeverUse) -> Edit:
    return _EDITS[lever](use) if lever in _EDITS else ("", [])


def side_effect_of(use: LeverUse) -> str:
    return "; ".join(words for field, words in _SIDE_EFFECTS.items() if use.get(field))


def _in_arguments(*arguments: str) -> Edit:
    return "in TrainingArguments", [f"{argument}," for argument in arguments]


def _after_the_model(use: LeverUse, lines: list[str]) -> Edit:
    return f"once `model`, the {use.get('model')}, is made, before it is wrapped or compiled", lines


def _reached_by(path: str) -> str:
    return "model" + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in filter(None, path.split(".")))


def _lean_optimizer(use: LeverUse) -> Edit:
    if use.get("trainer"):
        return _in_arguments('optim="adamw_torch_fused"')
    if use.get("how") == "fused":
        return f"in torch.optim.{use.get('name')}(...), in place of any foreach=", ["fused=True,"]
    return f"in torch.optim.{use.get('name')}(...)", ["foreach=False,"]


def _checkpointing(use: LeverUse) -> Edit:
    name, paths = use.get("name", ""), use.get("paths", [])
    is_old_switch = name.startswith("gradient_checkpointing")  # whose default was the reentrant kind
    if use.get("trainer"):
        return _in_arguments(f"{name}=True", *([f"{name}_kwargs={_NOT_REENTRANT}"] if is_old_switch else []))
    if use.get("how") == "switch":
        lines = [f"{_reached_by(path)}.{name}({_NOT_REENTRANT if is_old_switch else ''})" for path in paths]
        if use.get("was_evaluating"):
            lines.append("model.train()  # it checkpoints only in training mode, which also turns dropout on")
    elif use.get("how") == "listed_blocks":
        lines = ["from functools import partial", _IMPORT, f"for block in {_listed(paths)}:", f"    {_WRAP_BLOCK}"]
    else:
        return f"once, before training; it checkpoints {use.get('count')} blocks", [
            _IMPORT,
            *([f"from {use['module']} import {name}"] if "module" in use else []),
            f"forward = {name}.forward",
            f"{name}.forward = lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)",
        ]
    return _after_the_model(use, lines)


def _listed(paths: list[str]) -> str:
    """As a slice, if they are neighbours in one list."""
    parent, _, first = paths[0].rpartition(".") if paths else ("", "", "")
    if first.isdigit():
        start, end = int(first), int(first) + len(paths)
        if paths == [f"{parent}.{index}".lstrip(".") for index in range(start, end)]:
            return f"{_reached_by(parent)}[{start}:{end}]"
    return f"[{', '.join(map(_reached_by, paths))}]"


def _offload_activations(use: LeverUse) -> Edit:
    if use.get("how") == "checkpoint_inputs":
        return _in_arguments('activation_checkpointing_kwargs={"offload": True}')
    around = "trainer.train()" if use.get("trainer") else "the training loop"
    where = f"around {around}; it pins {format_bytes(use.get('host_bytes', 0))} of host RAM or more in each process"
    return where, ["with torch.autograd.graph.save_on_cpu(pin_memory=True):"]


def _autocast(use: LeverUse) -> Edit:
    if use.get("trainer"):
        return _in_arguments("bf16=True")
    if use.get("name") == "training_step":
        return "in Lightning's Trainer", ['precision="bf16-mixed",']
    if use.get("how") == "children":
        return _after_the_model(
            use, ["for block in model.children():", f"    block.forward = {_AUTOCAST}(block.forward)"]
        )
    return f"around each call of the {use.get('model')}", [f"with {_AUTOCAST}:"]


def _adam8bit(use: LeverUse) -> Edit:
    if use.get("trainer"):
        return _in_arguments('optim="adamw_bnb_8bit"')
    name = use.get("name")
    where = f"in place of torch.optim.{name}, without fused= or foreach="
    return where, [f"from bitsandbytes.optim import {name}8bit", f"optimizer = {name}8bit(...)"]


_EDITS = {
    "lean_optimizer": _lean_optimizer,
    "checkpointing": _checkpointing,
    "offload_activations": _offload_activations,
    "autocast": _autocast,
    "adam8bit": _adam8bit,
}
