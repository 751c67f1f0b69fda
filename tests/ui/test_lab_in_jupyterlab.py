"""Keys, clicks, tabs, restarts, themes and widths in real JupyterLab.

Starting takes most of the time, so the tests share one server, one page and one notebook. Each
leaves it fit for any other.
"""

import pytest
from helpers import (
    browser_page,
    jupyter_lab,
    open_and_run,
    type_into,
    wait_until,
    write_notebook,
)
from legibility import cramped_texts, faint_texts

import labkit

expect = pytest.importorskip("playwright.sync_api").expect

MINE = "def mine(x): return x * 2"
OWN = """import os, time, torch, labkit

def plain(x):
    while os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.02)
    return x + x

def inputs(n):
    assert n != 13, "an unlucky size"
    return torch.randn(n)

variants = {"plain": plain, "mine": mine, "wrong": lambda x: 2 * x + (len(x) == 16)}
suite = labkit.Suite("own", {"n": [8, 16]}, inputs, variants, filler="none", max_time_s=0.01)
labkit.Store().path.exists() or suite.run()
lab = labkit.Lab(suite)
lab"""
CONV = """labkit.Lab(labkit.suites.conv(commands="conv -n 1 -c 4 -H 8 -W 8 -k 4", quick=True))"""
LINE = "conv -n 4 -c 2 -H 9 -W 7 -k 4"


class Notebook:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder / "labkit-notebooks"
        self.store = labkit.Store(folder / "results.sqlite")
        self.own, self.conv, self.history = (page.locator(".lk-board").nth(at) for at in range(3))
        self.field, self.rows = self.own.get_by_role("textbox"), rows_of(self.own)

    def measured(self):
        """The sizes, in the order of their measurements."""
        results = self.store.results("own")
        return [params["n"] for params in results[results["variant"] == "plain"]["params"]]

    def settle(self):
        """Until a second click would be a new one, and any run that has begun has ended."""
        self.page.wait_for_timeout(600)
        expect(button(self.own, "Stop")).to_be_disabled()

    def command(self, name):
        self.page.keyboard.press("Control+Shift+C")
        self.page.keyboard.type(name)
        expect(self.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text(name)
        self.page.keyboard.press("Enter")

    def define_mine(self, source):
        cell = self.page.locator(".jp-Cell").first
        before = cell.locator(".jp-InputPrompt").inner_text()
        type_into(cell.locator(".cm-content"), source)
        self.page.keyboard.press("Control+Enter")
        expect(cell.locator(".jp-InputPrompt")).not_to_have_text([before])
        expect(cell.locator(".jp-InputPrompt")).not_to_contain_text("*")


def rows_of(lab):
    return lab.locator(".widget-hbox.lk-row")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "labkit-notebooks").mkdir()
    write_notebook(folder / "labkit-notebooks/n.ipynb", MINE, OWN, CONV, "lab.history()")
    with pytest.MonkeyPatch.context() as patch, browser_page() as page:
        patch.setenv("LABKIT_STORE", str(folder / "results.sqlite"))
        patch.setenv("LABKIT_SOLVERS", str(folder / "solvers.sqlite"))
        with jupyter_lab(folder) as (address, token):
            page.set_viewport_size({"width": 1200, "height": 3000})
            open_and_run(page, address, token, "n.ipynb")
            opened = Notebook(page, folder)
            expect(opened.history.locator(".point").first).to_be_visible()
            yield opened
        assert not page.blocked


def test_the_verdict_controls_and_table_come_first_and_the_summary_unfolds(notebook):
    own = notebook.own
    fold, figures = own.get_by_role("button", name="Summary"), own.get_by_text("all cases").first
    expect(own.locator(".lk-verdict")).to_contain_text("wrong is wrong in 1 case")
    parts = own.locator(".lk-verdict"), button(own, "Run all"), notebook.rows.last, fold
    tops = [part.bounding_box()["y"] for part in parts]
    assert tops == sorted(tops) and not figures.is_visible()
    fold.dblclick()
    notebook.settle()
    expect(figures).to_be_visible()
    fold.press("Enter")
    expect(figures).to_be_hidden()


def test_leaving_the_field_does_nothing_and_enter_adds_the_shape(notebook):
    before = notebook.measured()
    type_into(notebook.field, "24")
    notebook.field.press("Tab")
    type_into(notebook.field, "13")
    notebook.field.press("Enter")
    expect(notebook.own.locator(".lk-refusal")).to_contain_text("an unlucky size")
    type_into(notebook.field, "123456")
    notebook.field.press("Enter")
    expect(notebook.field).to_have_value("")
    assert notebook.measured() == [*before, 123456]
    button(notebook.rows.filter(has_text="n=123456"), "Remove").click()
    expect(notebook.rows).to_have_count(2)


def test_a_double_click_acts_once(notebook):
    before = notebook.measured()
    # A case is so quick that its run may be over before the second click.
    button(notebook.rows.first, "Rerun").dblclick(delay=80)
    notebook.settle()
    type_into(notebook.field, "32")
    button(notebook.own, "Add shape").dblclick(delay=80)
    expect(notebook.rows).to_have_count(3)
    notebook.settle()
    assert notebook.measured() == [*before, 8, 32]
    button(notebook.own, "Remove").click()
    expect(notebook.rows).to_have_count(2)

    conv = notebook.conv
    type_into(conv.locator("textarea"), f"{LINE} -u 3\n{LINE} -u 4")
    button(conv, "Add lines").dblclick(delay=80)
    expect(rows_of(conv)).to_have_count(3)
    button(conv, "Remove").first.dblclick(delay=80)  # the next row moves under the pointer
    notebook.settle()
    expect(conv).to_contain_text("Read 2 shapes")
    assert rows_of(conv).count() == 2
    button(conv, "Remove").click()
    expect(rows_of(conv)).to_have_count(1)


