"""Estimates, named experiments and notebooks."""

import ast
import json
import pkgutil
import re

import pytest
from command_line import ROOT
from sizes import FOUR_LAYERS

from alloclab.experiments import api

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
def test_the_estimate_is_near_the_published_time_and_never_beats_the_cards_rates(trials):
    (result,) = trials("tokens=64000 num_gpu_blocks=0")
    assert result["est_prefill_s"] == pytest.approx(27.08, rel=0.3)
    per_layer = 2 * 218e6 * 64000 + 2 * 4096 * 64000**2  # the last layer does almost none of this
    assert result["est_prefill_s"] >= 31 * per_layer / 71e12
    assert 15 * result["est_decode_s_per_token"] >= result["h2d_bytes"] / 31.5e9


@pytest.mark.slow
def test_the_estimate_follows_chunk_and_buffers(trials):
    job = f"-m {FOUR_LAYERS} tokens=4096 new_tokens=2 allocator=arena"
    tiny, small, large = trials(f"{job} chunk=16,64,4096")
    assert tiny["est_prefill_s"] > small["est_prefill_s"] > large["est_prefill_s"]
    one, two = trials(f"{job} num_gpu_blocks=0 num_kv_buffers=1,2")
    assert two["est_decode_s_per_token"] < one["est_decode_s_per_token"]


@pytest.mark.slow
def test_the_estimate_follows_utilization(trials):
    low, high = trials("-m allocator=arena utilization=0.8,0.9")
    assert high["est_decode_s_per_token"] < low["est_decode_s_per_token"]
    assert high["h2d_bytes"] < low["h2d_bytes"]


@pytest.mark.parametrize(
    ("name", "trials"),
    [
        ("oom_64k", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in {"oom_64k_tried": 12, "oom_64k_cures": 15, "allocators": 12, "knobs": 24, "cards": 30}.items()
        ),
        pytest.param("formats", 24, marks=pytest.mark.slow),
    ],
)
def test_named_experiments_compose(plan_of, name, trials):
    plan = plan_of(f"experiment={name}")
    assert len({trial.name for trial in plan.trials}) == len(plan.trials) == trials
    assert plan_of("", *plan.trials[-1].overrides).trials[0].spec.options == plan.trials[-1].spec.options


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_uses_the_api_and_has_its_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    nodes = ast.walk(ast.parse("\n".join("".join(cell["source"]) for cell in cells)))
    ours = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and "alloclab" in ast.unparse(node)]
    assert {getattr(node, "module", None) for node in ours} == {"alloclab.experiments.api"}
    assert {each.name for node in ours for each in node.names} <= set(api.__all__)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert all(cell["outputs"] for cell in cells)
    printed = "".join("".join(output.get("text", ())) for cell in cells for output in cell["outputs"])
    assert re.findall(r"(?<!\S)/\w+/\S*", printed) == []  # a path of the machine that ran it


@pytest.mark.parametrize(
    "name",
    [
        "commands.explain.main",
        "commands.run.main",
        "reports.terminal.print_line",
        "reports.terminal.print_summary",
        "reports.trial_picture.draw_trial",
        "sweeps.mlflow_store.open_store",
        "sweeps.mlflow_store.tracking_uri",
    ],
)
def test_a_name_that_released_notebooks_use_is_still_there(name):
    assert callable(pkgutil.resolve_name(f"alloclab.experiments.{name}"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(tmp_path, monkeypatch, request, path):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "100")
    (folder := tmp_path / "notebooks").mkdir()
    notebook, place = nbformat.read(path, 4), {"metadata": {"path": str(folder)}}
    NotebookClient(notebook, timeout=600, resources=place, record_timing=False, coalesce_streams=True).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("\u2501" in output.get("text", "") for output in outputs)  # of the progress bar
    if request.config.getoption("--write-notebooks"):
        for output in (each for each in outputs if "text" in each):
            output.text = re.sub(r"\x1b\[[\d;]*m", "", output.text).replace(f"{folder}/", "")
        for cell in (each for each in notebook.cells if "outputs" in each):  # libraries' warnings name their files
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)
