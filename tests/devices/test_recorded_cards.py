"""The virtual GPU against what `make gpu-check` and `benchmarks/card/` measured on real cards, under torch 2.11."""

import json

import pytest
from command_line import ROOT

from alloclab.devices.presets import preset_like, virtual_card
from alloclab.traces.format import Trace
from tools.card_check import gpu_check
from tools.card_check.card_side import CardSide

RECORDED, OPERATORS = ROOT / "tests/recorded", ROOT / "benchmarks/card/operators.py"
H100 = CardSide.load(RECORDED / "h100_80gb/card.json")
slow = pytest.mark.slow


def rows_in(path):
    lines = [line for line in path.read_text().splitlines() if line.startswith('{"name"')]
    return {row["name"]: row for row in map(json.loads, lines)}


@pytest.mark.parametrize("name", ["h100_80gb", "h200"])
def test_a_preset_leaves_no_more_room_than_its_card_had_while_training(name):
    card, preset = CardSide.load(RECORDED / name / "card.json").device, virtual_card(name)
    outside_bytes = max(row["outside_bytes"] for row in rows_in(RECORDED / name / "models.jsonl").values())
    room_bytes = card.total_bytes - outside_bytes
    assert preset_like(card) == preset
    assert 0.998 * room_bytes < preset.total_bytes - preset.context_bytes <= room_bytes


@slow
@pytest.mark.parametrize("name", ["rmm-layerwise", "remap-layerwise", "expandable-layerwise", "caching-concat"])
def test_a_virtual_trial_has_the_figures_of_the_real_one(tmp_path, name):
    real = H100.trials[name]
    virtual = gpu_check._virtual_trial(H100.device, name, {"cap_bytes": real.cap_bytes}, tmp_path)
    for key in ("peak_live_bytes", "peak_reserved_bytes", "h2d_bytes"):
        assert virtual[key] == pytest.approx(getattr(real, key), rel=0.01), key


@slow
@pytest.mark.parametrize(
    "trace",
    ["h100_80gb/caching-cnn", "h100_80gb/caching-concat", "h100_80gb/expandable-layerwise", "h200/remap-layerwise"],
)
def test_a_cards_trace_replays_to_what_the_card_reserved(trials, trace):
    card, name = trace.split("/")
    path, real = RECORDED / f"{trace}.zip", CardSide.load(RECORDED / card / "card.json").trials[name]
    line = f"workload=snapshot device={card} budget=7GiB min_budget=false allocator={name.partition('-')[0]}"
    (replayed,) = trials(line, f"workload.path={path}")
    assert Trace.load(path).peak_live_bytes == pytest.approx(real.peak_live_bytes, rel=1e-3)
    assert replayed["peak_reserved_bytes"] == real.peak_reserved_bytes


@slow
def test_operators_peak_as_on_the_card(trials):
    names = ["linear", "attention, grouped", "attention, flash", "conv, 3d", "layer norm", "cross entropy", "embedding"]
    (result,) = trials("device=h100_80gb -- python", OPERATORS, *names)
    real, virtual = rows_in(RECORDED / "h100_80gb/operators.jsonl"), rows_in(result["folder"] / "trial.log")
    for name in names:
        assert virtual[name]["peak_live_bytes"] == pytest.approx(real[name]["peak_live_bytes"], rel=0.02), name


@slow
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("eigh 30000x3x3", "workspace"),
        ("svd 1000000x8", "workspace"),
        ("sparse product, wide", "workspace"),
        ("unique, inverse", "workspace"),
        ("LSTM, inference, both ways", "workspace"),
        ("RNN, training, 32x1024x64x256x1", "workspace"),
        ("FFT, prime", "fft_plans"),
    ],
)
def test_a_workspace_that_is_not_counted_is_a_doubt_only_where_it_may_not_fit(trials, name, code):
    real_bytes = rows_in(RECORDED / "h100_80gb/operators.jsonl")[name]["peak_live_bytes"]
    too_small = virtual_card("h100_80gb").context_bytes + real_bytes - 1
    tight, roomy = trials(f"-m device=h100_80gb budget={too_small}B,20GiB -- python", OPERATORS, name)
    assert (tight["doubt_codes"], roomy["status"], roomy.get("doubt_codes")) == ([code], "ok", None)


@slow
def test_training_convolutions_at_the_very_edge_of_the_cap_is_a_doubt(job):
    """Under such a cap, a real H100 ran out of memory with a ResNet-50 that fitted the virtual one."""
    program = """
import torch
held = torch.empty(7 << 30, dtype=torch.uint8, device="cuda")
torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(2, 8, 16, 16, device="cuda")).sum().backward()
"""
    tight, roomy = job.sweep(program, "device=h100_80gb budget=8050MiB,9GiB")
    assert (tight["doubt_codes"], roomy["status"], roomy.get("doubt_codes")) == (["cudnn_gradients"], "ok", None)
