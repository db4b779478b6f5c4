"""What MLflow shows of a sweep: the view that its link opens, and its runs' descriptions."""

import json
import os
import re
import socket
from pathlib import Path
from unittest import mock

import pytest
from browser import chromium_page, serving_ui
from command_line import environment, query
from in_process import alloclab_here
from made_up_sweeps import MAIN_SWEEP, result_like_the_main_sweeps
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from alloclab.devices.units import GIB
from alloclab.experiments.commands.run import execute
from alloclab.experiments.sweeps import mlflow_address, mlflow_runs
from alloclab.experiments.sweeps.mlflow_address import free_port
from alloclab.experiments.sweeps.mlflow_description import describe_trial
from alloclab.trials.conclusion import Conclusion
from alloclab.trials.records.files import write_result

ALLOCATORS = ["rmm", "arena", "planned"]
MARKUP = "```\n# <img src=x> [a](b)\r```\n\n**c**\u2028```\n<pre><code>"


def sweep_of(log):
    return f"-m workload=snapshot workload.path={log} allocator={','.join(ALLOCATORS)} min_budget=true"


def links_in(text):
    return re.findall(r"http://127\.0\.0\.1:\d+(/\S+)", text)


@pytest.mark.slow
def test_the_link_names_a_view_whose_columns_the_trials_have(tmp_path, small_log):
    done = alloclab_here(tmp_path, sweep_of(small_log))
    parent = links_in(done.out)[1].partition("viewStateShareKey=")[2]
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
        assert (shown["allocator"], shown["need"]) == (result["allocator"], round(result["need"], 3))
        assert shown["outcome"].startswith("fits")
        for key, field in (("live_gib", "peak_live_bytes"), ("reserved_gib", "peak_reserved_bytes")):
            assert shown[key] == round(result[field] / GIB, 4 if result[field] < GIB else 2)
        assert "live 120 MiB" in data["tags"]["mlflow.note.content"]
    assert "the least memory that fits" in client.get_run(parent).data.tags["mlflow.note.content"]
    assert links_in(alloclab_here(tmp_path, "report").out) == links_in(done.out)
    marks = [(run.data.tags.get("recommended"), run.info.run_name[0]) for run in runs]
    assert marks == [(None, "a"), (None, "a"), ("yes", "\u2605")]


def test_a_store_that_refuses_the_view_still_gets_the_sweep(tmp_path, small_log, monkeypatch):
    def refuse(*_):
        raise PermissionError("not yours")

    monkeypatch.setattr(mlflow_runs, "save_view", refuse)
    done = alloclab_here(tmp_path, f"-m workload=snapshot workload.path={small_log} allocator=arena")
    assert re.match(r"/#/experiments/1/runs/\w{32}/artifacts/report.html", *links_in(done.out))
    assert ("not yours" in done.out, "not logged" in done.err) == (True, False)
    assert not list(tmp_path.glob("multirun/.unfinished/*.json"))


@pytest.mark.parametrize("reason", [MARKUP, MARKUP * 500])
def test_a_description_is_one_block_of_our_own_html_whatever_it_quotes(reason):
    text = describe_trial({"status": "failed", "reason": reason, "notes": [MARKUP, "last"]}, "a  '<b>'", 5000)
    (block,) = MarkdownIt().parse(text)
    assert (block.type, len(text) <= 5000, text.endswith("last</div>")) == ("html_block", True, True)
    assert set(re.findall(r"</?(\w+)", text)) == {"div", "b", "br", "hr", "code"}
    assert "# &lt;img src=x&gt; [a](b)" in text and "<code>a \u00a0'&lt;b&gt;'</code>" in text


def test_a_description_opens_with_the_answer():
    result = json.loads((Path(__file__).parents[1] / "stored/v1_script/1/result.json").read_text())
    labels = re.findall(r"<b>(\w+):", describe_trial(result, "alloclab", 5000).partition("<hr>")[0])
    assert labels == ["Outcome", "Cause", "Cure", "Command"]


@pytest.mark.parametrize(("peak_gib", "is_too_large"), [(13, True), (10, False)])
def test_a_cause_does_not_blame_fragmentation_alone_for_a_job_that_is_too_large(peak_gib, is_too_large):
    result = json.loads((Path(__file__).parents[1] / "stored/v1_script/1/result.json").read_text())
    uncapped = {"peak_live_bytes": peak_gib * GIB, "perfect_allocator_finishes": not is_too_large}
    result["oom"] = {"verdict": "fragmentation", "cap_bytes": 11 * GIB, "uncapped": uncapped}
    cause = re.search(r"Cause:.*", describe_trial(result, "alloclab", 5000))[0]
    assert "fragmentation" in cause
    assert (f"live peaks at {peak_gib}.00 GiB against 11.00 GiB" in cause) == is_too_large


