"""Values with shapes only. The reference is the same expression on the CPU, with real, finite numbers."""

import gc
import math

import psutil
import pytest
import rig
import torch
import transformers
from torch.nn.functional import one_hot

from alloclab.devices.units import KIB, MIB
from alloclab.probe.values.host_values import HostValues
from alloclab.probe.values.value_store import Limits


@pytest.fixture
def values():
    with HostValues() as mode:
        yield mode


def unknown(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda") * 2


def partly_written(device):
    x = torch.zeros(4, 4, dtype=torch.long, device=device)
    x[1:3, ::2] = 7
    return x.masked_fill_(x == 0, 2).t().contiguous()


@pytest.mark.parametrize(
    "compute",
    [
        lambda device: torch.arange(12, device=device).view(3, 4).t().cumsum(0),
        lambda device: torch.tensor([0.5, 2.0], device=device).log2().half(),
        lambda device: torch.tensor([3, 0, 3, 1], device=device).unique(return_counts=True)[1],
        lambda device: torch.arange(6, device=device)[torch.arange(6, device=device) % 2 == 0],
        lambda device: torch.add(torch.ones(3, device=device), 2, out=torch.empty(0, device=device)),
        lambda device: torch.arange(4.0, device=device).view(torch.int32),
        lambda device: torch.ones(4096, 4096, dtype=torch.bool, device=device).sum(1)[:2],
        lambda device: torch.tensor([1, 9, 4], device=device).topk(2).indices,
        partly_written,
    ],
)
def test_small_and_uniform_values_are_exact(values, compute):
    assert compute("cuda").tolist() == compute("cpu").tolist()
    assert not values.read_backs


GUARDS = [
    lambda x: torch.isfinite(x).all(),
    lambda x: x.isnan().any() | x.isinf().any(),
    lambda x: (~x.isfinite()).sum(),
    lambda x: x.isfinite().sum() == x.numel(),
    lambda x: x.isfinite().float().mean(),
    lambda x: (x != x).any(),
    lambda x: (x.abs() == math.inf).any(),
    lambda x: torch.stack([x.isfinite().all(), x.norm().isfinite()]).all(),
    lambda x: x[x.isfinite()].numel(),
    lambda x: x.isnan().nonzero().shape[0],
    lambda x: math.isfinite(x.sum().item()),
    lambda x: x.abs().max() < 1e4,
    lambda x: x.sum() == 0,
]


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("shape", [(), (300, 300), (2100, 2100)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_unknown_numbers_are_finite(values, guard, shape, mode):
    with mode():
        assert float(guard(unknown(*shape))) == float(guard(torch.full(shape, 0.5)))


def test_a_grad_scaler_steps_and_keeps_its_scale(values):
    weight = torch.nn.Parameter(unknown(1000, 1000))
    optimizer, scaler = torch.optim.SGD([weight], momentum=0.9), torch.amp.GradScaler(init_scale=8.0)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert "momentum_buffer" in optimizer.state[weight]
    assert scaler.get_scale() == 8


@pytest.mark.parametrize(
    "route",
    [
        lambda scores: scores.topk(2).indices,
        lambda scores: scores.t().topk(3, dim=0).indices.t(),
        lambda scores: scores.argmax(1),
        lambda scores: scores.t().argmin(0, keepdim=True).t(),
        lambda scores: scores.max(dim=-1).indices,
        lambda scores: scores.sort(descending=True).indices[:, :2],
        lambda scores: scores.argsort()[:, -1],
        lambda scores: scores.softmax(-1).multinomial(2),
    ],
)
def test_routing_is_spread_evenly(values, route):
    chosen = route(unknown(1200, 12))
    even = [chosen.numel() // 12] * 12
    assert chosen.flatten().bincount().tolist() == even
    assert chosen.int().histc(12, 0, 11).tolist() == even
    assert one_hot(chosen, 12).flatten(0, -2).sum(0).tolist() == even
    assert [len(torch.where(chosen == expert)[0]) for expert in range(12)] == even
    assert all(len(set(row)) == len(row) for row in chosen.reshape(1200, -1).tolist())
    assert [kind for _, kind, _ in values.guesses.uses] == ["routing"]
    values.rules.routes_unevenly = True
    counts = route(unknown(1200, 12)).flatten().bincount()
    assert len(counts) == 12 and counts.min() > 0 and counts.max() > 1200 - 12


def test_a_large_one_hot_mask_is_followed_or_reported():
    for limits, experts_hit in ((Limits(), 128), (Limits(most_routing_integers=1 << 22), 0)):
        with HostValues(limits) as values:
            mask = one_hot(unknown(4224, 128).topk(8).indices, 128)
            assert len(mask.sum((0, 1)).nonzero()) == experts_hit
        assert bool(values.lost_routing) == (experts_hit == 0)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_generates_to_its_length(experts):
    config = transformers.MixtralConfig(
        vocab_size=3000, hidden_size=512, intermediate_size=2048, num_hidden_layers=1, num_attention_heads=8
    )
    with rig.watching() as result, torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=experts
        )
        ids = torch.full((2, 16), 5)
        for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}):
            assert model.generate(ids, max_new_tokens=4, pad_token_id=0, **options).shape == (2, 20)
    assert "doubts" not in result
    assert any("spread evenly" in reason for reason in result["inexact"])


def test_values_are_capped_and_given_back():
    with HostValues(Limits(float_cap_bytes=MIB)) as values:
        kept = [torch.full((64 * KIB,), 3.0, device="cuda") for _ in range(6)]
        assert [x[0].item() for x in kept] == [3, 3, 3, 3, 1, 1]
        assert (values.store.held_bytes, values.store.refused) == (MIB, 2)
        assert torch.arange(10_000, device="cuda").sum().item() == 49_995_000  # integers still have room
        del kept
        assert values.store.held_bytes == 0


def test_large_masks_take_no_host_memory(values):
    before_bytes = psutil.Process().memory_info().rss
    x = unknown(100 * MIB)
    selected = x[x.isfinite()]
    assert torch.allclose(x, selected)
    assert psutil.Process().memory_info().rss - before_bytes < 50 * MIB


def test_tensors_die_without_the_cycle_collector(values):
    gc.collect()
    gc.disable()
    try:
        before_bytes = rig.allocator.stats().live_bytes
        x = unknown(1200, 12)
        rows = torch.where(x.argmax(1) == 3)[0]
        x[rows].sum().item(), x[x > 0].tolist(), rows[rows + 10_000]  # the last fails on the host
        del x, rows
        assert (rig.allocator.stats().live_bytes, values.store.held_bytes) == (before_bytes, 0)
    finally:
        gc.enable()
