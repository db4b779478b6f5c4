"""A sweep's report in the terminal, the page and the CSV, and the pictures in it."""

import csv
import itertools
import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from in_process import alloclab_here
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from synthetic import trace_of

from alloclab.devices.units import GIB, MIB
from alloclab.experiments.reports import pages
from alloclab.experiments.reports.blocks import Blocks
from alloclab.experiments.reports.build import build_report
from alloclab.experiments.reports.charts import peak_bars, trade_offs
from alloclab.experiments.reports.colours import KIND_COLOURS, LINE_COLOURS
from alloclab.experiments.reports.measures import peak_words
from alloclab.experiments.reports.memory_data import MemoryData
from alloclab.experiments.reports.pages import write_report_page
from alloclab.experiments.reports.recommendations import by_job, recommend
from alloclab.experiments.reports.sweep_data import Row, Sweep
from alloclab.experiments.reports.tables import figures_of, trial_table
from alloclab.experiments.reports.terminal import summary_rows
from alloclab.experiments.reports.terminal_sweep import print_sweep
from alloclab.experiments.reports.trial_picture import draw_trial
from alloclab.experiments.sweeps.mlflow_metrics import numbers_of
from alloclab.traces.builder import Builder
from alloclab.traces.format import Kind
from alloclab.trials.analysis.peak import describe_peak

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


def test_memory_against_time_is_drawn_only_where_trials_differ_and_a_small_difference_looks_small():
    assert not trade_offs(sweep_over({"allocator": ALLOCATORS}, [FITS]), [])
    leaner = FITS | {"peak_live_bytes": GIB, "est_prefill_s": 12.5 * 1.003}
    (panel,) = trade_offs(sweep_over({"chunk": [1, 2]}, [FITS, leaner]), [])
    (low, high), (slower, faster) = panel["y"]["ends"], sorted((each["y"] for each in panel["points"]), reverse=True)
    assert low < faster and slower < high and (slower - faster) / (high - low) < 0.03


@pytest.mark.parametrize(
    ("uncapped", "words", "size"),
    [
        ({"peak_live_bytes": 30 * GIB, "perfect_allocator_finishes": False}, "30.00 GiB uncapped", 30),
        ({"peak_live_bytes": 9 * GIB}, "24.00 GiB or more", 24),  # of a recording that stops at its OOM
        (None, "24.00 GiB or more", 24),
    ],
)
def test_a_trial_that_ran_out_early_is_nowhere_the_leanest(uncapped, words, size):
    oom = {"verdict": "capacity", "live_bytes": 8 * GIB, "requested_bytes": 16 * GIB}
    died = FRAGMENTED | {"peak_live_bytes": 8 * GIB, "peak_reserved_bytes": 9 * GIB, "peak_by_kind": {"kv": 8 * GIB}}
    died["oom"] = oom | ({"uncapped": uncapped} if uncapped else {})
    sweep = sweep_over({"chunk": [1, 2]}, [FITS | {"peak_by_kind": {"kv": 20 * GIB}}, died])
    assert (figures_of(sweep.rows[1])["live"], figures_of(sweep.rows[1])["reserved"]) == (words, "")
    assert [bar.bytes for bar in peak_bars(sweep)] == [20 * GIB, size * GIB]
    metrics = numbers_of({}, died)
    assert (metrics.get("live_gib"), "reserved_gib" in metrics) == (30 if size == 30 else None, False)


def test_a_least_budget_says_when_it_counts_resident_kv():
    sweep = sweep_over({"chunk": [1, 2]}, [FITS | {"resident_kv_bytes": 5 * GIB}])
    assert trial_table(sweep).columns.count("least budget for its KV") == 1
    assert "least budget" not in trial_table(sweep).columns
    for text in (recommend("", sweep.rows).text, dict(summary_rows(sweep.rows[0].result))["need"]):
        assert "least budget 21.00 GiB for its 5.00 GiB of resident KV" in text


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
    assert not re.search(r"""<img src=x|(src|href)=["']?http""", page)
    with (folder / "report.csv").open() as file:
        assert [row["config.workload.path"] for row in csv.DictReader(file)] == [f"'{names[0]}", names[1]]
    assert trials("", *shlex.split(re.search(r"python \S+ (.*SUM.*)", done.out)[1]))[0]["status"] == "ok"


@pytest.fixture
def mostly_weights():
    """1,000 MiB of weights, beside which two lines take 2 MiB by turns."""
    builder = Builder()
    builder.add(Kind.RESERVE, BASE, 1004 * MIB)
    builder.alloc(BASE + 2 * MIB, 1000 * MIB, 0, builder.site([("model.py", 1, "from_pretrained")]))
    for line, address in [(2, BASE), (3, BASE + 1002 * MIB)] * 100:
        builder.alloc(address, 2 * MIB, 0, builder.site([("$x^$.py", line, "forward")]))
        builder.free(address, 0, 0)
    return builder.build()


