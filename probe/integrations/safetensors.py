"""A call of `save_file` shows that the job saves, as one of `torch.save` does."""

from ...devices.patching import wrap
from .parts import Parts

RELEASES = ("safetensors 0.8.0",)


def install(parts: Parts) -> None:
    wrap("safetensors.torch:save_file", lazily=True)(parts.phases.note_then_save)
