"""A pipeline's VAE encodes and decodes a tile at a time."""

from __future__ import annotations

from typing import Any

from ...devices.patching import Original, wrap
from .job import Job, Use
from .lever import Lever


def _install(job: Job, use: Use) -> None:
    use.left_alone("no_vae")

    @wrap("diffusers.pipelines.pipeline_utils:DiffusionPipeline.register_modules", lazily=True)
    def register_then_tile(register: Original, pipeline: Any, **modules: Any) -> None:
        register(pipeline, **modules)
        if (vae := modules.get("vae")) is not None and hasattr(vae, "use_tiling"):
            vae.enable_tiling()
            use.changed("tiling", model=type(pipeline).__name__, name=type(vae).__name__)


LEVER = Lever(
    summary="For a diffusers pipeline: its VAE works on a tile at a time, and blends the seams",
    install=_install,
    edit=lambda use: (f"once `pipe`, the {use.get('model')}, is made", ["pipe.vae.enable_tiling()"]),
    saves={"vae_activations": 1},
    changes_results=True,
    reasons={"no_vae": "the job makes no pipeline of diffusers with a VAE that can be tiled"},
)
