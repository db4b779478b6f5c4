"""`Sizing` against the arithmetic of Llama 3.1 8B, and against a search that tries every value."""

from dataclasses import replace

import pytest
from shapes import GEMMA3_4B, MISTRAL_7B, QWEN3_30B

from alloclab.devices.presets import preset
from alloclab.devices.units import GIB, KIB, MIB
from alloclab.runtime import Architecture, Settings
from alloclab.runtime.sizing import Sizing

LLAMA = Architecture.from_config(preset("model", "llama3_8b")["config"])
PARAMETERS, IN_A_LAYER, IN_TWO_TABLES = 8_030_261_248, 218_112_000, 2 * 128256 * 4096
KV_A_TOKEN = 128 * KIB


def sizing(schedule="layerwise", tokens=65536):
    return Sizing(LLAMA, Settings(schedule, chunk=1024, block_size=1024), tokens, 2)


def test_kv_is_either_on_the_card_or_on_the_host():
    some = sizing(tokens=10_000).with_blocks(3)
    assert (some.resident_kv_bytes, some.host_kv_bytes) == (3072 * KV_A_TOKEN, 6928 * KV_A_TOKEN)
    for whole in (some.with_blocks(99), sizing("gpu_only", 10_000).with_blocks(0)):
        assert (whole.settings.num_gpu_blocks, whole.resident_kv_bytes) == (10, 10_000 * KV_A_TOKEN)
        assert whole.host_kv_bytes == 0


def test_offloaded_weights_leave_two_layers_of_buffers_behind():
    assert (sizing().device_weight_bytes, sizing().host_weight_bytes) == (2 * PARAMETERS, 0)
    offloaded = replace(sizing(), num_gpu_layers=10)
    assert offloaded.host_weight_bytes == 2 * (22 * IN_A_LAYER + IN_TWO_TABLES)
    assert offloaded.device_weight_bytes == 2 * (12 * IN_A_LAYER + 4096)


@pytest.mark.parametrize("schedule", ["layerwise", "streaming", "concat"])
def test_the_most_blocks_and_layers_are_the_most_that_fit(schedule):
    base, found = sizing(schedule).with_blocks(0), set()
    ways = [base, replace(base, settings=replace(base.settings, borrow_kv=schedule == "layerwise"))]
    by_blocks = [min(way.with_blocks(n).device_bytes for way in ways) for n in range(65)]
    by_layers = [replace(base, num_gpu_layers=n).device_bytes for n in range(33)]
    for room in range(2 * GIB, 40 * GIB, GIB // 3):
        blocks, layers = (
            max((n for n, need in enumerate(needs) if need <= room), default=0) for needs in (by_blocks, by_layers)
        )
        assert base.with_most_blocks(room).settings.num_gpu_blocks == blocks
        assert base.with_most_layers(room).num_gpu_layers == (None if base.device_bytes <= room else layers)
        found.add(blocks)
    assert {0, 64} < found


def test_prefill_borrows_kv_memory_only_where_that_makes_the_job_fit():
    room = 20 * GIB
    most = sizing().placed(room)
    assert most.settings.borrow_kv and most.device_bytes <= room
    assert room - most.device_weight_bytes - most.resident_kv_bytes < 0.7 * GIB
    assert sizing().placed(room, blocks=most.settings.num_gpu_blocks) == most
    assert not sizing().placed(room, blocks=4).settings.borrow_kv
    assert not sizing().placed(40 * GIB).settings.borrow_kv


@pytest.mark.parametrize(("kv_format", "bits"), [("k8v8", 8.5), ("k8v4", 6.5), ("k4v4", 4.5)])
def test_rounded_kv_takes_its_bits_and_half_a_bit_of_scale(kv_format, bits):
    rounded = Sizing(LLAMA, Settings("gpu_only", kv_format=kv_format), 65536, 2)
    assert rounded.resident_kv_bytes == 65536 * KV_A_TOKEN * bits / 16


def test_int8_halves_the_layers_and_leaves_the_tables():
    layers = replace(sizing(), weight_format="int8").device_weight_bytes - 2 * IN_TWO_TABLES
    assert layers == pytest.approx(32 * IN_A_LAYER, rel=0.001)


@pytest.mark.parametrize(("config", "mib"), [(MISTRAL_7B, 512), (GEMMA3_4B, 5 * 256 + 29 * 4)])
def test_a_sliding_layer_keeps_only_its_window(config, mib):
    whole = Sizing(Architecture.from_config(config), Settings(), 65536, 2).placed(80 * GIB)
    assert (whole.resident_kv_bytes, whole.host_kv_bytes) == (mib * MIB, 0)


def test_a_mixture_keeps_all_kv_and_then_the_experts_that_fit():
    shapes, room = Architecture.from_config(QWEN3_30B), 20 * GIB
    assert shapes.parameters == 30_532_122_624
    placed = Sizing(shapes, Settings(), 32768, 2).placed(room)
    assert placed.host_kv_bytes == 0
    assert placed.host_weight_bytes == 48 * (128 - placed.num_gpu_experts) * 3 * 768 * 2048 * 2
    assert placed.device_bytes <= room < replace(placed, num_gpu_experts=placed.num_gpu_experts + 1).device_bytes
