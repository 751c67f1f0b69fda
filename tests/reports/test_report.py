import itertools
import json
import re
import sys

import nbformat
import pytest
from helpers import ROOT, run, write_notebook

import labkit
from labkit.reports import notebook_page
from labkit.reports.report import load_notebook, report
from labkit.ui.figures import sweep_plots
from labkit.ui.figures.plotting import MIME_TYPE

expect = pytest.importorskip("playwright.sync_api").expect

SHIPPED = sorted((ROOT / "notebooks").glob("*.ipynb"))
PAPERMILL = [sys.executable, "-m", "papermill"]
# The scorecard tunes its decoders, and no test asks which tile wins.
HURRY = """from labkit.vae import tuning
tuning._SETTINGS = type(tuning._SETTINGS)(max_time_s=0.01)"""


def test_the_matmul_report_draws_offline(tmp_path, page):
    output, store = tmp_path / "matmul.html", tmp_path / "own.sqlite"
    parameters = ["-p", "quick", "true", "-p", "reruns", "2", "-p", "store", store]
    parameters += ["-p", "shapes", "16x16x16 32x32x32 64x64x64"]
    done = run("report", "matmul", *parameters, "-o", output)
    assert done.returncode == 0, done.stderr
    assert len(labkit.Store(store).results()) == 6

    problems = []  # the page's own policy would report a request here, before it was made
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(output.as_uri(), wait_until="networkidle")
    recorded = labkit.Lab.recorded("matmul")._board
    recorded_cases, unasked = len(recorded.entries), len(sweep_plots.unasked(recorded)) // 2
    plots = page.locator(".js-plotly-plot")
    # One for each case, those across the cases, and one of the reruns.
    expect(plots).to_have_count((3 + 3 + 1) + (recorded_cases + unasked + 1))
    expect(plots.nth(0).locator(".scatterlayer .js-line")).to_have_count(2)
    expect(plots.nth(1)).to_contain_text("FLOP per byte")
    for plot in plots.all():
        expect(plot.locator(".point").first).to_be_attached()
    assert page.locator(".lk-time").count() == 2 * (3 + recorded_cases)
    page.get_by_text("Profiles", exact=True).nth(1).click()  # only the first is open at the start
    for flame in page.locator("iframe.lk-flame").all()[:2]:
        flame.scroll_into_view_if_needed()
        expect(flame.content_frame.locator(".frame", has_text="aten::matmul")).to_be_visible()
    assert not page.locator("[data-title*='Share']").count()
    assert not page.blocked and not problems


def in_one_kernel(folder, notebooks):
    """A page for each notebook, from plain papermill, with `quick` and its parameters.

    A kernel takes longer to import torch and diffusers than most notebooks take to run. Each
    still begins with no names.
    """
    whole, spans = load_notebook("start-here", ()), {}
    whole.cells = [nbformat.v4.new_code_cell(HURRY)]
    for name, parameters in notebooks.items():
        start, values = len(whole.cells), {"quick": True, **parameters}
        whole.cells.append(nbformat.v4.new_code_cell("%reset -f"))
        for cell in load_notebook(name, values).cells:
            if cell.metadata.pop("tags", None):
                cell.source += "".join(f"\n{key} = {value!r}" for key, value in values.items())
            cell.id = str(len(whole.cells))
            whole.cells.append(cell)
        spans[name] = slice(start, len(whole.cells))
    nbformat.write(whole, folder / "all.ipynb")
    done = run(folder / "all.ipynb", folder / "ran.ipynb", command=PAPERMILL)
    assert done.returncode == 0, done.stderr
    text = (folder / "ran.ipynb").read_text("utf-8")
    assert MIME_TYPE in text and "widget-view" not in text and '"output_type": "error"' not in text
    ran = nbformat.reads(text, as_version=4)
    for name, span in spans.items():
        part = nbformat.v4.new_notebook(cells=ran.cells[span], metadata=ran.metadata)
        (folder / f"{name}.html").write_text(notebook_page.page(part, name, None), "utf-8")


def check_reports(folder, page, checks, **parameters):
    in_one_kernel(folder, {name: parameters.get(name, {}) for name in checks})
    problems = []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    for name, check in checks.items():
        page.goto((folder / f"{name}.html").as_uri())
        check(page)
        assert not page.blocked and not problems, name


def statuses(suite):
    return list(labkit.Store().results(suite)["status"])


def picture_widths(page):
    return page.locator(".lk-pictures img").evaluate_all("all => all.map(i => i.naturalWidth)")


