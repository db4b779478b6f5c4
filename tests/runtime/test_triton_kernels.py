"""The runtime's Triton kernels: equal to their references, built for each card, and used only after a check."""

import json
import os
import subprocess
import sys

import pytest
from command_line import ROOT

from alloclab.devices.presets import virtual_card
from alloclab.devices.units import KIB
from alloclab.probe.timing import own_kernels
from tools.card_check.speed import kernel_table

# The most that one block may take, from the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_BYTES = {"75": 64 * KIB, "86": 99 * KIB, "90": 227 * KIB, "120": 99 * KIB}


def check_kernels(*arguments):
    command = [sys.executable, ROOT / "tests/scripts/check_kernels.py", *arguments]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_each_kernel_equals_its_reference_in_the_interpreter():
    assert check_kernels("interpret") == "equal\n"


@pytest.mark.gpu
def test_each_kernel_equals_its_reference_on_the_card():
    assert check_kernels("card") == "equal\n"


@pytest.mark.slow
def test_each_kernel_compiles_within_each_cards_shared_memory_and_registers():
    for capability, taken in json.loads(check_kernels("compile", *SHARED_BYTES)).items():
        kernels = "_store", "_widen", "_product", "_attend_split", "_merge_splits", "_rotate", "_gated"
        assert taken["spilled"] == dict.fromkeys(kernels, 0), capability
        assert 0 < max(taken["shared"].values()) <= SHARED_BYTES[capability]
        for name, counted in taken["instructions"].items():  # for each number, as the clock takes them
            kernel, bits = name.split()
            table = own_kernels.ATTEND_INSTRUCTIONS if kernel == "attend" else own_kernels.PRODUCT_INSTRUCTIONS
            more = 4 * own_kernels.INSTRUCTIONS_A_QUERY if (kernel, capability) == ("attend", "75") else 0
            assert table.get(int(bits), table["exact"]) + more == pytest.approx(counted, rel=0.25), (capability, name)
        assert len(taken["instructions"]) == 5


@pytest.mark.parametrize(("fault", "said"), [("wrong", "do not give the results"), ("raises", "no C compiler")])
def test_kernels_that_fail_their_check_give_way_to_the_references_with_a_warning(fault, said):
    import torch

    from alloclab.runtime.rounding import reference
    from alloclab.runtime.rounding.choice import checked_kernels

    def sample(kernels):
        if kernels is not reference and fault == "raises":
            raise RuntimeError("no C compiler")
        return torch.tensor([1.0, 2.0 if kernels is reference else torch.nan])

    with pytest.warns(UserWarning, match=said):
        assert checked_kernels(torch.device("cpu"), sample) is reference
    assert checked_kernels(torch.device("cpu"), lambda _: torch.ones(2)) is not reference


def test_gpu_check_estimates_a_kernel_by_the_presets_rate_and_leaves_that_out_without_one():
    card = virtual_card("rtx3090")
    measured = [{"name": "k", "read_bytes": 10**9, "kernel_s": 2e-3, "reference_s": 1e-2, "exact_s": 3e-3}]
    for preset, estimate in ((card, f"{1e6 / card.memory_gb_s / card.memory_share:,.2f}"), (None, "")):
        cells = [next(iter(column.cells)) for column in kernel_table(measured, preset).columns]
        assert cells == ["k", "2,000.00", estimate, "500", "10,000.00", "3,000.00"]
