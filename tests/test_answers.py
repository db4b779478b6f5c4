"""Estimates, the fit search, named experiments and reports."""

import csv
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from command_line import ROOT, alloclab, start
from sizes import FOUR_LAYERS, sized
from synthetic import trace_of

from alloclab.devices.units import MIB
from alloclab.traces.address_map import address_map
from alloclab.traces.builder import Builder
from alloclab.traces.format import Kind


def recommended(done):
    return shlex.split(re.search(r"(?:Recommended|The longest).*\n +python \S+ (.*)", done.out)[1])


def test_the_estimate_is_near_the_published_time_and_never_beats_the_cards_rates(trials):
    (result,) = trials("tokens=64000 num_gpu_blocks=0")
    assert result["est_prefill_s"] == pytest.approx(27.08, rel=0.3)
    per_layer = 2 * 218e6 * 64000 + 2 * 4096 * 64000**2  # the last layer does almost none of this
    assert result["est_prefill_s"] >= 31 * per_layer / 71e12
    assert 15 * result["est_decode_s_per_token"] >= result["h2d_bytes"] / 31.5e9


def test_the_estimate_follows_chunk_buffers_and_utilization(trials):
    job = f"-m {FOUR_LAYERS} tokens=16384 allocator=arena"
    tiny, small, large = trials(f"{job} chunk=16,64,4096")
    assert tiny["est_prefill_s"] > small["est_prefill_s"] > large["est_prefill_s"]
    one, two = trials(f"{job} num_gpu_blocks=0 num_kv_buffers=1,2")
    assert two["est_decode_s_per_token"] < one["est_decode_s_per_token"]
    low, high = trials("-m allocator=arena utilization=0.8,0.9")
    assert high["est_decode_s_per_token"] < low["est_decode_s_per_token"]
    assert high["h2d_bytes"] < low["h2d_bytes"]


def test_fit_gives_a_command_that_fits(tmp_path, trials):
    done = alloclab(tmp_path, f"fit tokens=65536 device=rtx3090 {sized(f'{FOUR_LAYERS} budget=5GiB', '')}")
    (result,) = trials("", *recommended(done))
    assert (result["status"], result["tokens"]) == ("ok", 65536)
    assert result["est_prefill_s"] <= 1.01 * min(each["est_prefill_s"] for each in done.results)


def test_fit_says_what_is_missing_and_the_longest_context(tmp_path):
    fixed = "runtime=gpu_only runtime.offload_weights=false chunk=1024 allocator=arena"
    done = alloclab(tmp_path, f"fit {FOUR_LAYERS} budget=5GiB {fixed}")
    missing = float(re.search(r"Nothing fits: ([\d.]+) MiB is missing", done.out)[1]) * MIB
    assert missing == pytest.approx(done.results[0]["min_budget_bytes"] - done.results[0]["cap_bytes"], abs=MIB)
    longest = [result for result in done.results if result["status"] == "ok"][-1]
    assert f"tokens={longest['tokens']}" in recommended(done)
    assert longest["cap_bytes"] - longest["min_budget_bytes"] < 40 * MIB


@pytest.mark.parametrize(
    ("name", "trials"),
    {"oom_64k": 2, "oom_64k_tried": 12, "oom_64k_cures": 10, "allocators": 10, "knobs": 24, "cards": 30}.items(),
)
def test_named_experiments_compose(plan_of, name, trials):
    plan = plan_of(f"experiment={name}")
    assert len({trial.name for trial in plan.trials}) == len(plan.trials) == trials
    assert plan_of("", *plan.trials[-1].overrides).trials[0].spec.options == plan.trials[-1].spec.options


def test_the_address_map_shows_a_hole():
    builder = Builder()
    builder.add(Kind.RESERVE, 1 << 40, 8 * MIB)
    for index in range(3):
        builder.alloc((1 << 40) + index * 2 * MIB, 2 * MIB if index < 2 else MIB, 0)
    builder.free((1 << 40) + 2 * MIB, 0, 0)
    pixels = address_map(builder.build(), rows=4)
    np.testing.assert_allclose(pixels.live[:, -2:].T, [[1, 1, 0.5, 0], [1, 0, 0.5, 0]], atol=1e-9)
    assert pixels.reserved.min() == 1
    assert address_map(trace_of((name, 100) for name in range(5000))).live.shape == (240, 500)


def test_a_users_text_stays_text_in_the_page_and_the_csv(tmp_path, trials, small_log):
    names = ["=SUM(1) <img src=x onerror=1>.csv", "$x^$ [red].csv"]
    for name in names:
        shutil.copy(small_log, tmp_path / name)
    done = alloclab(tmp_path, "-m workload=snapshot", f"workload.path={','.join(names)}")
    folder = done.results[0]["folder"].parent
    (folder / "report.html").unlink()
    assert "/#/experiments/1/runs/" in alloclab(tmp_path, "report").out
    page = (folder / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert not re.search(r"""<img src=x|<script|(src|href)=["']?http""", page)
    with (folder / "report.csv").open() as file:
        assert [row["config.workload.path"] for row in csv.DictReader(file)] == [f"'{names[0]}", names[1]]
    assert (
        alloclab(tmp_path, "", *shlex.split(re.search(r"python \S+ (.*SUM.*)", done.out)[1])).results[0]["status"]
        == "ok"
    )


def test_a_browser_reaches_the_sweeps_runs_and_sees_the_report_drawn(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    alloclab(tmp_path, f"-m {FOUR_LAYERS} tokens=8192 allocator=caching,rmm chunk=256,4096")
    ui, shots = start(tmp_path, "ui", PYTHONUNBUFFERED="1"), Path(os.environ.get("ALLOCLAB_SCREENSHOTS", tmp_path))
    try:
        link = ui.stdout.readline().strip()
        assert link.startswith("http://127.0.0.1:")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": 1500, "height": 1300}
            )
            page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
            expect.set_options(timeout=90_000)
            page.goto(link)
            parent = page.get_by_role("link", name="sweep over allocator, chunk")
            expect(parent).to_be_visible()
            page.locator(".ag-row", has=parent).get_by_role("button").first.click()
            expect(page.get_by_role("link", name=re.compile("^allocator="))).to_have_count(4)
            page.screenshot(path=shots / "runs.png")
            page.goto(f"{link.partition('/#')[0]}/{parent.get_attribute('href').lstrip('/')}/artifacts/report.html")
            report = page.frame_locator("iframe")
            expect(report.locator("#fit-map td.ok")).to_have_count(4)
            for picture in (report.locator("#frontier"), report.locator("details[open] img").first):
                assert picture.bounding_box()["height"] > 200
            page.screenshot(path=shots / "report.png")
    finally:
        ui.send_signal(signal.SIGINT)
        assert ui.wait(30) == 0


@pytest.mark.parametrize("name", ["oom_64k", "sweep_from_mlflow", "your_snapshot"])
def test_notebook(tmp_path, monkeypatch, name):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
