"""What a follow-up turn costs beside the prompt, estimated on the virtual GPU, within a trial's budget.

Its arguments are a trial's keys, such as kv_format=k8v8. The default is Llama 3.1 8B at 64k tokens on the RTX 3090.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from scale import FEWER_LAYERS, sized
from tables import show

from alloclab.experiments.config.compose import compose_all
from alloclab.experiments.config.resolve import resolve
from alloclab.trials.worker.session import Session
from alloclab.trials.workloads.inference import sizing_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--appended", type=int, default=200, help="tokens")
    options = parser.parse_args()
    keys = options.keys or sized([], tiny=["tokens=1024", *FEWER_LAYERS])
    (composed,) = compose_all(["device=rtx3090", "trace=false", f"new_tokens={options.appended + 1}", *keys])
    spec = resolve(composed)
    generation, sizing = spec.generation, sizing_of(spec)
    with tempfile.TemporaryDirectory() as folder, (session := Session(spec, Path(folder))).measuring():
        import torch

        from alloclab.probe.compiling import prepare_for_compile
        from alloclab.probe.timing.timeline import Timeline
        from alloclab.runtime import Engine, load_model

        prepare_for_compile(session)
        model = load_model(
            generation.config,
            dtype=getattr(torch, generation.dtype),
            weight_format=sizing.weight_format,
            num_gpu_layers=sizing.num_gpu_layers,
            num_gpu_experts=sizing.num_gpu_experts,
        )
        engine, timeline, rows = Engine(model, sizing.settings, sizing.max_tokens), Timeline(session.gpu), []
        for call, tokens in ((engine.prefill, generation.tokens), (engine.append, options.appended)):
            before_s = timeline.seconds()
            call([0] * tokens)
            rows.append([f"`{call.__name__}`", f"{tokens:,}", f"{timeline.seconds() - before_s:.2f}"])
    show(f"Estimated on {spec.device.label}", ["Call", "Tokens", "Seconds"], rows)


if __name__ == "__main__":
    main()
