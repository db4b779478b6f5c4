"""The report and the memory view in a browser: from a row to a block, which is then looked up in the trace."""

import io
import json
import re
import shlex
import shutil
import zipfile

import numpy as np
import pytest
from browser import chromium_page, drawn, page_of_ours, pixel, serving_ui
from command_line import wait_for
from in_process import alloclab_here
from made_up_sweeps import MAIN_SWEEP, result_like_the_main_sweeps, sweep_of
from PIL import Image
from playwright.sync_api import expect

from alloclab.devices.units import GIB, MIB, format_bytes
from alloclab.experiments.reports import pages
from alloclab.experiments.reports.colours import KIND_COLOURS
from alloclab.experiments.reports.recommendations import recommendations_of
from alloclab.traces.format import EVENT

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>'\"&amp;$$x$$<!--"
# Three segments of 400 MiB keep a block of 100 each, so the request for 800 finds 900 free and no room.
SCRIPT = """import torch
MIB = 1 << 20
model = torch.nn.Linear(12288, 12800, bias=False, device="cuda")
pins, fillers = [], []
for _ in range(3):
    torch.empty(400 * MIB, dtype=torch.uint8, device="cuda")
    pins.append(torch.empty(100 * MIB, dtype=torch.uint8, device="cuda"))
    fillers.append(torch.empty(300 * MIB, dtype=torch.uint8, device="cuda"))
del fillers
last = torch.empty(800 * MIB, dtype=torch.uint8, device="cuda")
"""
PIN_LINE, FILLER_LINE = 7, 8
ALLOC, FREE, RESERVE = 0, 1, 2


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A script whose name and argument are markup. It runs out under caching, and fits under expandable."""
    home = tmp_path_factory.mktemp("pages")
    (script := home / f"{HOSTILE}.py").write_text(SCRIPT)
    line = "-m device=rtx3090 budget=2400MiB allocator=caching,expandable -- python"
    done = alloclab_here(home, line, script.name, f"</script></template>{HOSTILE}")
    assert [result["status"] for result in done.results] == ["oom", "ok"]
    return done.results[0]["folder"].parent


def blocks_of(folder):
    """Straight from the file: for each allocation's event, its bytes, its line, its free, and its place in the map."""
    with zipfile.ZipFile(folder / "trace.zip") as archive:
        sites = json.loads(archive.read("meta.json"))["sites"]
        events = np.frombuffer(archive.read("events.bin"), EVENT).tolist()
    pages_held = {at for start, size, *_, kind in events if kind == RESERVE for at in range(start, start + size, MIB)}
    blocks, live = {}, {}
    for index, (address, size, site, _, kind) in enumerate(events):
        if kind == ALLOC:
            line = next(line for file, line, _ in sites[site] if file.endswith(f"{HOSTILE}.py"))
            place = MIB * sum(page < address for page in pages_held)
            live[address] = blocks[index] = {"bytes": size, "line": line, "place": place, "freed": len(events)}
        elif kind == FREE:
            live.pop(address)["freed"] = index
    return blocks


def expect_block(view, made, block):
    pointed = view.locator(".pointed")
    expect(pointed).to_contain_text(f"Made at event {made}, in script")
    expect(pointed).to_contain_text(f"It lives for {block['freed'] - made} event")
    expect(pointed.locator("b")).to_have_text(format_bytes(block["bytes"]))
    expect(pointed.locator("code")).to_contain_text(f"{HOSTILE}.py:{block['line']} in <module>")


def point_at_every_block(view, folder, *, by_touch=False):
    """In the map, at the place and the time that the trace gives it."""
    plot, blocks = view.locator(".pane.addresses"), blocks_of(folder)
    assert len(blocks) >= 10
    for made, block in blocks.items():
        position = pixel(plot, made + 0.5, (block["place"] + block["bytes"] / 2) / GIB)
        (plot.tap if by_touch else plot.hover)(position=position)
        expect_block(view, made, block)


