"""A sweep's report in the terminal, the page and the CSV, and the pictures in it."""

import csv
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from in_process import alloclab_here
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from synthetic import trace_of

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports.build import build_report
from alloclab.experiments.reports.charts import memory_against_time
from alloclab.experiments.reports.recommendations import by_job, recommend
from alloclab.experiments.reports.sweep_data import Row, Sweep
from alloclab.experiments.reports.terminal_sweep import print_sweep
from alloclab.experiments.reports.trial_picture import colour_of, draw_trial
from alloclab.traces.address_map import address_map, floor_of, live_at
from alloclab.traces.builder import Builder
from alloclab.traces.events import GRADIENTS, PARAMETERS
from alloclab.traces.format import Kind
from alloclab.traces.kinds import label_blocks

STORED, BASE = Path(__file__).parents[1] / "stored/v1", 1 << 40
FITS = {"status": "ok", "device_kind": "virtual", "peak_live_bytes": 20 * GIB, "peak_reserved_bytes": 21 * GIB}
FITS |= {"min_budget_bytes": 21 * GIB, "need": 1.05, "est_prefill_s": 12.5}
FRAGMENTED = {"status": "oom", "device_kind": "virtual", "oom": {"verdict": "fragmentation", "live_bytes": 1}}
ALLOCATORS = ["caching", "expandable", "rmm", "arena", "planned", "remap"]


def sweep_over(axes, results=(FITS, FRAGMENTED, FITS | {"doubts": ["Hm."]}, FRAGMENTED | {"doubts": ["Hm."]})):
    rows = []
    for values, result in zip(itertools.product(*axes.values()), itertools.cycle(results)):
        params = dict(zip(axes, values, strict=True))
        overrides = [f"{key}={value}" for key, value in params.items()]
        result = result | {"allocator": params.get("allocator", "caching")}
        result["allocator_source"] = "model" if result["allocator"] == "rmm" else "real"
        rows.append(Row(" ".join(overrides), params, [*overrides, "--", "python", "a.py", "--n={}"], Path(), result))
    return Sweep("", "", "", list(axes), rows, len(rows))


