"""Our runtime beside transformers, in one run: memory and launches on the virtual GPU, speed on the CPU or a card."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import tempfile
from statistics import median

from scale import FEWER_LAYERS, sized
from tables import show

from alloclab.devices.units import GIB
from alloclab.experiments.api import run
from alloclab.trials.records.result import Result

SCHEDULES = ("layerwise", "streaming")


def above_weights(result: Result) -> float:
    return (result["peak_live_bytes"] - result["weight_bytes"]) / GIB


def memory(lengths: str, chunk: int) -> None:
    common = "-m", "device=rtx3090", "utilization=1", f"chunk={chunk}", f"tokens={lengths}", *FEWER_LAYERS
    peers = run(*common, "workload=transformers", "workload.mode=offloaded")
    ours = [run(*common, f"runtime={name}", "num_gpu_blocks=0", "num_kv_buffers=1") for name in SCHEDULES]
    peaks, launches = [], []
    for trials in zip(peers, *ours, strict=True):
        peer, tokens = trials[0], trials[0]["tokens"]
        peaks.append([f"{tokens:,}"])
        launches.append([f"{tokens:,}"])
        for trial in trials:
            if trial["status"] != "ok":
                peaks[-1].append(trial["status"])
                launches[-1].append(trial["status"])
                continue
            peaks[-1].append(f"{above_weights(trial):.2f}")
            launches[-1].append(f"{trial['prefill_launches'] / -(-tokens // chunk):,.0f}")
            if trial is not peer and peer["status"] == "ok":
                peaks[-1][-1] += f" ({above_weights(trial) / above_weights(peer):.2f}x)"
                launches[-1][-1] += f" ({trial['prefill_launches'] / peer['prefill_launches']:.2f}x)"
    columns = ["tokens", "transformers, offloaded", *SCHEDULES]
    show(f"Peak live GiB above the weights: Llama 3.1 8B, virtual rtx3090, chunk {chunk}", columns, peaks)
    show("Kernel launches a chunk, same trials", columns, launches)


def speed(device: str, lengths: str, chunk: int, dtypes: str, rounds: int) -> None:
    rows = []
    for dtype, tokens in itertools.product(dtypes.split(","), lengths.split(",")):
        # Random weights have no stop token, so both sides decode the same number of steps.
        job = "model=smollm2_135m", "model.weights=random", f"chunk={chunk}", f"dtype={dtype}", f"tokens={tokens}"
        both = "-m", "workload=transformers,inference", *job
        # The sides take turns, so that a machine whose speed drifts favours neither.
        turns = [run(*both, f"device={device}", "repeats=1", "new_tokens=24") for _ in range(rounds)]
        rows.append([dtype, f"{int(tokens):,}"])
        for phase in ("prefill", "decode"):
            sides = [[trial[f"{phase}_tokens_per_s"] for trial in side] for side in zip(*turns, strict=True)]
            rows[-1] += [f"{median(rates):,.1f} ({(max(rates) - min(rates)) / median(rates):.0%})" for rates in sides]
            rows[-1].append(f"{median(sides[1]) / median(sides[0]):.2f}x")
        peer, ours = run(*both, "device=rtx3090", "new_tokens=1")
        rows[-1].append(f"{ours['prefill_launches'] / peer['prefill_launches']:.2f}x")
        print("done:", *rows[-1], file=sys.stderr, flush=True)  # a row can take a quarter of an hour
    columns = ["dtype", "tokens", "prefill, theirs", "ours", "ratio", "decode, theirs", "ours", "ratio", "launches"]
    title = f"Tokens a second, median (spread) of {rounds}: SmolLM2-135M, measured on {device}, chunk {chunk}"
    show(f"{title}. Launches are counted on the virtual rtx3090", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("memory", "speed"))
    parser.add_argument("--chunk", type=int, default=1024)
    parser.add_argument("--memory-tokens", default=sized("65536,131072,262144", tiny="2048"))
    parser.add_argument("--speed-tokens", default=sized("2048,8000", tiny="32"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where speed is measured")
    parser.add_argument("--dtypes", default=sized("float32,bfloat16", tiny="float32"))
    parser.add_argument("--rounds", type=int, default=sized(3, tiny=1))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if options.only != "speed":
            memory(options.memory_tokens, options.chunk)
        if options.only != "memory":
            speed(options.device, options.speed_tokens, options.chunk, options.dtypes, options.rounds)


if __name__ == "__main__":
    main()
