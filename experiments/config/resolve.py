"""From a composed config to a trial's spec. All checking of user input happens here and in the workloads' `resolve`."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from typing import Any

from ...allocators import AllocatorError
from ...devices import Device, DeviceError, discover
from ...devices.device import MOST_VIRTUAL_BYTES, NEWEST_VIRTUAL, OLDEST_VIRTUAL
from ...devices.host_memory import total_host_bytes
from ...devices.presets import MACHINE, RATES, SHARES, card_from
from ...devices.torch_build import Build
from ...devices.units import GIB, KIB, MIB, format_bytes
from ...devices.virtual import MOST_CARDS
from ...trials import workloads
from ...trials.cures.key import levers_of
from ...trials.errors import BadInput
from ...trials.keys import Keys, card_size_notes
from ...trials.records.options import Options
from ...trials.records.spec import AllocatorSpec, TrialSpec
from .composed import Composed

_KINDS = ("auto", "cuda", "cpu", "virtual")
_USUAL_UTILIZATION = 0.9  # as in conf/config.yaml
_MOST_HOST_BYTES = 1 << 46
_IDLE_CARD_BYTES = 16 * MIB  # a card with no process on it shows a little in use


def resolve(composed: Composed) -> TrialSpec:
    return resolve_with_config(composed)[0]


def resolve_with_config(composed: Composed) -> tuple[TrialSpec, dict[str, Any]]:
    """The spec, and a copy of the config with what resolving settled, such as the length of a given prompt."""
    keys = Keys(copy.deepcopy(composed.config), composed.given, composed.sweep_folder or composed.folder)
    notes = [
        f"{key} is ignored: this trial's {key.partition('.')[0]} has no such option" for key in sorted(composed.stray)
    ]
    _unify_chunk(keys)
    keys.whole_or_auto("jobs", 1, 1024)
    keys.text("mlflow.experiment", "a name")
    workload = workloads.load(name := keys.choice("workload.kind", workloads.NAMES))
    in_sweep = composed.sweep_folder is not None and not composed.remote
    build = workload.torch_build(keys)
    if composed.remote and keys.get("device.kind") == "cuda":
        device = Device("cuda", "the node's card", MOST_VIRTUAL_BYTES)  # the node checks again, against its own
    else:
        device = _replay_device(keys) if workload.is_recording else _device(keys, notes, build, in_sweep=in_sweep)
    if (device.count or 1) > 1 and not workload.runs_a_job:
        raise BadInput(f"device.count is for a job of your own, after --: workload={name} uses one card")
    notes += card_size_notes(keys)
    if in_sweep:
        keys.trials_at_once = _trials_at_once(keys, device)
    falls_to_cpu = device.kind == "cpu" and keys.get("device.kind") == "auto"
    if keys.flag("min_budget") and not keys.flag("trace") and not workload.is_recording:
        raise BadInput("min_budget=true replays the trial's trace, so it needs trace=true")
    allocator, budget_bytes = _allocator(keys, composed.choices["allocator"]), _budget(keys, device, notes, workload)
    if device.kind == "cuda" and keys.get("budget") is None:
        device = replace(device, utilization=keys.get("utilization"))
    spec = TrialSpec(
        device=device,
        allocator=allocator,
        budget_bytes=budget_bytes,
        workload=name,
        options=Options(),
        threads=None if keys.get("device.threads") is None else keys.whole("device.threads", 1, 1024),
        trace=keys.flag("trace"),
        min_budget=keys.flag("min_budget") or falls_to_cpu,
        rerun_uncapped=keys.flag("rerun_uncapped"),
        timeout_s=keys.positive("timeout_s", 10**7),
        notes=notes,
        given=sorted(set(keys.given)),
        host_memory_bytes=_host_memory(keys, is_this_machine=device.kind != "virtual" and not composed.remote),
    )
    levers_of(keys, spec)  # only a user's job takes them
    return workload.resolve(keys, spec), keys.config


def _host_memory(keys: Keys, *, is_this_machine: bool) -> int | None:
    if keys.get("host_memory") is not None:
        return keys.size("host_memory", MIB, _MOST_HOST_BYTES)
    return total_host_bytes() if is_this_machine else None


def _unify_chunk(keys: Keys) -> None:
    short, long = keys.get("chunk"), keys.get("chunk_size")
    if short != long and "chunk_size" in keys.given:
        raise BadInput(f"chunk={short} and chunk_size={long} are one key with two values: give only one")
    chunk = keys.whole("chunk_size" if "chunk_size" in keys.given else "chunk", 1, 1 << 24)
    keys.config["chunk"] = keys.config["chunk_size"] = chunk


def _device(keys: Keys, notes: list[str], build: Build | None = None, *, in_sweep: bool = False) -> Device:
    kind = keys.choice("device.kind", _KINDS)
    if kind == "cpu":
        return Device("cpu", "cpu")
    may_be_real = kind == "auto" and not any(key.startswith("device.") for key in keys.given)
    try:
        if kind == "cuda" or (may_be_real and discover.has_usable_gpu(build)):
            return _real_card(keys, notes, build, in_sweep=in_sweep)
        unusable = discover.why_no_real_gpu(build) if may_be_real else None
        if may_be_real and not discover.can_host_virtual(build):
            why = unusable or f"there is no GPU, and {discover.why_no_virtual(build)}"
            notes.append(f"device=auto ran on the CPU, where smollm2_135m is the default model: {why}")
            return Device("cpu", "cpu")
        discover.require_virtual_host(build)
    except DeviceError as error:
        raise BadInput(f"device={keys.get('device.name') if kind == 'virtual' else kind}: {error}") from error
    if unusable:
        notes.append(f"device=auto is the virtual rtx3090, and not this machine's GPU: {unusable}")
    elif may_be_real:
        notes.append("no real GPU was found, so device=auto is the virtual rtx3090")
    return _virtual_card(keys)


def _real_card(keys: Keys, notes: list[str], build: Build | None, *, in_sweep: bool) -> Device:
    """A sweep's trials may land on any card, so all are sized for the one with the least room."""
    first = discover.require_real_gpu(build)
    cards = discover.real_gpus()[: keys.whole_or_auto("jobs", 1, 1024)] if in_sweep else [first]
    for card in cards:
        if why := discover.why_unusable(card, build):
            raise DeviceError(f"{why}. Or leave that card out, with CUDA_VISIBLE_DEVICES")
    least = min(cards, key=lambda card: card.available_bytes)
    if len({card.name for card in cards}) > 1:
        notes.append(
            f"this sweep runs on cards of different kinds, and sizes every trial's work for the {least.name}; "
            "CUDA_VISIBLE_DEVICES chooses among them"
        )
    return least