def check_template(page):
    assert statuses("rmsnorm") == ["ok"] * 2
    for words in ("2 times from 1 run", "(95%: ", "3×8"):
        expect(page.locator("main")).to_contain_text(words)
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    # The grid is drawn at the page's width and then again at its own, which replaces the figures.
    grid = page.locator(".js-plotly-plot", has=page.locator(".heatmap-label"))
    expect(grid.locator(".main-svg").first).to_have_attribute("width", "560")
    expect(grid.locator(".heatmap-label text")).to_have_count(6 * 8)
    boxes = grid.evaluate(
        "e => [...e.querySelectorAll('.heatmap-label text')].map(t => t.getBoundingClientRect())"
    )[:8]
    assert all(left["right"] < right["left"] for left, right in itertools.pairwise(boxes))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size({"width": 1400, "height": 2400})


def check_history(page):
    expect(page.locator("main")).to_contain_text("2 times from 1 run")
    expect(page.locator(".xtick").first).to_be_visible()
    assert not any("." in tick for tick in page.locator(".xtick").all_text_contents())


def check_start_here(page):
    assert statuses("first") == ["ok"] * 4
    expect(page.locator(".lk-verdict")).to_contain_text("over 2 cases")


def check_model(page):
    assert statuses("aten::addmm") == ["ok"] * 4
    expect(page.locator(".lk-verdict")).to_contain_text("the whole model would be an estimated")
    expect(
        page.locator(".lk-board", has_text="by self host time").locator(".lk-row")
    ).to_have_count(10)
    frames = page.locator("iframe.lk-flame")
    for frame, module in [(frames.first, "TransformerEncoderLayer"), (frames.last, "GPT2")]:
        frame.scroll_into_view_if_needed()
        frame.content_frame.get_by_role("button", name="Memory").click()
        expect(frame.content_frame.locator("tbody")).to_contain_text(module)
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        expect(frames.last.content_frame.locator("html")).to_have_css("color-scheme", scheme)


def check_conv(page):
    expect(page.locator(".lk-winner")).to_have_count(2)
    expect(page.locator(".lk-remarks")).to_have_text("backward weights: line 2")
    expect(page.locator("body")).to_contain_text("of a whole call")
    expect(page.locator("body")).to_contain_text("The answers are the same")


def check_interpolate(page):
    expect(page.locator(".lk-heat td")).to_have_count(2 + 1080)
    expect(page.locator(".js-plotly-plot").last.locator(".scatterlayer .point")).to_have_count(1080)
    expect(page.locator(".lk-summary tr", has_text="over 5M").last).to_contain_text("360")
    expect(page.locator(".lk-markdown").last).to_contain_text("labkit run interpolate")
    assert set(statuses("interpolate")) == {"ok"}


def check_memory(page):
    expect(page.locator(".lk-remarks").first.locator("li")).to_have_count(4)
    expect(page.locator(".lk-title", has_text="Recorded")).to_have_count(4)
    expect(page.locator(".js-plotly-plot").first.locator(".legendtext").first).to_have_text("live")
    flame = page.frame_locator("iframe.lk-flame")
    flame.get_by_role("button", name="naive → all three").click()
    expect(flame.locator("tbody")).to_contain_text("pool.py")
    assert set(statuses("memory")) == {"ok"}


def test_the_reports_of_ops_and_models_draw_offline(tmp_path, page):
    commands, shapes = tmp_path / "my model.txt", tmp_path / "shapes.csv"
    line = "./bin/MIOpenDriver conv -n 2 -c 8 -H 9 -W 7 -k 4"
    commands.write_text(f"{line} -F 1\n{line} -F 4\n{line} -y 1 -x 1 -F 1\n")
    shapes.write_text("Rows;Width\n3;8")
    checks = {
        "template": check_template,
        "history": check_history,
        "start-here": check_start_here,
        "model": check_model,
        "conv": check_conv,
        "interpolate": check_interpolate,
        "memory": check_memory,
    }
    check_reports(
        tmp_path,
        page,
        checks,
        template={"shapes": str(shapes)},
        conv={"commands": str(commands)},
        interpolate={"modes": "bicubic"},
    )


def check_decode(page):
    expect(page.locator(".js-plotly-plot .point").first).to_be_attached()
    expect(page.locator(".lk-board").first).to_contain_text("seeded random weights")
    assert set(statuses("decode")) == {"ok"}


