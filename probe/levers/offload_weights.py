"""Weights wait in host RAM, and each layer's come to the card as it runs. It is for a job that does not train."""

from __future__ import annotations

import sys
from typing import Any

from ...devices.patching import Original, wrap
from ...devices.units import GIB
from .job import Job, Use
from .lever import Edit, Found, Lever

_PIPELINE = "diffusers.pipelines.pipeline_utils:DiffusionPipeline"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_SHARE_FOR_WEIGHTS = 0.5  # of the card, under transformers. The rest is for activations and KV
_ANY_HOST = "4000GiB"


def _card_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The card that a call of `to` names, if any."""
    import torch

    named = (torch.device(each) for each in (*args, kwargs.get("device")) if isinstance(each, str | int | torch.device))
    return next((device for device in named if device.type == "cuda"), None)


def _dtypes_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [each for each in (*args, kwargs.get("dtype")) if isinstance(each, sys.modules["torch"].dtype)]


def _offload_pipelines(use: Use) -> None:
    is_offloading = False

    def offload(pipeline: Any, instead_of: str, *args: Any, **kwargs: Any) -> None:
        nonlocal is_offloading
        is_offloading = True
        pipeline.enable_sequential_cpu_offload(*args, **kwargs)
        is_offloading = False
        use.changed("pipeline", name=instead_of, model=type(pipeline).__name__)

    @wrap(f"{_PIPELINE}.to", lazily=True)
    def offload_if_to_a_card(move: Original, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        if is_offloading or not (card := _card_in(args, kwargs)):
            return move(pipeline, *args, **kwargs)
        for dtype in _dtypes_in(args, kwargs):
            move(pipeline, dtype)
        offload(pipeline, 'pipe.to("cuda")', device=card)
        return pipeline

    @wrap(f"{_PIPELINE}.enable_model_cpu_offload", lazily=True)
    def offload_by_layer(_: Original, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        offload(pipeline, "pipe.enable_model_cpu_offload()", *args, **kwargs)

    @wrap(f"{_PIPELINE}.enable_sequential_cpu_offload", lazily=True)
    def note_its_own(enable: Original, *args: Any, **kwargs: Any) -> None:
        use.left_alone("already")
        enable(*args, **kwargs)

    @wrap(f"{_PIPELINE}.from_pretrained", lazily=True)
    def load_on_the_host(load: Original, *args: Any, device_map: Any = None, **kwargs: Any) -> Any:
        pipeline = load(*args, **kwargs)
        if device_map not in (None, "cpu"):
            offload(pipeline, "from_pretrained's device_map")
        return pipeline


def _offload_models(job: Job, use: Use) -> None:
    room = f"{max(int(_SHARE_FOR_WEIGHTS * job.capped_bytes / GIB), 1)}GiB"

    @wrap(f"{_MODEL}.from_pretrained", lazily=True)
    def load_with_a_limit(load: Original, *args: Any, **kwargs: Any) -> Any:
        if "diffusers" in sys.modules:  # its pipeline offloads this model
            return load(*args, **kwargs)
        if kwargs.get("quantization_config"):
            use.left_alone("quantized")
            return load(*args, **kwargs)
        limits = dict.fromkeys(range(sys.modules["torch"].cuda.device_count()), room) | {"cpu": _ANY_HOST}
        model = load(*args, **kwargs | {"device_map": "auto", "max_memory": dict(limits)})  # it edits them
        if _is_offloaded(model):
            use.changed("device_map", model=type(model).__name__, limits={str(key): limits[key] for key in limits})
            model.cuda = lambda *_, **__: model
            model.to = lambda *args, **kwargs: _cast(model, _dtypes_in(args, kwargs))
        else:
            use.left_alone("small", model=type(model).__name__)
        return model


def _is_offloaded(model: Any) -> bool:
    return "cpu" in getattr(model, "hf_device_map", {}).values()


def _cast(model: Any, dtypes: list[Any]) -> Any:
    return type(model).to(model, *dtypes) if dtypes else model


def _install(job: Job, use: Use) -> None:
    use.left_alone("no_loader")
    _offload_pipelines(use)
    _offload_models(job, use)


def _edit(use: Found) -> Edit:
    if use.get("how") == "pipeline":
        return f"in place of {use.get('name')}", ["pipe.enable_sequential_cpu_offload()"]
    limits = {int(key) if key.isdigit() else key: size for key, size in use.get("limits", {}).items()}
    where = f'in from_pretrained of the {use.get("model")}, with no .to("cuda") or .cuda() after it'
    return where, ['device_map="auto",', f"max_memory={limits},".replace("'", '"')]


LEVER = Lever(
    summary="For inference: sequential offload in diffusers, or a `max_memory` of half the card in transformers",
    install=_install,
    edit=_edit,
    saves={"weights": 1},
    reasons={
        "no_loader": "the job puts no pipeline of diffusers on the card, and loads no model of transformers",
        "quantized": "the model is quantized, and its offloaded layers would not be",
        "small": "the {model} takes less than half of the card",
    },
)