@pytest.mark.parametrize(
    "axes",
    [
        {"allocator": ALLOCATORS},
        {"allocator": ALLOCATORS, "chunk": [128, 1024, 4096]},
        {"tokens": [1 << power for power in range(12, 19)], "allocator": ALLOCATORS},
        {"allocator": ALLOCATORS[:4], "chunk_size": [128, 4096], "num_kv_buffers": [1, 4], "utilization": [0.75, 0.9]},
    ],
)
def test_the_map_fits_80_columns_and_names_each_key_once(axes, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_sweep(sweep := sweep_over(axes), [])
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    the_map = printed.partition("What fits")[2].split("\n\n")[0]
    for key, values in axes.items():
        assert the_map.count(key) == 1
        assert set(map(str, values)) <= set(the_map.split())
    assert ("rmm (model)" in the_map, printed.count("virtual GPU"), printed.count("estimated")) == (True, 1, 1)
    assert the_map.count("OOM") == sum(not row.fits for row in sweep.rows)
    cells = the_map.partition("---")[2]
    assert cells.count("?") + cells.count("with doubts") == sum(bool(row.doubts) for row in sweep.rows)


def test_each_cell_of_the_map_is_its_own_trial(capsys):
    print_sweep(sweep_over({"chunk": [1, 2], "tokens": [3, 4]}, [FITS, FRAGMENTED, FITS, FITS]), [])
    lines = [re.split(" {2,}", line.strip()) for line in capsys.readouterr().out.partition("What fits")[2].splitlines()]
    assert (lines[1], lines[3]) == (["tokens", "1", "2"], ["3", "fits", "fits"])
    assert lines[4] == ["4", "OOM: fragmentation", "fits"]


def test_a_sweep_over_environments_shows_their_versions_in_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    folders = [f"/home/someone/miniconda3/envs/a-long-project-name-{name}" for name in ("old", "new")]
    step = {key: value for key, value in FITS.items() if key != "est_prefill_s"} | {"est_step_s": 0.25}
    results = [step | {"versions": {"python": "3.11.7", "torch": version}} for version in ("2.5.1+cu124", "2.14.1")]
    results[1]["min_budget_bytes"] = 22 * GIB
    print_sweep(sweep_over({"workload.environment": folders}, results), [])
    table, _, effects = capsys.readouterr().out.partition("Effects")
    assert re.search(r"name-old +2\.5\.1\+cu124 +fits +20.00 GiB +0.250", table)
    assert "Python" not in table and "memory: 4.8%" in effects
    assert max(map(len, (table + effects).splitlines())) <= 80


@pytest.mark.parametrize("key", ["value", "rank", "steps", "batch", "tokens"])
def test_different_jobs_each_get_their_own_answer(key):
    stepped = {name: value for name, value in FITS.items() if name != "est_prefill_s"} | {"est_step_s": 0.25}
    sweep = sweep_over({key: [1, 2]}, [stepped, FRAGMENTED | {"remedy": "Use remap."}])
    small, large = (recommend(*job) for job in by_job(sweep).items())
    assert "step 0.250 s" in small.text and "(times estimated, virtual GPU)" in small.text
    assert small.command.endswith(f" {key}=1 -- python a.py '--n={{}}'")
    assert (large.command, large.cure) == (None, f"for {key}=2: Use remap.")


def test_memory_against_time_is_drawn_only_where_trials_differ():
    assert memory_against_time(sweep_over({"allocator": ALLOCATORS}, [FITS]), []) is None
    leaner = FITS | {"peak_live_bytes": GIB, "est_prefill_s": 20}
    assert memory_against_time(sweep_over({"chunk": ["$x^$", 2]}, [FITS, leaner]), []).startswith(b"\x89PNG")


def test_the_page_and_the_csv_show_what_holds_the_peak(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "v1") / "1/result.json"
    holders = [{"line": "a.py:3 <b>", "bytes": 7, "tensors": 1}]
    fields = {"peak_by_kind": {"parameters": 5, "other": 2}, "peak_holders": holders, "page_moves": 1234}
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    page, table = (each.read_text() for each in build_report(tmp_path / "v1"))
    assert ('id="peaks"' in page, "<td>1,234</td>" in page, "3 <b>" in page) == (True, True, False)
    _, row = csv.DictReader(table.splitlines())
    assert (row["peak_by_kind.parameters"], row["peak_holders"]) == ("5", "7 a.py:3 <b>")


def test_a_users_text_stays_text_in_the_page_and_the_csv(tmp_path, trials, small_log):
    names = ["=SUM(1) <img src=x onerror=1>.csv", "$x^$ [red].csv"]
    for name in names:
        shutil.copy(small_log, tmp_path / name)
    done = alloclab_here(tmp_path, "-m workload=snapshot allocator=arena", f"workload.path={','.join(names)}")
    folder = done.results[0]["folder"].parent
    (folder / "report.html").unlink()
    assert "[red]" in alloclab_here(tmp_path, "report").out.partition("What fits")[2]
    page = (folder / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert not re.search(r"""<img src=x|<script|(src|href)=["']?http""", page)
    with (folder / "report.csv").open() as file:
        assert [row["config.workload.path"] for row in csv.DictReader(file)] == [f"'{names[0]}", names[1]]
    assert trials("", *shlex.split(re.search(r"python \S+ (.*SUM.*)", done.out)[1]))[0]["status"] == "ok"


def test_the_address_map_shows_a_hole():
    builder = Builder()
    builder.add(Kind.RESERVE, BASE, 8 * MIB)
    for index in range(3):
        builder.alloc(BASE + index * 2 * MIB, 2 * MIB if index < 2 else MIB, 0)
    builder.free(BASE + 2 * MIB, 0, 0)
    pixels = address_map(builder.build(), rows=4)
    np.testing.assert_allclose(pixels.live[:, -2:].T, [[1, 1, 0.5, 0], [1, 0, 0.5, 0]], atol=1e-9)
    assert pixels.reserved.min() == 1
    assert address_map(trace_of((name, 100) for name in range(5000))).live.shape == (240, 500)


@pytest.fixture
def mostly_weights():
    """1,000 MiB of weights between two places of 2 MiB, which are in use by turns."""
    builder = Builder()
    builder.add(Kind.RESERVE, BASE, 1004 * MIB)
    builder.alloc(BASE + 2 * MIB, 1000 * MIB, 0)
    for address in [BASE, BASE + 1002 * MIB] * 100:
        builder.alloc(address, 2 * MIB, 0)
        builder.free(address, 0, 0)
    return builder.build()


def test_the_floor_is_folded_out_of_the_address_map(mostly_weights):
    floor = floor_of(mostly_weights)
    assert floor.tolist() == [1]
    pixels = address_map(mostly_weights, rows=2, kinds=np.arange(402) % 4, folded=floor, window=(2, 6))
    assert (pixels.span_bytes, pixels.moments.tolist()) == (4 * MIB, [2, 3, 4, 5])
    np.testing.assert_allclose(pixels.live, [[1, 0, 0, 0], [0, 0, 1, 0]], atol=1e-9)
    np.testing.assert_allclose(pixels.live_by_kind[2], [[1, 0, 0, 0], [0, 0, 0, 0]], atol=1e-9)
    every_event = live_at(mostly_weights, mostly_weights.where(Kind.ALLOC), np.arange(402))
    np.testing.assert_array_equal(every_event, mostly_weights.live_bytes())


def test_a_picture_is_filled_by_what_changes_and_not_by_the_weights(tmp_path, mostly_weights):
    folder = shutil.copytree(STORED / "1", tmp_path / "trial")
    for index in range(3, 402, 2):
        label_blocks(mostly_weights, index, {BASE + 2 * MIB: PARAMETERS, BASE: GRADIENTS})
    mostly_weights.save(folder / "trace.zip")
    (folder / "memory.png").write_bytes(b"of an earlier design IEND\xaeB`\x82")
    image = imread(draw_trial(folder))[..., :3]
    shares = {
        kind: np.isclose(image, to_rgb(colour_of(kind)), atol=0.01).all(-1).mean()
        for kind in ("parameters", "gradients", "activations")
    }
    assert shares["parameters"] < 0.001
    assert min(shares["gradients"], shares["activations"]) > 0.02