def test_pasted_and_uploaded_lines_are_measured_as_they_are_despite_quick(notebook):
    page, conv, rows = notebook.page, notebook.conv, rows_of(notebook.conv)
    upload = notebook.folder / "log.txt"
    upload.write_text(f"{LINE} -u 2 -v 2 -F 1\r\n{LINE} -F 2\r\n", encoding="utf-16")
    for typed, shown in [(f"{LINE} --<b>x 1", "line 1: '--'"), (LINE, "Read 1 shape")]:
        type_into(conv.locator("textarea"), typed)
        button(conv, "Add lines").click()
        expect(conv).to_contain_text(shown)
    with page.expect_file_chooser() as chooser:
        conv.get_by_role("button", name="Upload").click()
    chooser.value.set_files(upload)
    expect(conv).to_contain_text("backward data: line 2")
    expect(rows).to_have_count(3)

    button(rows.last, "Rerun").click()
    expect(rows.last.locator(".lk-winner")).to_have_count(1)
    last = notebook.store.results("conv").iloc[-1]["params"]
    assert (last["stride"], last["batch"]) == (2, 4)
    button(conv, "Remove added").click()
    expect(rows).to_have_count(1)


def test_stop_shows_at_once_during_a_long_call(notebook):
    before = notebook.measured()
    (hold := notebook.folder / "hold").touch()
    try:
        button(notebook.own, "Run all").click()
        wait_until((notebook.folder / "held").exists)
        button(notebook.own, "Stop").click()
        expect(notebook.own).to_contain_text("Stopping…")
    finally:
        hold.unlink()
    expect(notebook.own).to_contain_text("Stopped after 0 of 2")
    assert notebook.measured() == before


def test_an_edits_note_is_under_its_variant_and_goes_with_an_undo(notebook):
    first, second = notebook.rows.all()
    notebook.define_mine(f"{MINE}.0")
    button(first, "Rerun").click()
    expect(first).to_contain_text("code changed")
    cells = second.locator(".lk-cells > div").all_inner_texts()
    assert ["The code has changed" in cell for cell in cells] == [False, True, False]
    notebook.define_mine(MINE)
    expect(second).not_to_contain_text("The code has changed")
    expect(first).to_contain_text("The code has changed")  # its time is of the edit
    button(first, "Rerun").click()
    expect(notebook.own).not_to_contain_text("The code has changed")


def test_a_plot_is_there_after_another_tab_was_shown(notebook):
    page = notebook.page
    plots = [lab.locator(".svg-container") for lab in (notebook.own, notebook.history)]
    page.keyboard.press("Control+Shift+L")
    expect(page.locator(".jp-Launcher")).to_be_visible()
    page.locator(".lm-TabBar-tab", has_text="n.ipynb").click()
    page.wait_for_timeout(1000)  # for plotly to size them again
    assert [plot.bounding_box()["height"] for plot in plots] == [330, 300]


def test_added_shapes_and_lines_come_back_after_a_restart_and_can_be_removed(notebook):
    page, conv = notebook.page, notebook.conv
    type_into(notebook.field, "48")
    notebook.field.press("Enter")
    type_into(conv.locator("textarea"), LINE)
    button(conv, "Add lines").click()
    expect(rows_of(conv)).to_have_count(2)
    button(rows_of(conv).last, "Rerun").click()
    expect(rows_of(conv).last.locator(".lk-winner")).to_have_count(1)
    expect(notebook.rows).to_have_count(3)
    added = notebook.rows.nth(2), rows_of(conv).nth(1)
    times = [row.locator(".lk-time").all_inner_texts() for row in added]
    stored = len(notebook.store.results())

    notebook.command("Restart Kernel and Run All Cells")
    page.locator(".jp-Dialog").get_by_role("button", name="Confirm").click()
    expect(page.locator(".lk-status", has_text="Finished")).to_have_count(0)
    for row, before, name in zip(added, times, ("n=48", "batch=4"), strict=True):
        expect(row).to_contain_text(name)
        assert row.locator(".lk-time").all_inner_texts() == before != []
        button(row, "Remove").click()
        expect(row).to_have_count(0)
    expect(notebook.history.locator(".point").first).to_be_visible()
    assert len(notebook.store.results()) == stored


def test_text_is_legible_in_both_themes_and_at_390_px(notebook):
    page, labs = notebook.page, (notebook.own, notebook.conv, notebook.history)
    notebook.own.get_by_role("button", name="Summary").click()
    expect(notebook.own.get_by_text("all cases").first).to_be_visible()
    assert [text for lab in labs for text in faint_texts(lab)] == []
    notebook.command("Use Theme: JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    assert [text for lab in labs for text in faint_texts(lab)] == []
    notebook.own.get_by_role("button", name="Summary").click()

    page.keyboard.press("Control+b")  # the file browser
    page.set_viewport_size({"width": 390, "height": 6000})
    try:
        expect(notebook.own.locator(".lk-head")).to_be_hidden()
        assert [text for lab in labs for text in cramped_texts(lab)] == []
    finally:
        page.set_viewport_size({"width": 1200, "height": 3000})
