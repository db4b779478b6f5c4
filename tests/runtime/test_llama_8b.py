"""Llama 3.1 8B's shapes on the virtual cards, through the command line."""

import json
import linecache

import pytest
from command_line import ALLOCATORS, ROOT, THE_OOM, alloclab
from sizes import FOUR_LAYERS, sized

from alloclab.devices.units import GIB, MIB


def test_every_allocator_fits_in_70_percent_with_the_same_live_peak(trials):
    tokens, chunk = sized((4096, 1024), (65536, 128))
    tight = "num_kv_buffers=1 utilization=0.7 new_tokens=2 min_budget=false"
    results = trials(f"-m {ALLOCATORS},remap,planned tokens={tokens} chunk={chunk} {tight}")
    assert [(r["status"], r["allocator"], r["allocator_source"]) for r in results] == [
        ("ok", name, "model" if name == "rmm" else "real")
        for name in ("caching", "expandable", "rmm", "arena", "remap", "planned")
    ]
    assert len({(r["peak_live_bytes"], r["h2d_bytes"], r["allocations"]) for r in results}) == 1
    for result in results:
        assert result["peak_live_bytes"] <= result["peak_reserved_bytes"] <= result["budget_bytes"] - 371 * MIB
        assert result["host_pinned_bytes"] + result["resident_kv_bytes"] == (tokens + 1) * 128 * 1024
        assert not {"text", "token_ids", "prefill_tokens_per_s"} & result.keys()
    assert results[-1]["plan_hit_rate"] == 1
    graphs_pool_bytes = 2 * MIB  # which is held whole, though little of it is live
    assert results[-1]["plan_bytes"] <= results[-1]["peak_live_bytes"] + graphs_pool_bytes + 2 * MIB


def test_the_64k_oom_is_diagnosed(tmp_path, trials):
    results = trials(f"-m {THE_OOM} runtime.chunk_rope={sized('false', 'false,true')}")
    whole = results[0]
    oom = whole["oom"]
    assert (oom["verdict"], oom["requested_bytes"]) == ("fragmentation", 508 * MIB)
    assert oom["live_bytes"] == pytest.approx(22.49 * GIB, rel=0.01)
    assert oom["largest_free_bytes"] < 508 * MIB
    line = int(oom["requested_at"].split(":")[1].split()[0])
    assert "torch.cat(outputs)" in linecache.getline(str(ROOT / "runtime/concat.py"), line)
    held = sum(each["bytes"] for each in oom["holders"] if "concat.py" in each["line"] or "embed" in each["line"])
    assert held == pytest.approx(14.25 * 508 * MIB, rel=0.02)
    for result, (peak, finishes) in zip(results, ((24.36, False), (23.0, True)), strict=False):
        assert result["oom"]["uncapped"]["peak_live_bytes"] == pytest.approx(peak * GIB, rel=0.005)
        assert result["oom"]["uncapped"]["perfect_allocator_finishes"] is finishes

    assert "no allocator finishes the job on this card: 1.1" in whole["remedy"]
    for cure in ("allocator=rmm", "runtime.preallocate_output=true"):  # the README says that neither is one
        (result,) = trials(f"{THE_OOM} {cure} rerun_uncapped=false trace=false")
        assert result["status"] == "oom"

    assert json.loads(alloclab(tmp_path, "explain --json", whole["folder"]).out)["verdict"] == "fragmentation"
    assert "only fail later" in alloclab(tmp_path, "explain", whole["folder"] / "result.json").out
    of_its_trace = json.loads(alloclab(tmp_path, "explain --json", whole["folder"] / "trace.zip").out)
    assert of_its_trace["remedy"] == whole["remedy"]
    (replayed,) = trials("workload=snapshot", f"workload.path={whole['folder']}/trace.zip")
    for key in ("status", "peak_live_bytes", "peak_reserved_bytes"):
        assert replayed[key] == whole[key]
    assert replayed["oom"]["live_bytes"] == oom["live_bytes"]


def test_gpu_only_needs_a_larger_card(trials):
    small, large = trials("-m runtime=gpu_only device=rtx3090,a100_40gb rerun_uncapped=false new_tokens=2")
    assert (small["status"], small["oom"]["verdict"], large["status"], large["h2d_bytes"]) == ("oom", "budget", "ok", 0)


@pytest.mark.slow
def test_streaming_memory_does_not_grow_with_length(trials):
    lengths = sized(f"tokens=65536,196608 {FOUR_LAYERS}", "tokens=65536,1048576")
    short, long = trials(f"-m runtime=streaming {lengths} budget=16.5GiB num_gpu_blocks=0")
    assert (short["status"], long["status"]) == ("ok", "ok")
    assert long["peak_live_bytes"] == pytest.approx(short["peak_live_bytes"], rel=0.01)
    assert any("goes past the 131072" in note for note in long["notes"])


@pytest.mark.slow
def test_131k_tokens_on_a_4_gib_card(trials):
    line = "tokens=131000 runtime.offload_weights=true device.memory=4GiB chunk=1024 num_kv_buffers=1"
    (result,) = trials(line)
    assert (result["status"], result["num_gpu_layers"]) == ("ok", 1)


@pytest.mark.slow
def test_we_hold_less_and_launch_less_than_transformers(trials):
    common = f"chunk=1024 num_gpu_blocks=0 num_kv_buffers=1 new_tokens=2 {sized(FOUR_LAYERS, '')}"
    (peer,) = trials(f"workload=transformers workload.mode=offloaded {common}")
    assert peer["peak_live_bytes"] - peer["weight_bytes"] == pytest.approx(1.73 * GIB, rel=0.1)
    ours = trials(f"-m runtime=layerwise,streaming {common}")
    for result, share in zip(ours, (0.65, 0.25), strict=True):
        assert result["peak_live_bytes"] - result["weight_bytes"] <= share * (
            peer["peak_live_bytes"] - peer["weight_bytes"]
        )
    assert ours[0]["prefill_launches"] <= peer["prefill_launches"] / 2


@pytest.mark.slow
def test_replaying_a_runs_own_trace_gives_its_figures(trials):
    job = "tokens=8192 chunk=1000 num_gpu_blocks=1 min_budget=false"
    for run in trials(f"-m allocator=expandable,rmm runtime.graphs=false,auto {job}"):
        (replayed,) = trials("workload=snapshot", f"workload.path={run['folder']}/trace.zip")
        for key in ("allocator", "peak_reserved_bytes"):
            assert replayed[key] == run[key]
        pool_bytes = 2 * MIB if run["decode_graphs"] else 0  # a replay counts all of a private pool as live
        assert 0 <= replayed["peak_live_bytes"] - run["peak_live_bytes"] <= pool_bytes
