"""What MLflow shows of a sweep: the view that its link opens, and its runs' descriptions."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from command_line import query, start
from in_process import alloclab_here
from markdown_it import MarkdownIt

from alloclab.devices.units import GIB
from alloclab.experiments.reports.description import describe_trial
from alloclab.experiments.sweeps import mlflow_runs

ALLOCATORS = ["rmm", "arena", "planned"]
MARKUP = "```\n# <img src=x> [a](b)\r```\n\n**c**\u2028```\n<pre><code>"


def sweep_of(log):
    return f"-m workload=snapshot workload.path={log} allocator={','.join(ALLOCATORS)} min_budget=true"


def link_in(text):
    return re.search(r"http://127\.0\.0\.1:\d+(/\S+)", text)[1]


@pytest.mark.slow
def test_the_link_names_a_view_whose_columns_the_trials_have(tmp_path, small_log):
    done = alloclab_here(tmp_path, sweep_of(small_log))
    parent = link_in(done.out).partition("viewStateShareKey=")[2]
    view = json.loads(
        dict(query(tmp_path, "select key, value from experiment_tags"))[f"mlflow.sharedViewState.{parent}"]
    )
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs(["1"], view["searchFilter"], order_by=[view["orderByKey"]])
    assert [run.data.metrics["trial_number"] for run in runs] == [0, 1, 2]
    for run, result in zip(runs, done.results, strict=True):
        data = run.data.to_dictionary()
        columns = (column.replace("`", "").split(".", 1) for column in view["selectedColumns"])
        shown = {key: data[group][key] for group, key in columns if key in data[group]}
        assert (shown["allocator"], shown["need"]) == (result["allocator"], result["need"])
        assert shown["outcome"].startswith("fits")
        for key, field in (("live_gib", "peak_live_bytes"), ("reserved_gib", "peak_reserved_bytes")):
            assert shown[key] == pytest.approx(result[field] / GIB, rel=1e-4)
        assert "live 120 MiB" in data["tags"]["mlflow.note.content"]
    assert "the least memory that fits" in client.get_run(parent).data.tags["mlflow.note.content"]
    assert link_in(alloclab_here(tmp_path, "report").out) == link_in(done.out)


def test_a_store_that_refuses_the_view_still_gets_the_sweep(tmp_path, small_log, monkeypatch):
    def refuse(*_):
        raise PermissionError("not yours")

    monkeypatch.setattr(mlflow_runs, "save_view", refuse)
    done = alloclab_here(tmp_path, f"-m workload=snapshot workload.path={small_log} allocator=arena")
    assert re.match(r"/#/experiments/1/runs/\w{32}\?", link_in(done.out))
    assert ("not yours" in done.out, "not logged" in done.err) == (True, False)
    assert not list(tmp_path.glob("multirun/.unfinished/*.json"))


@pytest.mark.parametrize("reason", [MARKUP, MARKUP * 500])
def test_a_description_is_one_block_of_code_whatever_it_quotes(reason):
    text = describe_trial({"status": "failed", "reason": reason, "notes": [MARKUP, "last"]}, 5000)
    (block,) = MarkdownIt().parse(text)
    assert (block.type, len(text) <= 5000, text.endswith("last\n```")) == ("fence", True, True)
    assert "# <img src=x> [a](b)" in block.content


@pytest.mark.slow
def test_a_browser_follows_the_link_and_reads_each_need_without_a_click(tmp_path, small_log):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    alloclab_here(tmp_path, f"-m workload=snapshot workload.path={small_log} allocator=arena")  # not to be shown
    done = alloclab_here(tmp_path, sweep_of(small_log))
    ui, shots = start(tmp_path, "ui", PYTHONUNBUFFERED="1"), Path(os.environ.get("ALLOCLAB_SCREENSHOTS", tmp_path))
    try:
        link = ui.stdout.readline().strip()
        assert link_in(link) == link_in(done.out)  # only the port may differ, if the usual one is taken
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": 1440, "height": 900}
            )
            page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
            expect.set_options(timeout=90_000)
            page.goto(link)
            expect(page.locator('.ag-cell[col-id="metrics.`need`"]')).to_have_count(len(ALLOCATORS))
            for index, result in enumerate(done.results):
                row = page.locator(f'.ag-center-cols-container [row-index="{index}"]')
                expect(row.locator('[col-id="params.`allocator`"]')).to_have_text(result["allocator"])
                expect(need := row.locator('[col-id="metrics.`need`"]')).to_be_in_viewport()
                assert float(need.inner_text()) == pytest.approx(result["need"], abs=1e-3)
            page.screenshot(path=shots / "runs.png")

            page.goto(f"{page.url}&compareRunsMode=CHART")
            expect(page.get_by_role("heading", name="need", exact=True)).to_be_in_viewport()
            expect(page.locator(".js-plotly-plot").first.locator(".bars .point")).to_have_count(len(ALLOCATORS))

            parent = link.partition("viewStateShareKey=")[2]
            page.goto(f"{link.partition('?')[0]}/{parent}/artifacts/report.html")
            report = page.frame_locator("iframe")
            expect(report.locator("#fit-map td.ok")).to_have_count(len(ALLOCATORS))
            assert report.locator("details[open] img").first.bounding_box()["height"] > 200
            page.screenshot(path=shots / "report.png")
    finally:
        ui.send_signal(signal.SIGINT)
        assert ui.wait(30) == 0