def check_tiling(page):
    assert picture_widths(page) == [208] * 5
    expect(page.locator(".js-plotly-plot").nth(1).locator(".legendtext")).to_have_count(4)
    expect(page.get_by_text("skipped", exact=True)).to_have_count(1)  # in the recorded run
    assert set(statuses("tiling")) == {"ok"}


def check_video(page):
    by_frame = page.locator(".js-plotly-plot", has_text="each chunk on its own")
    expect(by_frame.locator(".legendtext")).to_have_count(4)
    assert page.locator(".lk-time").count() == 2 + 3 + (3 * 3 + 7)  # with the recorded runs
    assert statuses("video") + statuses("chunks") == ["ok"] * (2 + 3)


def check_encode(page):
    assert page.locator(".lk-time").count() == 2 + 4 * 3
    assert picture_widths(page) == [208] * 5
    expect(page.locator("figcaption", has_text="latent error")).to_have_count(2)
    assert statuses("encode") == ["ok"] * 2


def check_precision(page):
    expect(page.locator("main")).to_contain_text("of 255")
    assert statuses("precision") == ["ok"] * 7


def check_scorecard(page):
    expect(page.locator("main")).to_contain_text("cache hit rate")
    expect(page.locator("main")).to_contain_text("Phase 3, switched off")
    assert statuses("techniques scorecard") == ["ok"] * 28


def test_the_reports_of_vaes_draw_offline(tmp_path, page):
    checks = {
        "decode": check_decode,
        "tiling": check_tiling,
        "video": check_video,
        "encode": check_encode,
        "precision": check_precision,
        "scorecard": check_scorecard,
    }
    check_reports(tmp_path, page, checks, decode={"sizes": "16x16"}, encode={"family": "Wan 2.1"})


def test_a_failed_cell_exits_1_in_one_line_and_the_page_says_where(tmp_path):
    noise = "get_ipython().kernel.log.error('noise'); import os; os.write(1, b'noise')"
    notebook = write_notebook(tmp_path / "n.ipynb", "x = 1", "print('first', x)", noise, "1 / x")
    done = run("report", notebook, "-p", "x", "0", "-o", tmp_path / "n.html")
    assert done.returncode == 1 and done.stderr.startswith("labkit: a cell failed: ZeroDivision")
    assert done.stderr.count("\n") == 1 and not done.stdout  # nothing of the kernel's own log
    html = (tmp_path / "n.html").read_text()
    assert "first 0" in html and "A cell failed: ZeroDivisionError" in html


def test_a_dead_kernel_is_a_failure_that_quotes_its_log(tmp_path):
    death = "get_ipython().kernel.log.error('a cause'); import os; os._exit(1)"
    failure = report(str(write_notebook(tmp_path / "n.ipynb", "", death)), {}, tmp_path / "n.html")
    assert failure.startswith("the kernel died") and failure.endswith("a cause")


def test_a_parameter_stays_text(tmp_path):
    notebook = write_notebook(tmp_path / "n.ipynb", "x = y = None\nx = None", "print(x)")
    assert report(str(notebook), {"x": '"; 1 / 0 #<b>\n='}, tmp_path / "n.html") is None
    assert "1 / 0 #&lt;b&gt;\n=" in (tmp_path / "n.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_on_another_machine(tmp_path, encoding):
    notebook = write_notebook(tmp_path / "n.ipynb", "", "print('µ' * 3)")
    text = notebook.read_text().replace('"python3"', '"their-kernel"')
    notebook.write_text(text, encoding=encoding, newline="\r\n")
    assert report(str(notebook), {}, tmp_path / "n.html") is None
    assert "µµµ" in (tmp_path / "n.html").read_text()


@pytest.mark.parametrize(
    "content", ["", "[]", "{}", '{"nbformat": 4, "cells": 3}', pytest.param("[" * 10**5, id="deep")]
)
def test_a_file_that_is_no_notebook_is_refused(tmp_path, content):
    (tmp_path / "n.ipynb").write_text(content)
    with pytest.raises(ValueError, match="as a notebook"):
        report(str(tmp_path / "n.ipynb"), {}, tmp_path / "n.html")
    assert not (tmp_path / "n.html").exists()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_notebooks_take_quick_and_have_no_outputs(path):
    cells = json.loads(path.read_text())["cells"]
    (parameters,) = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    assert parameters["source"][0].startswith("quick = False")
    assert not any(cell.get("outputs") for cell in cells)


def test_start_here_links_every_notebook():
    links = re.findall(r"\]\((.+?)\)", (ROOT / "notebooks/start-here.ipynb").read_text())
    assert sorted([*links, "start-here.ipynb"]) == [path.name for path in SHIPPED]
