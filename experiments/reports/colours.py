"""The colour of each thing that is drawn, for the pages and the picture alike."""

from __future__ import annotations

# In the order in which they are stacked. A result has weights or parameters, as its workload calls them.
KIND_COLOURS = {
    "weights": "#8a68b8",
    "parameters": "#8a68b8",
    "gradients": "#e07b1a",
    "optimizer": "#3f9b55",
    "kv": "#27b0b8",
    "activations": "#2f74c0",
    "other": "#8c8c8c",
}
LINE_COLOURS = ("#2456b0", "#d9559b", "#7fb82e", "#a9571c", "#5fb4f0", "#0c7a66", "#b59cf0", "#f09a7a")
LINE_COLOURS += ("#7a2a8c", "#52d0b0", "#8f1f3a", "#55701a", "#f2a7d4", "#2a86a8")
# For the lines whose blocks stay throughout, such as a model's weights, so that what changes stands out.
STEADY_COLOURS = ("#9aa3ad", "#b9c0c8", "#838c97")
OTHER_LINES, FREE, FAILED = "#6f6a5e", "#f3d98b", "#d62f1f"


def kind_colour(kind: str) -> str:
    return KIND_COLOURS.get(kind, KIND_COLOURS["other"])
