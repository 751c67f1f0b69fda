"""The flame graph in Chromium."""

import pytest
from helpers import type_into

import labkit

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&amp<!--"
STACKS = f"main;load;read 30\nmain;load;parse 10\nmain;draw;read 20\nmain;{HOSTILE} 40\n"


@pytest.fixture
def problems(page):
    found = []
    page.on("console", lambda message: message.type == "error" and found.append(message.text))
    page.on("pageerror", found.append)
    page.on("dialog", found.append)
    yield
    assert not found and not page.blocked


def from_stacks(path, text):
    path.write_text(text)
    return labkit.read_profile(path)


@pytest.mark.parametrize("embedded", [False, True])
def test_zoom_search_and_hover(tmp_path, page, problems, embedded):
    from playwright.sync_api import expect

    profile, file = from_stacks(tmp_path / "<b>.folded", STACKS), tmp_path / "flame.html"
    profile.save(file)
    if embedded:
        file.write_text(f'<meta charset="utf-8">{profile._repr_html_()}')
    page.goto(file.as_uri())
    view = page.frame_locator("iframe") if embedded else page
    frames = view.locator(".frame")

    def share(name):
        part, whole = (frames.get_by_text(text).first.bounding_box() for text in (name, "all"))
        return pytest.approx(part["width"] / whole["width"], abs=0.005)

    expect(frames).to_have_count(8)
    assert share("load") == 0.4 and HOSTILE in frames.all_inner_texts()
    frames.get_by_text("load").hover()
    expect(view.get_by_role("tooltip")).to_contain_text("self 0 (0.0%) · total 40 (40.0%)")
    frames.get_by_text("<img").hover()
    expect(view.get_by_role("tooltip")).to_contain_text(HOSTILE)

    frames.get_by_text("load").click()
    expect(frames).to_have_text(["all", "main", "load", "parse", "read"])
    assert share("load") == 1 and share("read") == 0.75
    view.get_by_role("button", name="Reset zoom").click()
    assert share("load") == 0.4

    search = view.get_by_role("searchbox")
    type_into(search, "READY")
    search.press("Backspace")
    expect(view.locator(".frame.match")).to_have_text(["read", "read"])
    expect(view.locator("#found")).to_have_text("50.0% matched")
    expect(view.locator("tbody td")).to_have_text(["read", "50", "50.0%", "50", "50.0%"])
    type_into(search, "alert(")
    expect(view.locator(".frame.match")).to_have_text([HOSTILE])
    assert not view.locator("img, b:not(#tip b)").count()

    search.evaluate("() => addEventListener('keydown', event => { window.last = event; })")
    search.press("Control+f")
    assert search.evaluate("() => [last.key, last.defaultPrevented]") == ["f", False]
    search.press("Tab")
    expect(search).not_to_be_focused()
    frames.get_by_text("load").click()
    page.keyboard.press("Escape")
    assert share("load") == 0.4


def test_a_difference_shows_what_went_and_what_came(tmp_path, page, problems):
    from playwright.sync_api import expect

    before = from_stacks(tmp_path / "old", "m;gone 6\nm;kept 2\n")
    before.diff(from_stacks(tmp_path / "new", "m;kept 2\nm;came 3\n")).save(tmp_path / "d.html")
    page.goto((tmp_path / "d.html").as_uri())
    expect(page.locator("tbody tr").first.locator("td")).to_have_text(
        ["gone", "6", "0", "−6", "−6"]
    )

    def redness(name):
        colour = page.locator(".frame", has_text=name).evaluate("e => e.style.backgroundColor")
        red, _, blue = map(int, colour[4:-1].split(","))
        return red - blue

    assert redness("gone") < redness("kept") == 0 < redness("came")


def test_a_wide_and_deep_profile_draws_few_boxes(tmp_path, page, problems):
    from playwright.sync_api import expect

    text = "deep;" * 4000 + "end 50000\n" + "".join(f"wide;f{i} 1\n" for i in range(50_000))
    from_stacks(tmp_path / "big", text).save(tmp_path / "big.html")
    page.goto((tmp_path / "big.html").as_uri())
    expect(page.locator("#summary")).to_contain_text("100,000")
    assert page.locator(".frame").count() < 200
    page.locator("#graph").evaluate("e => e.scrollTo(0, e.scrollHeight)")
    expect(page.locator(".frame", has_text="end")).to_be_visible()
