"""The half-precision kernels, which the fp32 logit tests never reach, against an explicit mask in fp32."""

import itertools

import pytest
import rig
import torch

from alloclab.runtime import attention as attention_module
from alloclab.runtime import kernels
from alloclab.runtime.attention import Attention


def reference(q, kv, window):
    q, (k, v) = q.float(), kv.float().repeat_interleave(q.shape[1] // kv.shape[2], 2).unbind(1)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    scores.masked_fill_((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("queries", "cuts", "window"),
    [
        (37, [0, 37], None),
        (37, [0, 300], None),
        (1, [0, 300], None),
        (1, [0, 128, 256, 300], None),
        (37, [*range(0, 257, 8), 300], None),  # 33 merges, whose rounding must not add up
        (37, [0, 100, 230, 263, 300], 50),
        (600, [0, 150, 700, 1300], 90),
        (1, [0, 280, 300], 50),
    ],
)
def test_parts_merge_to_the_reference(dtype, queries, cuts, window):
    torch.manual_seed(0)
    q, kv = (2 * torch.randn(queries, 8, 64)).to(dtype), torch.randn(cuts[-1], 2, 2, 64).to(dtype)
    with rig.computing():
        attention, on_device = Attention(q.to(rig.device), len(kv) - queries, window), kv.to(rig.device)
        for start, stop in itertools.pairwise(cuts):
            attention.add(on_device[start:stop], start)
        result = attention.result().cpu()
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(result.float(), reference(q, kv, window), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("queries", [1, 37])
def test_more_keys_than_one_call_can_index(monkeypatch, queries):
    for module in (attention_module, kernels):
        monkeypatch.setattr(module, "most_keys", lambda _: 64)
    test_parts_merge_to_the_reference(torch.float32, queries, [0, 300], None)


def test_no_call_has_an_offset_past_32_bits():
    with rig.computing():
        kv = torch.empty(1, 2, 32, 128, device=rig.device)
    assert kernels.most_keys(kv) == (262_143 if kv.is_cuda else 1)