def is_as_wide_as_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.parametrize(("width", "by_touch", "scheme"), [(1440, False, "light"), (390, True, "dark")])
def test_a_row_leads_to_the_line_that_made_a_block(sweep, width, by_touch, scheme):
    with page_of_ours(width, 844, has_touch=by_touch, is_mobile=by_touch, color_scheme=scheme) as page:
        page.goto((sweep / "report.html").as_uri())
        expect(page.locator("h1")).to_contain_text("python '<img src=x onerror=alert(1)>")
        assert is_as_wide_as_its_window(page)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) < 128) == (scheme == "dark")
        for number, name in enumerate(("caching", "expandable")):
            page.locator("#fit-map").get_by_role("cell", name=name).click()
            expect(page.locator(".trial h2")).to_contain_text(f"allocator={name}")
            assert page.url.endswith(f"#trial={number}")
            page.reload()
            drawn(page)
            point_at_every_block(page.locator(".memory"), sweep / str(number), by_touch=by_touch)
            assert is_as_wide_as_its_window(page) and not page.locator("img").count()
            page.go_back()
            expect(page.locator("#fit-map")).to_be_visible()


def test_live_memory_is_a_stack_of_the_blocks_that_are_live(sweep):
    blocks = blocks_of(sweep / "1")
    peak = max(blocks, key=lambda at: sum(each["bytes"] for made, each in blocks.items() if made <= at < each["freed"]))
    live = {made: block for made, block in blocks.items() if made <= peak < block["freed"]}
    with page_of_ours() as page:
        page.goto((sweep / "1/memory.html").as_uri())
        page.get_by_label("Colour by").select_option("kind")
        drawn(page)
        plot, height = page.locator(".pane.live"), 0
        # The parameters are lowest, then the activations, and then the other blocks, which here are never freed.
        end = max(block["freed"] for block in blocks.values())
        for made, block in sorted(live.items(), key=lambda each: (each[1]["line"] != 3, each[1]["freed"] == end)):
            plot.hover(position=pixel(plot, peak + 0.5, (height + block["bytes"] / 2) / GIB))
            expect_block(page, made, block)
            height += block["bytes"]
        result = json.loads((sweep / "1/result.json").read_text())
        assert height == result["peak_live_bytes"]
        expect(page.locator(".kinds")).to_contain_text(
            f"parameters {format_bytes(result['peak_by_kind']['parameters'])}"
        )
        assert colour_at(page, plot, peak + 0.5, 0.1) == KIND_COLOURS["parameters"]


def colour_at(page, plot, x, y):
    place = pixel(plot, x, y)
    page.wait_for_timeout(300)  # Bokeh paints in its next frame
    image = Image.open(io.BytesIO(plot.screenshot()))
    return "#{:02x}{:02x}{:02x}".format(*image.getpixel((int(place["x"]), int(place["y"])))[:3])


def shown_events(page):
    drawn(page)
    ends = "Bokeh.documents.map((each) => each.roots()[0].x_range).map(({ start, end }) => [start, end])"
    return page.evaluate(ends)


def test_an_oom_shows_its_cure_its_gaps_and_what_keeps_them_apart(sweep):
    oom, blocks = json.loads((sweep / "0/result.json").read_text())["oom"], blocks_of(sweep / "0")
    with page_of_ours() as page:
        page.goto((sweep / "0/memory.html").as_uri())
        drawn(page)
        expect(page.locator("header dt")).to_have_text(["outcome", "cause", "cure", "", "command"])
        expect(page.locator(".kinds")).to_contain_text(f"A request for 800 MiB fails at event {oom['event']}")
        gaps = page.locator(".gaps tbody tr")
        expect(gaps.get_by_role("button")).to_have_text([format_bytes(oom["largest_free_bytes"])] * 3)
        for gap in gaps.all():
            expect(gap).to_contain_text(re.compile(rf"100 MiB from .*\.py:{PIN_LINE} in"))

        plot = page.locator(".pane.addresses")
        middles = {made: (made + 0.5, (each["place"] + each["bytes"] / 4) / GIB) for made, each in blocks.items()}
        before = {made: colour_at(page, plot, *middle) for made, middle in middles.items()}
        page.get_by_role("button", name=re.compile(rf"\.py:{FILLER_LINE} in")).click()
        unfaded = [made for made, middle in middles.items() if colour_at(page, plot, *middle) == before[made]]
        assert unfaded == [made for made, block in blocks.items() if block["line"] == FILLER_LINE]


