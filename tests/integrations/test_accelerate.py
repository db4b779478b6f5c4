"""`accelerate launch`, and what an Accelerator makes of a model and a loader."""

import pytest
from library_jobs import SAYING, all_said, said

from alloclab.devices.units import MIB

pytestmark = pytest.mark.integration

WEIGHT_BYTES = 4 * 4 * 2048 * 2048
START = f"""{SAYING}
from accelerate import Accelerator
accelerator = Accelerator()
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)])
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

def step():
    accelerator.backward(model(torch.ones(1, 2048, device=accelerator.device)).sum())
    optimizer.step()
    optimizer.zero_grad()
"""
TRAIN = f"""{START}
for _ in range(3):
    step()
torch._C._cuda_clearCublasWorkspaces()
say(rank=accelerator.process_index, card=str(accelerator.device), held=held())
"""
FSDP2 = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: NO_WRAP, fsdp_reshard_after_forward: true}
"""


@pytest.fixture
def launch(mock_hub):
    """The start of the command. A server has its port, which Accelerate by itself would find out by connecting."""
    return f"accelerate launch --main_process_port={mock_hub.server_port}"


def test_num_processes_gives_the_world_and_the_launcher_connects_nowhere(run, launch):
    result = run(TRAIN, "rank=2", f"{launch} --num_processes=4 job.py")
    ddp_bytes = 4 * WEIGHT_BYTES  # the weights, Adam's two moments and DDP's buckets
    assert said(result) == {"rank": 2, "card": "cuda:2", "held": pytest.approx(ddp_bytes, rel=0.01)}
    assert (result["world_size"], result["rank"]) == (4, 2)
    assert "refused_connections" not in result and "doubts" not in result


def test_a_config_file_shards_the_model_and_the_lever_adam8bit_leaves_it_alone(run, launch, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(FSDP2)
    result = run(TRAIN, "rank=11 levers=adam8bit", f"{launch} --config_file=fsdp.yaml job.py")
    assert said(result) == {"rank": 11, "card": "cuda:3", "held": pytest.approx(3 * WEIGHT_BYTES / 16, rel=0.01)}
    assert (result["world_size"], result["levers"]["adam8bit"]["how"]) == (16, "dtensors")


def test_a_prepared_loader_gives_the_largest_batch_of_any_rank(run, launch):
    program = f"""{START}
rows = [torch.ones(900 if index == 4001 else 10) for index in range(8000)]  # the long row is rank 1's
for batch in accelerator.prepare(torch.utils.data.DataLoader(rows)):
    kept = hold(batch.shape[1])
    step()
    say(length=batch.shape[1])
"""
    result = run(program, "rank=0", f"{launch} --multi_gpu --num_processes=2 job.py")
    assert {"length": 900} in all_said(result) and "largest_batch" in result["seen"]
    assert result["peak_live_bytes"] > 900 * MIB + 4 * WEIGHT_BYTES and result["steps"] < result["reached_step"] == 4000
