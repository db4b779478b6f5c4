"""Chromium for tests of pages. It reaches only loopback, and a test fails if a page of ours asks for anything."""

import contextlib
import os
import re
import shutil
import signal

import pytest
from command_line import start

DRAWN = "body[aria-busy=false]:not(:has([aria-busy=true]))"
# Where a place in a plot's own units is within the plot's element, by Bokeh's scales.
PIXEL = """(holder, [x, y]) => {
    const { frame } = Bokeh.index.roots.find((view) => view.frame && holder.contains(view.el));
    return { x: frame.x_scale.compute(x), y: frame.y_scale.compute(y) };
}"""


@contextlib.contextmanager
def chromium_page(width=1440, height=900, **options):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        yield page


@contextlib.contextmanager
def page_of_ours(*size, **options):
    """For files on disk. Chromium logs an error for each request that the page's own policy stops."""
    with chromium_page(*size, **options) as page:
        faults = []
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
        assert not faults


@contextlib.contextmanager
def serving_ui(folder, line=""):
    """Gives the links that `ui` prints."""
    ui = start(folder, f"ui {line}", PYTHONUNBUFFERED="1")
    try:
        printed = ""
        while "Ctrl-C" not in printed and (line := ui.stdout.readline()):
            printed += line
        yield re.findall(r"http://\S+", printed)
    finally:
        ui.send_signal(signal.SIGINT)
        assert ui.wait(30) == 0


def drawn(scope):
    """Waits until a page or a frame has drawn its plots."""
    scope.locator(DRAWN).wait_for(state="attached")


def pixel(holder, x, y):
    return holder.evaluate(PIXEL, [x, y])