@pytest.mark.slow
def test_ui_leads_to_the_newest_run_and_later_links_have_its_port(tmp_path, small_log):
    alloclab_here(tmp_path, sweep_of(small_log))
    trial = f"workload=snapshot workload.path={small_log} allocator=arena"
    before = alloclab_here(tmp_path, trial).out
    port = free_port(range(20_000 + os.getpid() % 5000, 30_000))
    with serving_ui(tmp_path, f"--port {port}") as links:
        assert links_in(" ".join(links[:2])) == links_in(before)
        assert "/artifacts/memory.html" in links[1]
        after = alloclab_here(tmp_path, trial).out
        assert (after.count(f"127.0.0.1:{port}/"), "serve it" in after, "serve it" in before) == (2, False, True)
        (other := tmp_path / "other").mkdir()
        assert f":{port}/" not in alloclab_here(other, trial).out


def test_a_link_avoids_a_port_that_something_else_has(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(mlflow_address, "USUAL_PORTS", range(port, port + 20))
        assert port < int(mlflow_address.ui_address("sqlite:///a.db").rpartition(":")[2]) < port + 20


def log_the_main_sweep(plan_of):
    """With made-up results, since only MLflow's pages are under test."""

    def runner(trials, _jobs, started, ended, _stop):
        for trial in trials:
            started(trial)
            trial.folder.mkdir(parents=True)
            figures = trial.spec.first_figures() | result_like_the_main_sweeps(trial.params)
            ended(trial, write_result(trial.folder, Conclusion("ok", figures).to_result()))

    line = " ".join(f"{key}={','.join(map(str, values))}" for key, values in MAIN_SWEEP.items())
    return list(execute(plan_of(f"-m {line}"), "alloclab", runner)[1].values())


@pytest.mark.slow
def test_a_first_visit_at_1440_by_900_shows_the_answers_without_a_click(tmp_path, plan_of, capsys):
    with mock.patch.dict(os.environ, environment(tmp_path), clear=True):
        results = log_the_main_sweep(plan_of)
    decode_ms = [1000 * result["est_decode_s_per_token"] for result in results]
    shots = Path(os.environ.get("ALLOCLAB_SCREENSHOTS", tmp_path))
    with serving_ui(tmp_path) as (report_link, table_link, _), chromium_page() as page:
        assert links_in(f"{report_link} {table_link}") == links_in(capsys.readouterr().out)  # the port may differ
        page.goto(report_link)
        report = page.frame_locator("iframe")
        expect(cells := report.locator("#first-map td")).to_have_count(24)
        assert sorted(text.split()[0] for text in cells.all_inner_texts()) == sorted(f"{ms:.0f}" for ms in decode_ms)
        for shown in (*cells.all(), report.get_by_text("under caching"), report.get_by_text("no effect")):
            expect(shown).to_be_in_viewport(ratio=0.99, timeout=5000)
        page.screenshot(path=shots / "report.png")

        page.goto(table_link)
        for index in range(10):
            row = page.locator(f'.ag-center-cols-container [row-index="{index}"]')
            expect(decode := row.locator('[col-id="metrics.`est_decode_ms`"]')).to_be_in_viewport(ratio=0.99)
            assert float(decode.inner_text()) == round(decode_ms[index], 1 if decode_ms[index] >= 100 else 2)
        expect(page.get_by_role("link", name="\u2605 allocator=caching")).to_be_in_viewport()
        page.screenshot(path=shots / "runs.png")

        page.goto(f"{page.url}&compareRunsMode=CHART")
        for axis in (*MAIN_SWEEP, "est_decode_ms"):
            expect(page.locator(".parcoords text.label", has_text=axis)).to_be_in_viewport()

        runs = json.dumps([run for (run,) in query(tmp_path, "select run_uuid from tags where key = 'trial'")])
        page.goto(f"{table_link.partition('#')[0]}#/compare-runs?runs={runs}&experiments=[%221%22]")
        plotted = ["allocator", "chunk_size", "num_kv_buffers", "est_decode_ms"]
        expect(page.locator(".axis-title")).to_have_text(plotted)
