"""From an OOM to tried cures, for a full fine-tune of Llama 3 8B under Trainer at 2 x 4,096 tokens on an A100."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

from scale import sized
from tables import show

from alloclab.devices.units import format_bytes
from alloclab.experiments.api import run

CARD = sized(["device=a100_80gb"], tiny=["device=rtx3060", "steps=2"])
JOB = """
import sys, torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192)
config.num_hidden_layers = int(sys.argv[1])
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
arguments = TrainingArguments("out", per_device_train_batch_size=2, bf16=True, save_strategy="no", report_to="none")
Trainer(model, arguments, train_dataset=[{"input_ids": [5] * 4096, "labels": [5] * 4096}] * 2000).train()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("job.py").write_text(JOB)
        started_s = time.monotonic()
        (result,) = run(*CARD, "--", "python", "job.py", str(sized(32, tiny=1)))
        wall_s = time.monotonic() - started_s
    own, rows = result["oom"]["uncapped"], []
    for levers, fits, each in [
        ("none", False, own),
        *((each["levers"], each["fits"], each) for each in result["cures"]),
    ]:
        rows.append(
            [levers, "yes" if fits else "no", format_bytes(each["peak_live_bytes"]), f"{each['est_step_s']:.2f} s"]
        )
    show("Cures", ["levers", "fits", "peak live", "estimated step"], rows)
    print(f"\n{wall_s:.0f} s in all")


if __name__ == "__main__":
    main()
