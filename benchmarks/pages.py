"""How fast a memory view of a million events opens and zooms, and how large a report of 200 trials is.

Measured on the host, in headless Chromium without a graphics card.
"""

from __future__ import annotations

import itertools
import os
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from scale import sized
from tables import show

from alloclab.devices.units import MIB
from alloclab.experiments.api import run
from alloclab.experiments.reports.pages import write_report_page, write_trial_page
from alloclab.experiments.reports.sweep_data import Row, Sweep
from alloclab.traces.builder import Builder
from alloclab.traces.format import Trace

EVENTS, TRIALS = sized(1_000_000, tiny=5000), sized(200, tiny=3)
REAL_JOB = sized("chunk=64 tokens=81920", tiny="model=smollm2_135m tokens=256")
TURNS = 40  # of the wheel, half of them inwards
DRAWN = "body[aria-busy=false]:not(:has([aria-busy=true]))"
COUNT_FRAMES = "window.frames_ = []; (function tick(now) { frames_.push(now); requestAnimationFrame(tick); })()"


def random_trace(events: int, live: int, seed: int = 0) -> Trace:
    """The worst case for a page: nothing repeats, and `live` blocks from 2,000 lines are live at once."""
    rng, builder = random.Random(seed), Builder()
    sites = [builder.site([(f"/project/part{number % 40}.py", number, "forward")]) for number in range(2000)]
    while len(builder) < events:
        address = (1 << 40) + rng.randrange(live) * 2 * MIB
        if address in builder.live:
            builder.free(address, 0, 0)
        builder.alloc(address, 512 * rng.randrange(1, 4096), 0, rng.choice(sites))
    return builder.build()


def trial_of(trace: Trace, folder: Path) -> Row:
    folder.mkdir(parents=True)
    trace.save(folder / "trace.zip")
    result = {"status": "ok", "peak_live_bytes": trace.peak_live_bytes}
    return Row(f"value={folder.name}", {"value": folder.name}, [], folder, result)


def opening_s(page: Page, address: str) -> float:
    page.goto("about:blank")
    start = time.perf_counter()
    page.goto(address)
    page.wait_for_selector(DRAWN)
    return time.perf_counter() - start


def zooming_ms(page: Page) -> tuple[float, float, float]:
    """The median and the longest time between frames while the wheel turns, and that until the image is sharp again."""
    page.locator(".pane.live").hover()
    page.evaluate(COUNT_FRAMES)
    for turn in range(TURNS):
        page.mouse.wheel(0, -60 if turn < TURNS // 2 else 60)
    start, frames = time.perf_counter(), page.evaluate("frames_.slice(1)")
    page.wait_for_function("selector => document.querySelector(selector)", arg=DRAWN)
    gaps = [after - before for before, after in itertools.pairwise(frames)]
    return statistics.median(gaps), max(gaps), 1000 * (time.perf_counter() - start)


def view_figures(page: Page, name: str, row: Row) -> list[str]:
    start = time.perf_counter()
    write_trial_page(row)
    writing_s, path = time.perf_counter() - start, row.folder / "memory.html"
    opened_s = max(opening_s(page, path.as_uri()) for _ in range(3))
    sizes = [f"{len(Trace.load(row.folder / 'trace.zip')):,}", f"{path.stat().st_size / 1e6:.1f}"]
    return [name, *sizes, f"{writing_s:.1f}", f"{opened_s:.2f}", *(f"{ms:.0f}" for ms in zooming_ms(page))]


def report_figures(page: Page, name: str, trial: Row, folder: Path) -> list[str]:
    """Of many trials that are each this one."""
    rows = [replace(trial, name=f"value={number}", params=trial.params | {"value": number}) for number in range(TRIALS)]
    folder.mkdir()
    start = time.perf_counter()
    write_report_page(folder, Sweep("", "", "", ["value"], rows, TRIALS), [], {})
    writing_s, path = time.perf_counter() - start, folder / "report.html"
    opened_s = opening_s(page, path.as_uri())
    left_out = " ".join(page.locator("#left-out").all_inner_texts()) or "nothing"
    return [name, f"{path.stat().st_size / 1e6:.1f}", f"{writing_s:.0f}", f"{opened_s:.2f}", left_out]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        os.chdir(folder := Path(name))
        (real,) = run("device=rtx3090", *REAL_JOB.split())
        trials = {
            f"{REAL_JOB} (virtual GPU)": Row(real["name"], real["params"], [], Path(real["folder"]), real),
            "random, 2,000 blocks live": trial_of(random_trace(EVENTS, 2000), folder / "few"),
            "random, 20,000 blocks live": trial_of(random_trace(EVENTS, 20_000), folder / "many"),
        }
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        columns = ["trace", "events", "MB", "to write, s", "to open, s", "frame, ms", "longest, ms", "sharp after, ms"]
        show("A trial's page", columns, [view_figures(page, *each) for each in trials.items()])
        shorter = trial_of(random_trace(EVENTS // 10, 2000), folder / "shorter")
        sweeps = {"the first trace": next(iter(trials.values())), f"random, {EVENTS // 10:,} events": shorter}
        rows = [report_figures(page, name, row, folder / str(id(row))) for name, row in sweeps.items()]
        show(f"A report of {TRIALS} trials", ["each trial", "MB", "to write, s", "to open, s", "it says"], rows)