@pytest.mark.parametrize(("workload", "name"), [("script", "parameters"), ("inference", "weights")])
def test_a_picture_has_the_results_kinds_and_the_lines_that_come_and_go(tmp_path, mostly_weights, workload, name):
    folder = shutil.copytree(STORED / "1", tmp_path / "trial")
    result = json.loads((folder / "result.json").read_text()) | {"workload": workload}
    (folder / "result.json").write_text(json.dumps(result))
    mostly_weights.save(folder / "trace.zip")
    image = imread(draw_trial(folder))[..., :3]
    above, below = image[: len(image) // 2], image[len(image) // 2 + 10 :]

    def share(part, colour):
        return np.isclose(part, to_rgb(colour), atol=0.01).all(-1).mean()

    assert share(above, KIND_COLOURS[name]) > 0.2 and share(below, KIND_COLOURS[name]) == 0
    assert share(below, LINE_COLOURS[0]) > 0.01  # a legend's swatch is a hundredth of that
    in_result = describe_peak(mostly_weights, {"peak_live_bytes": 1002 * MIB}, generates=workload == "inference")
    data = MemoryData(Blocks(mostly_weights, result), result).with_at_most(1000)
    in_view = {
        kind["name"]: size for kind, size in zip(data["kinds"], data["moments"][0]["byKind"], strict=True) if size
    }
    assert in_view == {kind: size for kind, size in in_result["peak_by_kind"].items() if size}
    assert in_view[name] == 1000 * MIB


def test_without_stacks_the_weights_are_not_called_activations():
    trace = trace_of([("weights", GIB)])
    kinds = describe_peak(trace, {"peak_live_bytes": GIB}, generates=True)["peak_by_kind"]
    assert (kinds["activations"], kinds["other"], Blocks(trace, {"workload": "inference"}).kinds) == (0, GIB, ["other"])


def test_a_replay_that_runs_out_knows_the_peak_of_its_whole_recording(trials, small_log):
    (result,) = trials(f"workload=snapshot workload.path={small_log} allocator=arena budget=64MiB")
    assert (result["oom"]["verdict"], peak_words(result)) == ("budget", "120 MiB uncapped")


@pytest.mark.parametrize("allocator", ["arena", "rmm"])
def test_the_largest_gap_in_a_pool_is_the_one_that_the_allocator_reported(trials, small_log, allocator):
    (result,) = trials(f"workload=snapshot workload.path={small_log} allocator={allocator} budget=126MiB")
    blocks = Blocks.of_trial(result["folder"], result)
    failure = MemoryData(blocks, result).with_at_most(1)["moments"][-1]
    assert (failure["request"], failure["live"]) == (50 * MIB, 60 * MIB)
    assert failure["gaps"][0]["bytes"] == result["oom"]["largest_free_bytes"]
    assert failure["free"] == result["oom"]["reserved_bytes"] - 60 * MIB


@pytest.mark.slow
def test_a_report_of_200_trials_stays_under_20_mb_and_says_what_it_left_out(tmp_path):
    rng = random.Random(0)
    steps = ((name, size) for name in range(15_000) for size in (rng.randrange(1, GIB), 0))
    trace_of(steps).save(tmp_path / "trace.zip")
    sweep = sweep_over({"value": list(range(200))}, [FITS])
    sweep = replace(sweep, rows=[replace(row, folder=tmp_path) for row in sweep.rows])
    write_report_page(tmp_path, sweep, [], {})
    page = (tmp_path / "report.html").read_text()
    assert 15e6 < len(page.encode()) < 20e6
    assert page.count('<div class="memory"') == 200 == page.count("This view leaves out")
    assert "the smallest and briefest blocks of 200 trials" in page


def test_control_characters_and_bytes_that_are_no_text_leave_a_page_whole(tmp_path):
    pages_written = []
    for values in (["\x1b]a", "b\x07", "c\udcff"], ["a", "b", "c"]):
        write_report_page(tmp_path, sweep_over({"prompt": values}, [FITS, FRAGMENTED]), [], {})
        pages_written.append(re.findall(r"</?\w+", (tmp_path / "report.html").read_text()))
    assert pages_written[0] == pages_written[1]


def test_long_prompts_do_not_fill_a_report(tmp_path):
    sweep = sweep_over({"prompt": [f"{number} " + "word " * 20_000 for number in range(20)]}, [FITS])
    sweep = replace(sweep, rows=[replace(row, name=row.name[:40]) for row in sweep.rows])
    write_report_page(tmp_path, sweep, [], {})
    page = (tmp_path / "report.html").read_text()
    assert (len(page) < 1e6, page.count("too long for this report")) == (True, 20)


def test_a_report_with_no_room_for_every_view_keeps_those_that_matter(tmp_path, mostly_weights, monkeypatch):
    mostly_weights.save(tmp_path / "trace.zip")
    sweep = sweep_over({"value": list(range(4))}, [FITS, FITS, FITS, FRAGMENTED])
    sweep = replace(sweep, rows=[replace(row, folder=tmp_path) for row in sweep.rows])
    chosen = [recommend("", sweep.rows[1:2])]
    write_report_page(tmp_path, sweep, chosen, {})
    monkeypatch.setattr(pages, "MOST_REPORT_BYTES", (tmp_path / "report.html").stat().st_size + 45_000)
    write_report_page(tmp_path, sweep, chosen, {})
    overview, *each = (tmp_path / "report.html").read_text().split('<template id="trial-')
    assert ["no room" in part for part in each] == [True, False, True, False]
    assert "the memory views of 2 trials" in overview
