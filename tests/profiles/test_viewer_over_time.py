"""The timeline and the memory view in Chromium, and the themes and widths of all three views."""

import pytest
from helpers import browser_page, type_into
from trace_builders import from_events, kernel, small_step

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&amp<!--"
STREAM_PX = 50  # from the canvas's top to the first lane's first row
# Keeps each text that the canvas drew last, with its colour and the colours that it was drawn on.
WATCH_CANVAS = """
const pens = CanvasRenderingContext2D.prototype, { fillText, scale } = pens;
pens.scale = function (...args) { window.drawn = []; scale.apply(this, args); };
pens.fillText = function (text, x, y) {
  const { data } = this.getImageData(x, y, 6, 1), under = [];
  for (let i = 0; i < data.length; i += 4) {
    under.push(data[i + 3] > 250 ? [...data.slice(i, i + 3)] : null);
  }
  drawn.push({ text, colour: this.fillStyle, under });
  fillText.call(this, text, x, y);
};
"""
LEAST_CONTRAST = """() => {
  const numbers = (colour) => colour[0] === "#"
    ? colour.match(/\\w\\w/g).map((hex) => parseInt(hex, 16))
    : colour.match(/[\\d.]+/g).map(Number);
  const light = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, share, i) => {
    const value = rgb[i] / 255;
    return sum + share * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const behind = (node) => {
    const colour = numbers(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const pairs = [...document.body.querySelectorAll("*")]
    .filter((node) => node.offsetWidth && [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => [numbers(getComputedStyle(node).color), behind(node)]);
  for (const { colour, under } of window.drawn ?? []) {
    pairs.push(...under.map((each) => [numbers(colour), each ?? behind(document.body)]));
  }
  return Math.min(...pairs.map(([a, b]) => Math.max(light(a) / light(b), light(b) / light(a))));
}"""
VIEWS = ("Flame graph", "Timeline", "Memory")


@pytest.fixture(scope="module")
def shared_page():
    with browser_page() as page:
        page.add_init_script(WATCH_CANVAS)
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))

        def on_dialog(dialog):
            if dialog.type != "beforeunload":
                page.problems.append(dialog.message)
            dialog.accept()

        page.on("dialog", on_dialog)
        yield page


@pytest.fixture
def page(shared_page):
    """One browser for the file, since starting one takes longer than a test."""
    shared_page.set_viewport_size({"width": 1020, "height": 800})
    shared_page.emulate_media(color_scheme="light")
    shared_page.problems.clear()
    yield shared_page
    assert not shared_page.problems and not shared_page.blocked


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return expect


def show(page, path, shown):
    """As a cell's output is shown. Gives the frame."""
    path.write_text(f'<meta charset="utf-8"><body style="margin:0">{shown._repr_html_()}')
    page.goto(path.as_uri())
    return page.frame_locator("iframe")


def choose(view, name):
    view.get_by_role("button", name=name, exact=True).click()
    view.get_by_role("button", name=name, exact=True, pressed=True).wait_for()
    settle(view)


def settle(view):
    view.locator("body").evaluate(
        "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
    )


def drawn(view):
    settle(view)
    return view.locator("body").evaluate("() => drawn.map(({ text }) => text)")


def test_a_timeline_is_zoomed_and_moved_by_mouse_and_keys(tmp_path, page, expect):
    view = show(page, tmp_path / "t.html", from_events(tmp_path, small_step(HOSTILE)))
    choose(view, "Timeline")
    canvas, tip = view.locator("canvas"), view.get_by_role("tooltip")

    def at(px):  # a microsecond is a pixel, until it is zoomed
        return {"position": {"x": px, "y": STREAM_PX}}

    def shows(start_us, end_us):
        settle(view)
        _, start, unit, _, end, _ = canvas.get_attribute("aria-label").split()
        times_us = [float(text) * (1000 if unit == "ms" else 1) for text in (start, end)]
        assert times_us == pytest.approx([start_us, end_us], abs=1)

    expect(view.locator("#summary")).to_have_text("The GPU is busy for 300 µs of 1 ms (30.0%)")
    expect(view.locator("tbody tr").first.locator("td")).to_have_text(
        ["stream 7", "2", "300 µs", "700 µs", "70.0%"]
    )
    assert {"relu", "idle 500 µs", f"load {HOSTILE}"} <= set(drawn(view))
    canvas.hover(**at(200))
    expect(tip).to_contain_text(f"{HOSTILE}from aten::{HOSTILE}200 µs on stream 7")
    canvas.hover(**at(500))
    expect(tip).to_contain_text("Idle for 500 µs")
    expect(tip).to_contain_text(f"The host was in load {HOSTILE}")

    page.mouse.wheel(0, -208)  # which doubles the scale
    expect(view.get_by_role("button", name="Reset zoom")).to_be_enabled()
    shows(250, 750)
    canvas.drag_to(canvas, source_position=at(500)["position"], target_position=at(300)["position"])
    shows(350, 850)
    for key, start_us, end_us in [
        ("a", 250, 750),
        ("ArrowRight", 350, 850),
        ("s", 225, 975),
        ("+", 350, 850),
    ]:
        page.keyboard.press(key)
        shows(start_us, end_us)
    page.keyboard.press("Escape")
    shows(0, 1000)
    canvas.click(**at(200))
    shows(50, 350)
    view.locator("tr", has_text="load <").press("Enter")
    shows(175, 925)

    type_into(view.get_by_role("searchbox"), "loadw")  # its letters must not move the timeline
    page.keyboard.press("Backspace")
    expect(view.locator("#found")).to_have_text("1 matched")
    shows(175, 925)
    assert not view.locator("img").count()
    choose(view, "Flame graph")
    expect(view.locator(".frame", has_text="aten::relu")).to_be_visible()