def test_the_wheel_a_box_and_the_buttons_zoom_both_plots(sweep):
    event = json.loads((sweep / "0/result.json").read_text())["oom"]["event"]
    with page_of_ours() as page:
        page.goto((sweep / "0/memory.html").as_uri())
        whole, plot = shown_events(page)[0], page.locator(".pane.live")

        def drag():
            plot.hover(position=pixel(plot, 2, 0.2))
            page.mouse.down()
            for x in (8, 14):
                plot.hover(position=pixel(plot, x, 1.5))
            page.mouse.up()

        def turn():
            plot.hover(position=pixel(plot, 5, 1))
            page.mouse.wheel(0, -150)

        for zoom, kept in ((drag, 8), (turn, 5), (page.get_by_role("button", name="Failed request").click, event)):
            zoom()
            wait_for(lambda: shown_events(page)[0] != whole, 30)
            above, below = shown_events(page)
            assert above == below and above[0] <= kept < above[1]
            page.get_by_role("button", name="Whole run").click()
            assert shown_events(page) == [whole, whole]


def test_the_keyboard_alone_goes_from_a_row_to_a_block_and_copies_the_command(sweep):
    with page_of_ours(permissions=["clipboard-read"]) as page:

        def tab_to(selector):
            for _ in range(40):
                page.keyboard.press("Tab")
                if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                    return
            pytest.fail(f"Tab does not reach {selector}")

        page.goto((sweep / "report.html").as_uri())
        tab_to("#fit-map tr:last-child a")
        page.keyboard.press("Enter")
        expect(page.locator(".trial h2")).to_be_focused()
        drawn(page)
        tab_to(".copy")
        page.keyboard.press("Enter")
        copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
        assert copied[-4:] == ["--", "python", f"{HOSTILE}.py", f"</script></template>{HOSTILE}"]
        tab_to(".pane.live")
        page.keyboard.press("ArrowUp")
        expect_block(page, *next(iter(blocks_of(sweep / "1").items())))


def test_two_trials_are_shown_side_by_side_at_one_scale(sweep):
    with page_of_ours() as page:
        page.goto((sweep / "report.html").as_uri() + "#trial=0")
        page.get_by_label("Beside it").select_option("1")
        expect(page.locator(".trial")).to_have_count(2)
        page.reload()
        drawn(page)
        for plot in (".pane.live", ".pane.addresses"):
            left, right = page.locator(plot).all()
            assert (left.bounding_box()["y"], pixel(left, 0, 1)) == (right.bounding_box()["y"], pixel(right, 0, 1))
        point_at_every_block(page.locator(".memory").last, sweep / "1")
        page.get_by_role("button", name=re.compile(rf"\.py:{PIN_LINE} in")).first.click()
        expect(page.locator("[aria-pressed=true]")).to_have_count(2)


def test_tables_sort_and_filter_and_a_point_opens_its_trial(tmp_path):
    made_up = sweep_of(MAIN_SWEEP, result_like_the_main_sweeps)
    pages.write_report_page(tmp_path, made_up, recommendations_of(made_up), {})
    kept = [row for row in made_up.rows if row.params["num_kv_buffers"] == 1 and row.params["allocator"] == "rmm"]
    slowest = sorted(kept, key=lambda row: -row.result["est_decode_s_per_token"])
    with page_of_ours() as page:
        page.goto((tmp_path / "report.html").as_uri())
        table = page.locator("#fit-map")
        page.get_by_label("Filter").fill("num_kv_buffers=1 RMM")
        for _ in range(2):
            table.get_by_role("button", name="decode, ms").click()
        table.locator("tbody tr:visible").first.click()
        expect(page.locator(".trial h2")).to_contain_text(slowest[0].name)
        for come_back in (page.go_back, page.reload):
            come_back()
            expect(links := table.locator("tbody tr:visible a")).to_have_count(len(kept))
            assert [link.get_attribute("title") for link in links.all()] == [row.name for row in slowest]

        drawn(page)
        plot, row = page.locator("#frontier .plot").last, made_up.rows[0]
        plot.click(position=pixel(plot, row.working_bytes / GIB, 1000 * row.result["est_decode_s_per_token"]))
        expect(page.locator(".trial h2")).to_contain_text(row.name)


