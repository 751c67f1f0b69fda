"""From a model's profile to a measured suite of its hottest op, in real JupyterLab.

Starting it is slow, so the views' themes and keys are tried here too.
"""

import json

from helpers import ROOT, jupyter_lab, open_and_run, type_into

import labkit

# An op with a name that would be markup, and TeX in a table that is not a widget.
ODD = """
with torch.profiler.profile(record_shapes=True) as profiler:
    with torch._C._profiler._RecordFunctionFast("<b>odd</b>", [x]):
        torch.ones(1)
profiler.export_chrome_trace("odd.json")
display(labkit.read_profile("odd.json").ops)
suite = labkit.Suite("tex", [{"n": "$x$"}], lambda n: x, {"$y$": torch.neg}, max_time_s=0.01)
labkit.Lab(suite, headless=True, profile=False)
"""


def test_from_a_models_profile_to_a_measured_suite_of_its_hottest_op(tmp_path, page):
    from playwright.sync_api import expect

    source = (ROOT / "notebooks/model.ipynb").read_text().replace("quick = False", "quick = True")
    # So large that no stall of the machine makes a trivial op the hottest.
    notebook = json.loads(source.replace("(128, 64)", "(512, 128)"))
    notebook["cells"].append(notebook["cells"][2] | {"id": "odd", "source": ODD})
    (tmp_path / "labkit-notebooks").mkdir()
    (tmp_path / "labkit-notebooks/model.ipynb").write_text(json.dumps(notebook))
    store = labkit.Store()

    def cell(text):
        return page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=text))

    page.set_viewport_size({"width": 1300, "height": 7000})
    with jupyter_lab(tmp_path) as (address, token):
        open_and_run(page, address, token, "model.ipynb")
        odd = cell("odd.json")
        expect(odd.locator(".lk-verdict")).to_be_visible()
        for text, module in [("labkit.profile(", "TransformerEncoderLayer"), ("recorded", "GPT2")]:
            views = cell(text).frame_locator("iframe")
            views.get_by_role("button", name="Timeline").click()
            expect(views.locator("body")).to_contain_text("idle")
            views.get_by_role("button", name="Memory").click()
            expect(views.locator("table:visible").last).to_contain_text(module)

        ops = cell("profile.ops")
        rows, lab = ops.locator(".lk-row"), ops.locator(".lk-inset")
        expect(rows).to_have_count(10)
        hottest = rows.first.locator(".lk-case").inner_text()
        rows.first.get_by_role("button", name="Open suite").click()
        expect(ops.locator("pre")).to_contain_text(f'profile.suite("{hottest}"')
        lab.get_by_role("button", name="Run all").press("Enter")
        expect(lab).to_contain_text("Finished")
        expect(lab.locator(".lk-verdict")).to_contain_text("pytorch takes")
        results = store.results(hottest)
        assert len(results) == lab.locator(".lk-time").count() and set(results["status"]) == {"ok"}
        ops.get_by_role("button", name="Close").click()
        expect(rows).to_have_count(10)
        page.wait_for_timeout(600)  # or the next click would be half of a double one
        ops.get_by_role("button", name="More ops").click()
        expect(rows).to_have_count(20)

        mine = cell("def mine")
        mine.get_by_role("button", name="Run all").click()
        expect(mine.locator(".lk-verdict")).to_contain_text("the whole model would be an estimated")
        type_into(mine.get_by_role("textbox").last, "mat1=5x7")
        page.keyboard.press("Enter")
        expect(mine.locator(".lk-refusal")).to_contain_text("cannot be multiplied")

        row = odd.locator(".lk-row", has_text="<b>odd</b>")
        row.get_by_role("button", name="Open suite").click()
        expect(row).to_contain_text("<b>odd</b> is not an op of torch.ops")
        expect(odd.locator(".lk-verdict")).to_contain_text("$y$ takes")
        assert not odd.locator("mjx-container").count()

        mine.get_by_role("button", name="Profile").first.click()
        in_cell, in_widget = cell("recorded").frame_locator("iframe"), mine.frame_locator("iframe")
        expect(in_widget.locator("#summary")).to_contain_text("pytorch")
        expect(in_cell.locator("html")).to_have_css("color-scheme", "light")
        page.get_by_role("menuitem", name="Settings").click()
        page.locator(".lm-Menu").get_by_text("Theme", exact=True).click()
        page.locator(".lm-Menu").get_by_text("JupyterLab Dark", exact=True).click()
        for view in (in_cell, in_widget):
            expect(view.locator("body")).to_have_css("background-color", "rgb(17, 17, 17)")
        cells = page.locator(".jp-Cell").count()
        in_cell.locator("canvas").click(position={"x": 5, "y": 5})
        page.keyboard.press("w")
        page.keyboard.press("a")  # which in the notebook would add a cell
        expect(in_cell.get_by_role("button", name="Reset zoom")).to_be_enabled()
        assert page.locator(".jp-Cell").count() == cells
    assert not page.blocked
