"""A notebook as the job."""

import json

import pytest

from alloclab.devices.units import MIB
from alloclab.probe.notebook import read_cells
from alloclab.trials.errors import BadInput


def notebook(*sources, language="python"):
    cells = [{"cell_type": "markdown", "source": "é"}, *({"cell_type": "code", "source": each} for each in sources)]
    return json.dumps({"cells": cells, "metadata": {"kernelspec": {"language": language}}}, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_cells_are_numbered_as_they_stand(tmp_path, encoding):
    (path := tmp_path / "a.ipynb").write_text(notebook("x = 'é'", ["y = 1\n", "z = 2"]), encoding)
    assert read_cells(path) == {2: "x = 'é'", 3: "y = 1\nz = 2"}


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (None, "", "No such file"),
        ("print(1)", "", "not a notebook"),
        ('{"worksheets": []}', "", "not a notebook"),
        (notebook("1", language="R"), "", "kernel is for R"),
        (notebook("1"), "--batch=8", "takes no arguments"),
    ],
)
def test_what_cannot_run_is_refused_at_once(tmp_path, plan_of, text, arguments, words):
    if text:
        (tmp_path / "a.ipynb").write_text(text)
    with pytest.raises(BadInput, match=words):
        plan_of(f"device=rtx3060 -- a.ipynb {arguments}")


@pytest.mark.slow
def test_cells_run_as_in_a_kernel_and_the_notebook_stays(tmp_path, trials):
    cells = (
        "%matplotlib inline\n!echo 100 > size\nimport asyncio, os, torch, beside\nawait asyncio.sleep(0)",
        "%%time\ndef hold(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')",
        "size = !cat size\nhold(int(size[0]))",  # an output keeps its tensor
        "kept = hold(int(os.environ['MIB']))\n1 / 0",
    )
    (folder := tmp_path / "my").mkdir()
    (folder / "beside.py").touch()
    (folder / "a.ipynb").write_text(text := notebook(*cells))
    (result,) = trials("device=rtx3060 value=300 -- MIB={} my/a.ipynb")
    assert (result["status"], result["reason"]) == ("failed", "ZeroDivisionError: division by zero")
    assert result["peak_live_bytes"] == 400 * MIB and "a.ipynb[cell 5]" in (result["folder"] / "trial.log").read_text()
    assert (folder / "a.ipynb").read_text() == text and not (folder / "size").exists()
