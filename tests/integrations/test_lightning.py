"""Lightning's Trainer and Fabric, under both names of each."""

import pytest
from library_jobs import SAYING, said

from alloclab.devices.units import GIB, MIB

pytestmark = pytest.mark.integration

TRAINERS = ["lightning.pytorch", "pytorch_lightning"]
WEIGHT_BYTES = 4 * 2048 * 2048


def with_model(package, program):
    return f"""{SAYING}
import {package} as L
from torch.utils.data import DataLoader
QUIET = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, num_sanity_val_steps=0)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2048, 2048, bias=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
{program}"""


RANKS = """
    def training_step(self, batch):
        return self.layer(batch).sum()

    def on_train_end(self):
        self.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # which frees the blocks that were waiting for another stream
        torch._C._cuda_clearCublasWorkspaces()
        say(rank=self.global_rank, card=str(self.device), steps=self.global_step, held=held())

if __name__ == "__main__":
    trainer = L.Trainer(strategy=sys.argv[1], num_nodes=int(sys.argv[2]), devices=4, max_epochs=1, **QUIET)
    trainer.fit(Model(), DataLoader(torch.ones(16, 2048)))
"""
DDP_BYTES = pytest.approx(4 * WEIGHT_BYTES, rel=0.01)  # the weights, Adam's two moments and DDP's bucket


@pytest.mark.parametrize("package", TRAINERS)
def test_devices_and_num_nodes_give_the_world_and_one_rank_runs(run, package):
    result = run(with_model(package, RANKS), "rank=6", "python job.py ddp 2")
    assert said(result) == {"rank": 6, "card": "cuda:2", "steps": 16 // 8, "held": DDP_BYTES}
    assert (result["world_size"], result["rank"]) == (8, 6)


def test_ddp_spawn_runs_as_rank_0_alone(run):
    result = run(with_model(TRAINERS[0], RANKS), "", "python job.py ddp_spawn 1")
    assert said(result) == {"rank": 0, "card": "cuda:0", "steps": 16 // 4, "held": DDP_BYTES}
    assert (result["world_size"], result["rank"]) == (4, 0)


def test_ddp_spawn_is_refused_for_another_rank(run):
    result = run(with_model(TRAINERS[0], RANKS), "rank=1", "python job.py ddp_spawn 1", status="unsupported")
    assert "use rank=0, or strategy=ddp" in result["reason"]


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_starts_one_rank(run, package):
    program = f"""{SAYING}
from {package} import Fabric
fabric = Fabric(devices=4, strategy="ddp")
fabric.launch()
say(rank=fabric.global_rank, card=str(fabric.device), total=fabric.all_reduce(torch.tensor(3), reduce_op="sum").item())
"""
    assert said(run(program, "rank=1")) == {"rank": 1, "card": "cuda:1", "total": 3 * 4}


# A step takes a MiB for each element of its batch, and a validation step 2 GiB.
LONG = """
    def training_step(self, batch):
        kept = hold(len(batch))
        say(length=len(batch))
        return self.layer(torch.ones(2048, device="cuda")).sum()

    def validation_step(self, batch):
        kept = hold(2048)
        self.layer(torch.ones(2048, device="cuda"))

rows = [torch.ones(900 if index == 4000 else 10) for index in range(5000)]
trainer = L.Trainer(max_epochs=50, min_epochs=20, check_val_every_n_epoch=10, **QUIET)
trainer.fit(Model(), DataLoader(rows, batch_size=None), DataLoader(rows[:4], batch_size=None))
print("the script went on")
"""


@pytest.mark.parametrize("package", TRAINERS)
def test_a_long_fit_leaps_through_its_largest_batch_a_validation_and_a_save(run, package):
    result = run(with_model(package, LONG))
    assert set(result["seen"]) == {"largest_batch", "evaluation", "save", "end"}
    assert '"length": 900' in result["log"] and "the script went on" in result["log"]
    assert (result["reached_step"], result.get("doubts")) == (250_000, None)
    assert result["peak_phase"] == "evaluation"
    assert 0 <= result["peak_live_bytes"] - 2 * GIB - 3 * WEIGHT_BYTES < 20 * MIB  # cuBLAS's workspaces


# The model has no forward method, and its activations are nearly all that it holds.
WIDE = """
    def training_step(self, rows):
        return self.layer(torch.ones(rows, 2048, device="cuda")).tanh().tanh().tanh().tanh()[0].sum()

trainer = L.Trainer(max_epochs=1, precision=sys.argv[1], enable_checkpointing=False, **QUIET)
trainer.fit(Model(), DataLoader([1 << 16] * 3, batch_size=None))
"""


def test_the_lever_autocast_saves_what_the_trainers_own_precision_saves(run):
    by_lever = run(with_model(TRAINERS[0], WIDE), "levers=autocast", "python job.py 32-true")
    by_hand = run(with_model(TRAINERS[0], WIDE), "", "python job.py bf16-mixed")
    assert by_lever["levers"]["autocast"]["name"] == "training_step"
    assert by_lever["peak_live_bytes"] == pytest.approx(by_hand["peak_live_bytes"], rel=0.01)
