"""Every operator runs on the virtual GPU, or fails as ours. cuDNN's workspaces are real, and optional."""

import json
import re

import numpy as np
import pytest
from command_line import ROOT

from alloclab.devices.units import GIB, MIB
from alloclab.traces.format import EVENT, Kind, Trace

# These fail on a card too: no CUDA kernel, or a first sample whose types the kernel refuses.
NOT_ON_A_CARD = {
    "sparse.mm.reduce",
    "_softmax_backward_data",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}
NOT_ON_A_T4 = {"torch.ops.aten._flash_attention_forward"}


@pytest.mark.slow
@pytest.mark.parametrize("card", ["t4", "a100_80gb", "rtx3090", "rtx4090", "h100_80gb", "b200", "rtx5090"])
def test_every_operator_of_pytorchs_catalogue_runs(trials, card):
    (result,) = trials(f"device={card} trace=false -- python", ROOT / "tests/scripts/whole_catalogue.py")
    tried, errors = json.loads(re.search("^saw (.*)", (result["folder"] / "trial.log").read_text(), re.MULTILINE)[1])
    assert tried > 650
    assert {
        name: errors[name] for name in errors.keys() - NOT_ON_A_CARD - (NOT_ON_A_T4 if card == "t4" else set())
    } == {}


READ_THEMSELVES = """
import torch
from torch import nn
card = {"device": "cuda"}
assert torch.isin(torch.arange(5, **card), torch.arange(3, 300, **card)).tolist() == [False] * 3 + [True] * 2
assert torch.tensor([1] * 9 + [2] * 5000, **card).mode().values.item() == 2
assert torch.matrix_exp(torch.randn(8, 300, 300, **card)).shape == (8, 300, 300)
scores = torch.randn(50, 4, 9, requires_grad=True, **card).log_softmax(2)
nn.CTCLoss()(scores, torch.ones(4, 7, dtype=torch.long, **card), torch.full((4,), 50), torch.full((4,), 7)).backward()
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 8, batch_first=True), 1).cuda().eval()
torch.cuda.reset_peak_memory_stats()
padding = (torch.arange(20_000) >= torch.tensor([[20_000], [9000]])).cuda()
with torch.no_grad():  # as nested tensors; all the scores would take 24 GiB
    encoder(torch.randn(2, 20_000, 64, **card), src_key_padding_mask=padding)
assert torch.cuda.max_memory_allocated() < 1 << 30
torch.fft.rfft(torch.randn(300, 400, **card))
torch.linalg.inv(torch.randn(20, 500, 500, **card))
torch.linalg.svd(torch.randn(300, 400, **card))
assert torch.empty(1 << 37, **card).cpu().nbytes == 1 << 39
sparse = torch.eye(9).to_sparse().cuda()
sparse @ torch.ones(9, 9, **card)
sparse @ sparse
"""


def test_operators_that_read_their_own_results_run_and_a_gap_is_named_as_ours(job):
    result = job(READ_THEMSELVES, "device=rtx3090 device.memory=520GiB")
    assert (result["status"], "no fault of the job's" in result["reason"]) == ("unsupported", True), result["reason"]
    assert "cusparseSpGEMM" in (result["folder"] / "trial.log").read_text()
    assert {"cuFFT's", "cuSOLVER's", "cuSPARSE's"} <= {each.split()[0] for each in result["inexact"]}


SIZED_BY_ARGUMENTS = """
import torch
rows, lengths = torch.randn(4000, 900, device="cuda"), torch.full((20,), 200)
labels = torch.ones(20, 7, dtype=torch.long, device="cuda")
torch.nn.functional.ctc_loss(rows.view(200, 20, 900), labels, lengths, torch.full((20,), 7))
assert torch.linalg.lstsq(rows, rows[:, :8]).solution.shape == (900, 8)
assert len(rows.repeat_interleave((rows > 0).sum(1), 0, output_size=9000)) == 9000
assert torch.repeat_interleave(torch.tensor([2, 0, 1]).cuda(), output_size=3).tolist() == [0, 0, 2]
"""


@pytest.mark.slow
def test_a_size_that_arguments_give_is_no_doubt(job):
    result = job(SIZED_BY_ARGUMENTS)
    assert (result["status"], result.get("doubts")) == ("ok", None), result.get("reason")


CONVOLUTION = """
import torch
layer = torch.nn.Conv2d(64, 64, 3, padding=1).half().cuda()
with torch.no_grad():
    layer(torch.empty(64, 64, 512, 512, dtype=torch.half, device="cuda"))
"""


@pytest.mark.slow
def test_a_workspace_that_does_not_fit_is_a_fallback_in_the_run_and_in_its_replay(job, trials):
    roomy, tight = job.sweep(CONVOLUTION, "device=a100_80gb budget=20GiB,5GiB")
    assert roomy["peak_live_bytes"] > 7 * GIB > roomy["least_peak_bytes"] >= 4 * GIB
    assert (tight["status"], tight.get("doubts")) == ("ok", None)
    assert any("did not fit" in note for note in tight["notes"])
    (replayed,) = trials("workload=snapshot budget=5GiB", f"workload.path={roomy['folder'] / 'trace.zip'}")
    assert replayed["status"] == "ok" and replayed["min_budget_bytes"] < 5 * GIB


def test_only_a_block_that_is_freed_at_once_is_taken_for_a_workspace():
    rows = [(1, Kind.ALLOC), (2, Kind.ALLOC), (2, Kind.FREE), (1, Kind.FREE)]
    trace = Trace(
        np.array([(address, 8 * MIB, 0, 0, kind) for address, kind in rows], EVENT), fallbacks=[(8 * MIB, MIB)]
    )
    assert (trace.workspaces, trace.least_peak_bytes) == ({1: MIB}, 9 * MIB)


FLASH = """
import torch
from transformers.models.auto.modeling_auto import AutoModelForCausalLM
from transformers.models.llama.configuration_llama import LlamaConfig
heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
config = LlamaConfig(vocab_size=9, hidden_size=256, intermediate_size=256, num_hidden_layers=1, **heads)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="flash_attention_2").cuda()
ids = torch.ones(2, 32768, dtype=torch.long)
model(ids.cuda(), (torch.arange(32768) < torch.tensor([[32768], [9]])).cuda(), labels=ids.cuda()).loss.backward()
"""


@pytest.mark.slow
def test_flash_attention_2_runs_without_its_package_and_builds_no_mask(job):
    result = job(FLASH)
    assert result["status"] == "ok", result["reason"]
    assert result["peak_live_bytes"] < 2 * GIB  # a mask alone would take that
    assert any("flash-attn is not installed" in note for note in result["notes"])
