"""The RAM that a real run would take is estimated, and held to `host_memory`."""

import pytest

from alloclab.devices.host_memory import total_host_bytes
from alloclab.devices.units import GIB

START = """
import torch
net = torch.nn.Linear(8, 8).cuda()
def gib(count):
    return torch.empty(int(count * 2**30), dtype=torch.uint8, device="cuda")
"""
STEPS = """
optimizer, kept, same = torch.optim.SGD(net.parameters(), 0.1), [], torch.ones(1 << 18)
for _ in range(50_000):
    net(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
    kept.append({})
"""


@pytest.fixture
def command(tmp_path, trials):
    def run(program, line, launcher="python"):
        (tmp_path / "job.py").write_text(START + program)
        (result,) = trials(f"{line} -- {launcher} job.py")
        return result

    return run


def test_copies_from_the_card_that_nobody_touched_are_an_oom_of_the_host(command):
    result = command("kept = [gib(4).cpu() for _ in range(10)]", "host_memory=32GiB")
    assert (result["status"], result["oom"]["verdict"]) == ("oom", "host")
    assert 40 * GIB < result["host_bytes"] < 42 * GIB and result["peak_host_bytes"] < 2 * GIB


@pytest.mark.slow
def test_pinned_memory_counts_for_every_rank_of_a_machine_and_near_the_limit_is_a_doubt(command):
    program = "torch.distributed.init_process_group('nccl')\nkept = torch.empty(3 << 28, pin_memory=True)"
    result = command(program, "host_memory=38GiB", "torchrun --nproc_per_node=8")
    assert (result["status"], result["doubt_codes"], result["machine_ranks"]) == ("ok", ["host_nearly_full"], 8)
    assert result["host_bytes"] > 8 * 4 * GIB  # PyTorch rounds 3 GiB up


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "codes"), [("8GiB", ["host_nearly_full"]), ("16GiB", None)])
def test_each_rank_needs_room_for_cudas_own_use(command, limit, codes):
    program = "torch.distributed.init_process_group('nccl')\ngib(1)"
    result = command(program, f"host_memory={limit}", "torchrun --nproc_per_node=8")
    assert result["host_bytes"] < 0.85 * 8 * GIB and result.get("doubt_codes") == codes


@pytest.mark.slow
@pytest.mark.parametrize(("item", "kept_gib"), [("gib(2**-10).cpu()", 50_000 / 1024), ("same", 0), ("same[1:]", 0)])
def test_what_the_steps_that_were_leapt_over_would_keep_counts(command, item, kept_gib):
    result = command(STEPS.format(item), "")
    assert result["steps"] < 100 and kept_gib * GIB < result["host_bytes"] < (kept_gib + 2) * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    "keeping",
    [
        "by_key[_] = gib(2**-10).cpu()",
        "by_key[f'picture_{_}'] = {'scores': gib(2**-10).cpu().numpy()}",
        "kept.append(torch.rand(1 << 15).tolist())",
        "kept.append(Output(gib(2**-10).cpu()))",
    ],
)
def test_so_does_what_they_would_keep_in_a_dict_or_as_python_objects(command, keeping):
    start = "by_key = {}\nclass Output:\n  def __init__(self, scores): self.scores = scores"
    result = command(start + STEPS.replace("kept.append({})", keeping), "")
    assert result["host_bytes"] == pytest.approx(50_000 << 20, rel=0.03) and result["steps"] < 100


@pytest.mark.slow
def test_a_list_that_is_dropped_after_each_epoch_counts_once(command):
    program = """
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for epoch in range(50):
    kept = []
    for _ in range(10_240):
        net(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
        kept.append(gib(2**-10).cpu())
"""
    assert 10 * GIB < command(program, "")["host_bytes"] < 11 * GIB


@pytest.mark.slow
def test_threads_may_copy_to_the_host_at_once(command):
    program = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    kept = list(pool.map(lambda _: gib(2**-8).cpu(), range(2048)))
"""
    result = command(program, "")
    assert (result["status"], result.get("doubts")) == ("ok", None) and 8 * GIB < result["host_bytes"] < 10 * GIB


def test_only_a_virtual_card_has_no_limit_by_default(job):
    assert job.spec("", "device=cpu").host_memory_bytes == total_host_bytes()
    assert job.spec("", "device=t4").host_memory_bytes is None