def test_a_view_that_leaves_blocks_out_says_so_and_keeps_those_of_the_peak(sweep, tmp_path, monkeypatch):
    shutil.copytree(sweep, copy := tmp_path / "sweep")
    monkeypatch.setattr(pages, "_MOST_BLOCKS", 7)
    alloclab_here(tmp_path, f"report {copy}")
    blocks = blocks_of(copy / "0")
    with page_of_ours() as page:
        page.goto((copy / "report.html").as_uri())
        expect(page.locator("#left-out")).to_contain_text("blocks of 2 trials")
        page.locator("#fit-map a").first.click()
        expect(page.locator(".left-out")).to_contain_text(f"leaves out {len(blocks) - 7} blocks")
        drawn(page)
        plot, brief = page.locator(".pane.live"), next(made for made, each in blocks.items() if each["line"] == 6)
        plot.hover(position=pixel(plot, brief + 0.5, 0.8))
        expect(page.locator(".pointed")).to_have_text("Blocks that this view leaves out.")


def test_mlflow_leads_to_a_block_and_keeps_its_place_after_back_and_a_reload(sweep):
    home = sweep.parents[2]
    with serving_ui(home) as (report_link, table_link, _), chromium_page() as page:
        page.goto(report_link)
        frame = page.frame_locator("iframe")
        frame.locator("#fit-map").get_by_role("cell", name="caching").click()
        page.wait_for_url("**at=trial%3D0")
        page.reload()
        expect(frame.locator(".trial h2")).to_contain_text("OOM: fragmentation")
        drawn(frame)
        point_at_every_block(frame.locator(".memory"), sweep / "0")
        own_page = frame.locator(".link pre").inner_text()
        page.go_back()
        expect(frame.locator("#fit-map")).to_be_visible()

        page.goto(own_page)
        expect(frame.locator("#fit-map")).to_have_count(0)
        expect(frame.locator(".trial h2")).to_contain_text("allocator=caching")
        drawn(frame)
        point_at_every_block(frame.locator(".memory"), sweep / "0")

        page.goto(table_link)
        outcomes = page.locator('.ag-center-cols-container [col-id="tags.`outcome`"]')
        expect(outcomes).to_have_text(["OOM: fragmentation", "fits"])
        page.reload()
        expect(outcomes).to_have_text(["OOM: fragmentation", "fits"])
        page.get_by_role("link", name="[OOM: frag] allocator=caching").click()
        description = page.get_by_test_id("note-editor-preview-content")
        for label in ("Outcome:", "Cause:", "Cure:", "Command:"):
            expect(description.locator("div", has_text=label).first).to_be_in_viewport(ratio=0.99)
        expect(description).to_contain_text(f"{HOSTILE}.py:{PIN_LINE} in <module>")
        assert description.bounding_box()["width"] < 800 and not description.locator("img, a").count()
        page.go_back()
        expect(outcomes).to_have_text(["OOM: fragmentation", "fits"])


def test_another_server_of_mlflows_shows_the_report_too(sweep):
    """In a frame like MLflow's, whose page does not answer it."""
    html = (sweep / "report.html").read_text()
    with chromium_page() as page:
        holder = "<iframe sandbox=allow-scripts width=600 height=630></iframe>"
        page.route("http://mlflow.test/", lambda route: route.fulfill(body=holder, content_type="text/html"))
        page.goto("http://mlflow.test/")
        show = "(frame, html) => { frame.src = URL.createObjectURL(new Blob([html], {type: 'text/html'})); }"
        page.locator("iframe").evaluate(show, html)
        frame = page.frame_locator("iframe")
        frame.locator("#fit-map").get_by_role("cell", name="expandable").click()
        expect(frame.locator(".trial h2")).to_contain_text("allocator=expandable")
        drawn(frame)
        point_at_every_block(frame.locator(".memory"), sweep / "1")
        page.evaluate("history.back()")
        expect(frame.locator("#fit-map")).to_be_visible()
