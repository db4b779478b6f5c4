"""`rank=auto` runs the first and the last rank and each stage of a pipeline. Slurm's commands submit nothing."""

import os
import subprocess
import sys
from argparse import Namespace

import pytest

from alloclab.devices.units import GIB, MIB
from alloclab.probe.integrations.deepspeed import _pool_without_hostfile
from alloclab.trials.job.slurm import with_stand_ins

START = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
def hold(gib):
    return torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
"""


@pytest.fixture
def launch(tmp_path, trials):
    def run(program, line="", ranks=4):
        (tmp_path / "job.py").write_text(START + program)
        (result,) = trials(f"{line} -- torchrun --nproc_per_node={ranks} job.py")
        return result

    return run


@pytest.mark.slow
def test_the_last_rank_gets_the_first_ones_objects_and_files_and_gives_the_verdict(launch, tmp_path):
    program = """
sizes = [20 if rank == 0 else None]
dist.broadcast_object_list(sizes)
if rank == 0:
    open("prepared", "w").write("10")
dist.barrier()
held = hold(sizes[0] + int(open("prepared").read()) * (rank == size - 1))
"""
    result = launch(program)
    assert (result["status"], result["rank"], result["oom"]["requested_bytes"]) == ("oom", 3, 30 * GIB)
    assert result["rank_peaks"]["0"] == pytest.approx(20 * GIB, abs=MIB)
    assert result["oom"]["uncapped"]["peak_live_bytes"] == pytest.approx(30 * GIB, abs=MIB)
    assert not (tmp_path / "prepared").exists() and not list(result["folder"].rglob("*.mail"))


PIPELINE = """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
part = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="cuda") for _ in range(40 if rank == 1 else 2)))
stage = PipelineStage(part, rank, size, torch.device("cuda", rank))
schedule, x = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss), torch.ones(1024, 1024, device="cuda")
schedule.step(*[x] * (rank == 0), target=x if rank == size - 1 else None)
"""


@pytest.mark.slow
def test_each_stage_of_a_pipeline_runs_with_the_shapes_that_the_one_before_it_sends(launch):
    result = launch(PIPELINE, ranks=3)
    assert (result["status"], result["rank"], result.get("doubts")) == ("ok", 1, None), result.get("reason")
    assert sorted(result["rank_peaks"]) == ["0", "1", "2"]
    assert result["peak_live_bytes"] == max(result["rank_peaks"].values()) > 2 * 40 * 4 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(("held_gib", "codes"), [(2, None), (20, ["ranks_differ"])])
def test_a_broadcast_from_a_rank_that_did_not_run_is_a_doubt_only_where_room_is_short(launch, held_gib, codes):
    result = launch(f"held = hold({held_gib})\ndist.broadcast(hold(1), src=2)", "rank=0")
    assert (result["status"], result.get("doubt_codes")) == ("ok", codes)


SHOW = "sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURM_NNODES $CUDA_VISIBLE_DEVICES'"


@pytest.mark.parametrize(
    ("directives", "line", "rank", "shown"),
    [
        ("--nodes=2 --gpus-per-node=4 --ntasks-per-node=1", f"srun {SHOW}", 7, "1 0 2 2 0,1,2,3"),
        (
            "-N 2\r\n#SBATCH --gres=gpu:a100:2 # cards",
            f"srun -l --ntasks-per-node 2 --mpi pmix {SHOW}",
            3,
            "3 1 4 2 0,1",
        ),
        ("-N2 -n 8 --gpus-per-task=1", f"srun --nodes=1 --ntasks=1 -w first {SHOW}", 5, "0 0 1 1 0"),
        ("-N2 -n 8 --gpus-per-task=1 --gpu-bind=none", f"srun -W 60 --x11 {SHOW}", 5, "5 1 8 2 0,1,2,3"),
        ("-n 16 --ntasks-per-node=8 --gres=tmp:9,gpu:8", f"srun {SHOW}", 15, "15 7 16 2 0,1,2,3,4,5,6,7"),
        ("-N 2 --gpus-per-node=4 --ntasks-per-gpu=1", f"srun {SHOW}", 7, "7 3 8 2 0"),
        ("-J 'a -N 9' --nodes=\"2\"\n\n  # so\n#SBATCH -n '4'\ntrue\n#SBATCH -N 64", f"srun {SHOW}", 0, "0 0 4 2 0"),
        ("--gres=gpu:4", "echo ${SLURM_NTASKS-no} ${SLURM_NTASKS_PER_NODE-no} $SLURM_GPUS_ON_NODE", 0, "no no 4"),
        ("--gres=gpu:4", "srun sh -c 'echo $SLURM_NTASKS ${SLURM_NTASKS_PER_NODE-no}'", 0, "1 no"),
        (
            "--export=ALL,SIZE=large --array=4,6-9",
            "echo $SIZE $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_COUNT",
            0,
            "large 4 5",
        ),
        ("--nodes=3", "module load cuda; scontrol show hostnames $SLURM_JOB_NODELIST | wc -l", 0, "3"),
    ],
)
@pytest.mark.parametrize("starter", ["bash", "sbatch"])
def test_a_batch_script_runs_the_task_of_the_chosen_rank(tmp_path, starter, directives, line, rank, shown):
    (script := tmp_path / "job.sbatch").write_text(f"#!/bin/bash\n#SBATCH {directives}\nset -e\n{line}\n")
    command = ["env", starter, str(script)]
    variables = with_stand_ins({"PATH": os.defpath}, command, tmp_path / "stand-ins", rank)
    assert subprocess.check_output(command, env=variables, text=True).strip() == shown


@pytest.mark.parametrize(
    ("script", "line", "shown"),
    [
        (f"#!{sys.executable} -S\n#SBATCH -N 3\nimport os; print(os.environ['SLURM_NNODES'])", "sbatch job", "3"),
        ("#!/bin/bash -el\nsrun echo first; false; echo second", "sbatch job || true", "first"),
        ("#!/bin/sh\n#SBATCH -N 3\necho $SLURM_NNODES $1 $PWD", "sbatch -N 2 -W -D / job -N", "2 -N /"),
        ("#!/bin/sh\n#SBATCH -J piped\necho $SLURM_JOB_NAME", "sbatch < job", "piped"),
        ("#!/bin/sh\necho trained", "echo $(sbatch --parsable job)", "1"),
        ("", "salloc -n 4 sh -c 'echo $SLURM_NTASKS'", "4"),
    ],
)
def test_sbatch_starts_a_script_as_its_manual_says(tmp_path, script, line, shown):
    (tmp_path / "job").write_text(script)
    variables = with_stand_ins({"PATH": os.defpath}, [], tmp_path / "stand-ins", 0)
    assert subprocess.check_output(line, shell=True, cwd=tmp_path, env=variables, text=True).strip() == shown


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"num_nodes": 4, "num_gpus": 8}, (4, 8)), ({"num_nodes": 2}, (2, 2)), ({"include": "a:0,1,5@b:0,1,2"}, (2, 6))],
)
def test_deepspeed_without_a_hostfile_takes_its_machines_from_the_options(options, expected):
    args = Namespace(**{"num_nodes": -1, "num_gpus": -1, "include": "", "exclude": ""} | options)
    pool = _pool_without_hostfile(args, cards_shown=2)
    assert (len(pool), options.get("num_gpus", min(pool.values()))) == expected


def test_on_a_real_card_nothing_is_submitted_either(tmp_path):
    (real := tmp_path / "sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/submitted\n")
    real.chmod(0o755)
    variables = with_stand_ins({"PATH": f"{tmp_path}:{os.defpath}"}, [], tmp_path / "stand-ins", None)
    done = subprocess.run(["sh", "-c", "sbatch job.sh"], env=variables, capture_output=True, text=True)
    assert (done.returncode, "submits nothing" in done.stderr) == (1, True)
    assert not (tmp_path / "submitted").exists()


@pytest.mark.slow
def test_a_rank_stops_where_the_objects_of_a_stopped_rank_run_out(launch):
    program = """
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(9, device="cuda"))])
for _ in range(9):
    if rank == 0:
        optimizer.step()
    dist.broadcast_object_list([rank])
    if rank != 0:
        optimizer.step()
"""
    result = launch(program, "steps=3", ranks=2)
    assert (result["status"], set(result["doubt_codes"])) == ("ok", {"stopped_early"}), result.get("reason")