def test_the_memory_view_lists_what_is_live_at_the_peak(tmp_path, page, expect):
    view = show(page, tmp_path / "m.html", from_events(tmp_path, small_step(HOSTILE)).memory)
    expect(view.locator("#summary")).to_have_text(
        "The peak is 6 MiB at 782 µs, from 1 MiB at the start"
    )
    rows = view.locator("tbody tr")
    expect(rows.first.locator("td")).to_have_text(
        [f"aten::{HOSTILE}", f"{HOSTILE} net", f"8×64, {HOSTILE}", "3 MiB", "50.0%"]
    )
    expect(rows.last).to_contain_text("(held before the profile)")
    assert "peak 6 MiB" in drawn(view) and not view.locator("img").count()
    table, frame = view.locator("table").bounding_box(), page.locator("iframe").bounding_box()
    assert frame["height"] - (table["y"] + table["height"]) < 20  # the plot takes what is left
    canvas = view.locator("canvas")
    canvas.hover(position={"x": 500, "y": 100})
    expect(view.get_by_role("tooltip")).to_contain_text("4 MiB allocated")
    plain = canvas.evaluate("canvas => canvas.toDataURL()")
    rows.first.click()
    settle(view)
    assert canvas.evaluate("canvas => canvas.toDataURL()") != plain
    choose(view, "cpu")
    expect(view.locator("#summary")).to_contain_text("The peak is 64 B")


def test_a_long_timeline_says_what_is_merged(tmp_path, page, expect, monkeypatch):
    monkeypatch.setattr("labkit.profiles.flame_page.MAX_BOXES", 500)
    events = [kernel(f"k{i % 9}", 2 * i + 5000 * (i >= 2500), 1) for i in range(5000)]
    timeline = from_events(tmp_path, events).timeline
    view = show(page, tmp_path / "t.html", timeline)
    expect(view.locator("#notes")).to_contain_text("of 5,000 spans, each under")
    assert "idle 5 ms" in drawn(view)
    view.locator("canvas").hover(position={"x": 100, "y": STREAM_PX})
    expect(view.get_by_role("tooltip")).to_contain_text("spans merged")
    view = show(page, tmp_path / "part.html", timeline.between(100, 110))
    expect(view.locator("#summary")).to_contain_text("5 µs of 10 µs")
    assert [text for text in drawn(view) if text[0] == "k"] == ["k5", "k6", "k7", "k8", "k0"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_page_is_readable_on_a_phone(tmp_path, page, expect, scheme):
    events = [*small_step(), {"ph": "E", "ts": 0}]  # which gives a warning
    profile = from_events(tmp_path, events + [kernel(f"k{i}", 100 * i, 100, 8) for i in range(10)])
    profile.save(tmp_path / "one.html")
    profile.diff(from_events(tmp_path, small_step("other"))).save(tmp_path / "two.html")
    page.set_viewport_size({"width": 390, "height": 700})
    page.emulate_media(color_scheme=scheme)

    def check():
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        cells = page.locator("tbody tr:first-child td:first-child").all()
        assert cells and all(cell.bounding_box()["width"] > 140 for cell in cells)

    page.goto((tmp_path / "one.html").as_uri())
    expect(page.locator("html")).to_have_css("color-scheme", scheme)
    for name in VIEWS:
        choose(page, name)
        check()
    page.goto((tmp_path / "two.html").as_uri())
    check()
    type_into(page.get_by_role("searchbox"), "aten")
    check()
