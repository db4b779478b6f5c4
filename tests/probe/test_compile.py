"""torch.compile, Triton and CUDA graphs in whole trials, and what is read from source."""

import pytest

from alloclab.devices.units import MIB
from alloclab.probe.compiling.written import written_names


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("tl.store(b + i, tl.load(a + i), mask=i < n)", "b"),
        ("row = b + tl.load(a)\n    row += n\n    tl.atomic_add(row, 1)", "b"),
        ("x = tl.load(a)\n    tl.store(b, helper(x).to(a.dtype.element_ty))", "b"),
        ("helper(a + 1)\n    tl.load(b)", "a"),
        ("for p in (a, b):\n        tl.store(p, 0)", "ab"),
        ("d = tl.make_tensor_descriptor(b, [n], [1], [8])\n    d.store([0], a.load([0]))", "b"),
        ("tl.store(pointer=b, value=tl.load(a))", "b"),
        ("tl.load(a) + tl.load(b)", ""),
    ],
)
def test_the_pointers_that_a_kernel_writes_through(body, written):
    assert written_names(f"def kernel(a, b, n):\n    {body}") & {"a", "b"} == set(written)


@pytest.mark.slow
def test_reduce_overhead_has_the_same_peak_under_remap(job):
    program = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 2048)).cuda()
compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.AdamW(model.parameters())
for _ in range(5):
    compiled(torch.empty(8192, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
assert any(any(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot())
"""
    caching, remap = job.sweep(program, "allocator=caching,remap steps=null")
    assert (caching["status"], remap["status"]) == ("ok", "ok"), remap.get("reason")
    assert remap["peak_live_bytes"] == pytest.approx(caching["peak_live_bytes"], rel=0.01)


ATTENTION = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

def peak_of_attention(masked):
    q, k, v = (torch.empty(2, 1024, 16, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in "qkv")
    mask = torch.empty(2, 1, 1024, 1024, device="cuda", dtype=torch.bool) if masked else None
    torch.cuda.reset_peak_memory_stats()
    out = torch.nn.functional.scaled_dot_product_attention(*(x.requires_grad_() for x in (q, k, v)), mask)
    out.backward(torch.empty_like(q))
    return torch.cuda.max_memory_allocated()

for masked in (False, True):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        own = peak_of_attention(masked)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert abs(peak_of_attention(masked) / own - 1) < 0.01
"""


def test_cudnns_attention_takes_the_memory_of_pytorchs_own_kernels(job):
    result = job(ATTENTION, "device=h100_80gb")
    assert (result["status"], result["inexact"]) == ("ok", []), result.get("reason")


COMPILED = """
import os
os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("own_cache")
import torch
from torch._dynamo.utils import counters
os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("own_cache")

@torch.compile
def chain(x):
    y = x.sin().cos() * x.exp() + x.tanh()
    torch._dynamo.graph_break()
    return y

x = torch.empty(64 << 20, device="cuda")
for _ in range(2):
    chain(x)
assert not os.path.exists("own_cache") and counters["stats"]["unique_graphs"] == 1
print("cache hits:", counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_compiled_code_is_fused_cached_and_alike_under_every_allocator(tmp_path, trials):
    (tmp_path / "job.py").write_text(COMPILED)
    line = "-m device=h100_80gb allocator=caching,expandable,rmm,arena jobs=1 -- python job.py"
    results = trials(line, XDG_CACHE_HOME=str(tmp_path / "cache"))
    logs = [(result["folder"] / "trial.log").read_text() for result in results]
    assert [log.split("cache hits: ")[1][0] for log in logs] == ["0", "1", "1", "1"]
    # The input, the output, and a buffer the size of the L2 cache while the kernel is tuned. Eager needs four tensors.
    assert {result["peak_live_bytes"] for result in results} == {(256 + 256 + 50) * MIB}
    assert not any(result.get("doubts") or result.get("inexact") for result in results)


PADDED = """
import torch
x, w = (torch.empty(size, device="cuda", dtype=torch.bfloat16) for size in ((8192, 768), (768, 50257)))
torch.compile(lambda: x @ w)()
"""


@pytest.mark.slow
def test_an_unaligned_product_is_padded_in_the_uncapped_rerun_as_in_the_trial(job):
    roomy, tight = job.sweep(PADDED, "budget=4GiB,1GiB")
    assert roomy["peak_live_bytes"] == tight["oom"]["uncapped"]["peak_live_bytes"]
    assert roomy["peak_live_bytes"] > 2 * (8192 * 768 + 2 * 768 * 50257 + 8192 * 50257)  # with a padded copy of w


FLEX_AND_GRAPHS = """
import torch
from torch.nn.attention.flex_attention import flex_attention

q = torch.empty(1, 8, 8192, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
attend = torch.compile(flex_attention, mode="reduce-overhead")
for _ in range(3):
    attend(q, q, q).sum().backward()
    q.grad = None
assert any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())
"""


@pytest.mark.slow
def test_flex_attention_in_a_graph_never_holds_its_scores(job):
    result = job(FLEX_AND_GRAPHS, "min_budget=true")
    assert result["status"] == "ok", result["reason"]
    assert result["peak_live_bytes"] < 128 * MIB  # the scores would be 1 GiB
    assert result["peak_live_bytes"] < result["min_budget_bytes"] <= result["peak_reserved_bytes"]
    assert not any("gaps" in note or "lacks" in note for note in result["notes"])