def _trials_at_once(keys: Keys, device: Device) -> int:
    """Of a sweep's trials that hold real numbers."""
    asked = keys.whole_or_auto("jobs", 1, 1024)
    return len(discover.real_gpus()[:asked]) if device.kind == "cuda" else asked or 1


def _replay_device(keys: Keys) -> Device:
    """Replay is always on the virtual GPU, and may need no torch. The device only says how large a card is."""
    if (kind := keys.choice("device.kind", _KINDS)) == "cpu":
        return Device("cpu", "cpu")
    return _device(keys, []) if kind == "cuda" else _virtual_card(keys)


def _virtual_card(keys: Keys) -> Device:
    capability = re.fullmatch(r"(\d\d?)\.(\d)", str(keys.get("device.capability")))
    if not capability or not OLDEST_VIRTUAL <= (int(capability[1]), int(capability[2])) <= NEWEST_VIRTUAL:
        raise keys.refuse("device.capability", "from 7.5 to 12.0")
    keys.text("device.name", "a name")
    keys.size("device.memory", keys.size("device.context", 0, 64 * GIB) + 2 * MIB, MOST_VIRTUAL_BYTES)
    keys.whole("device.sms", 1, 1024)
    keys.whole("device.threads_per_sm", 1024, 2048)
    keys.size("device.shared_memory_per_sm", 64 * KIB, MIB)
    keys.size("device.l2_cache", KIB, GIB)
    for rate in RATES:
        keys.positive(f"device.{rate}", 10**6)
    for share in SHARES:
        if share in keys.config["device"]:
            keys.positive(f"device.{share}", 1)
    if isinstance(prices := keys.get("device.price"), dict):
        name = keys.get("device.name")
        raise BadInput(
            f"device.price lists {', '.join(prices)}, and not {name}: add {name}:PRICE, or choose by device="
        )
    for key in MACHINE:
        if keys.get(f"device.{key}") is not None:
            keys.positive(f"device.{key}", 10**6)
    keys.flag("device.peer_access")
    if keys.get("device.count") is not None:
        keys.whole("device.count", 1, MOST_CARDS)
    return card_from(keys.config["device"])


def _budget(keys: Keys, device: Device, notes: list[str], workload: workloads.Workload) -> int | None:
    if workload.runs_a_job and "utilization" not in keys.given and keys.get("utilization") == _USUAL_UTILIZATION:
        keys.config["utilization"] = 1.0  # on a card, nothing would hold a script back
    utilization = keys.positive("utilization", 1)
    if keys.get("budget") is not None and "utilization" in keys.given:
        raise BadInput("budget and utilization set the same cap: give only one")
    if workload.is_recording:
        return None  # it depends on the recording
    if device.kind == "cpu":
        if keys.get("budget") is not None:
            keys.size("budget", 1, MOST_VIRTUAL_BYTES)
        notes.append("on the CPU no CUDA allocator takes part, and there is no budget")
        return None
    least = device.context_bytes + 2 * MIB
    if keys.get("budget") is not None:
        budget = keys.size("budget", least, device.total_bytes)
    elif (budget := int(utilization * device.total_bytes)) < least:
        context = format_bytes(device.context_bytes)
        raise keys.refuse("utilization", f"above {least / device.total_bytes:.3f}, since the context takes {context}")
    if device.others_bytes > _IDLE_CARD_BYTES and budget > device.available_bytes:
        notes.append(
            f"other processes hold {format_bytes(device.others_bytes)} of the {device.name}, so this trial is sized "
            f"for the {format_bytes(device.available_bytes)} that is free"
        )
    return min(budget, device.available_bytes)


def _allocator(keys: Keys, name: str) -> AllocatorSpec:
    options = {key: value for key, value in keys.config["allocator"].items() if key != "backend"}
    spec = AllocatorSpec(name, keys.text("allocator.backend", "a class, as package.module.Class"), options)
    try:
        spec.create()
    except ValueError as error:
        raise BadInput(f"allocator.{error}") from error
    except (AllocatorError, TypeError) as error:
        raise BadInput(f"allocator={name}: {error}") from error
    return spec
