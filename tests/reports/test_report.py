import json
import re
import sys

import pytest
from helpers import ROOT, run, write_notebook

import labkit
from labkit.reports.report import report
from labkit.ui.figures import sweep_plots
from labkit.ui.figures.plotting import MIME_TYPE

SHIPPED = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_the_matmul_report_draws_offline(tmp_path, page):
    from playwright.sync_api import expect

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


def test_the_decode_notebook_under_plain_papermill(tmp_path):
    output = tmp_path / "out.ipynb"
    papermill = [sys.executable, "-m", "papermill"]
    done = run(ROOT / "notebooks/decode.ipynb", output, "-p", "quick", "True", command=papermill)
    assert done.returncode == 0, done.stderr
    assert set(labkit.Store().results("decode")["status"]) == {"ok"}
    text = output.read_text()
    assert MIME_TYPE in text and "seeded random weights" in text
    assert "widget-view" not in text and '"output_type": "error"' not in text


def test_the_conv_report_of_a_file_of_commands(tmp_path, page):
    from playwright.sync_api import expect

    commands, output = tmp_path / "my model.txt", tmp_path / "conv.html"
    line = "./bin/MIOpenDriver conv -n 2 -c 8 -H 9 -W 7 -k 4"
    commands.write_text(f"{line} -F 1\n{line} -F 4\n{line} -y 1 -x 1 -F 1\n")
    done = run("report", "conv", "-p", "quick", "true", "-p", "commands", commands, "-o", output)
    assert done.returncode == 0, done.stderr
    page.goto(output.as_uri())
    expect(page.locator(".lk-winner")).to_have_count(2)
    expect(page.locator(".lk-remarks")).to_have_text("backward weights: line 2")
    expect(page.locator("body")).to_contain_text("of a whole call")
    expect(page.locator("body")).to_contain_text("The answers are the same")
    assert not page.blocked


def test_the_interpolate_report_draws_offline(tmp_path, page):
    from playwright.sync_api import expect

    parameters = {"quick": "true", "modes": "bicubic"}
    assert report("interpolate", parameters, tmp_path / "page.html") is None
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".lk-heat td")).to_have_count(2 + 1080)
    expect(page.locator(".js-plotly-plot").last.locator(".scatterlayer .point")).to_have_count(1080)
    expect(page.locator(".lk-summary tr", has_text="over 5M").last).to_contain_text("360")
    expect(page.locator(".lk-markdown").last).to_contain_text("labkit run interpolate")
    assert set(labkit.Store().results("interpolate")["status"]) == {"ok"} and not page.blocked


def test_the_memory_report_draws_offline(tmp_path, page):
    from playwright.sync_api import expect

    assert report("memory", {"quick": "true"}, tmp_path / "memory.html") is None
    page.goto((tmp_path / "memory.html").as_uri())
    expect(page.locator(".lk-remarks").first.locator("li")).to_have_count(4)
    expect(page.locator(".lk-title", has_text="Recorded")).to_have_count(4)
    expect(page.locator(".js-plotly-plot").first.locator(".legendtext").first).to_have_text("live")
    flame = page.frame_locator("iframe.lk-flame")
    flame.get_by_role("button", name="naive → all three").click()
    expect(flame.locator("tbody")).to_contain_text("pool.py")
    assert set(labkit.Store().results("memory")["status"]) == {"ok"} and not page.blocked


def test_the_tiling_report_shows_its_pictures_offline(tmp_path, page):
    from playwright.sync_api import expect

    assert report("tiling", {"quick": "true"}, tmp_path / "tiling.html") is None
    page.goto((tmp_path / "tiling.html").as_uri())
    widths = page.locator(".lk-pictures img").evaluate_all("all => all.map(i => i.naturalWidth)")
    assert widths == [208] * 5
    expect(page.locator(".js-plotly-plot").nth(1).locator(".legendtext")).to_have_count(4)
    expect(page.get_by_text("skipped", exact=True)).to_have_count(1)  # in the recorded run
    assert set(labkit.Store().results("tiling")["status"]) == {"ok"} and not page.blocked


def test_the_video_and_encode_reports_draw_offline(tmp_path, page):
    """In one kernel, which is slow to start. The video notebook has all of encode's parameters."""
    from playwright.sync_api import expect

    notebook, encode = (
        json.loads((ROOT / f"notebooks/{name}.ipynb").read_text()) for name in ("video", "encode")
    )
    notebook["cells"] += [cell for cell in encode["cells"] if not cell["metadata"].get("tags")]
    (tmp_path / "n.ipynb").write_text(json.dumps(notebook))
    assert report(str(tmp_path / "n.ipynb"), {"quick": "true"}, tmp_path / "page.html") is None
    page.goto((tmp_path / "page.html").as_uri())
    by_frame = page.locator(".js-plotly-plot", has_text="each chunk on its own")
    expect(by_frame.locator(".legendtext")).to_have_count(4)
    times = 2 + 3 + 2 + (3 * 3 + 7 + 4 * 3)  # video, chunks, encode, and their recorded runs
    assert page.locator(".lk-time").count() == times
    widths = page.locator(".lk-pictures img").evaluate_all("all => all.map(i => i.naturalWidth)")
    assert widths == [208] * 5
    expect(page.locator("figcaption", has_text="latent error")).to_have_count(2)
    results = labkit.Store().results()
    assert set(results["suite"]) == {"video", "chunks", "encode"}
    assert set(results["status"]) == {"ok"}
    assert not page.blocked


@pytest.mark.parametrize(
    ("name", "suite", "variants", "words"),
    [
        ("precision", "precision", 7, "of 255"),
        ("scorecard", "techniques scorecard", 22, "cache hit rate"),
    ],
)
def test_each_single_study_notebook_gives_a_report(tmp_path, name, suite, variants, words):
    assert report(name, {"quick": "true"}, tmp_path / "page.html") is None
    assert list(labkit.Store().results(suite)["status"]) == ["ok"] * variants
    assert words in (tmp_path / "page.html").read_text()


def test_a_failed_cell_exits_1_and_the_page_says_where(tmp_path):
    notebook = write_notebook(tmp_path / "n.ipynb", "x = 1", "print('first', x)", "1 / x")
    done = run("report", notebook, "-p", "x", "0", "-o", tmp_path / "n.html")
    assert done.returncode == 1 and done.stderr.startswith("labkit: a cell failed: ZeroDivision")
    html = (tmp_path / "n.html").read_text()
    assert "first 0" in html and "A cell failed: ZeroDivisionError" in html


def test_the_kernels_own_log_stays_out_of_the_terminal(tmp_path):
    noise = "get_ipython().kernel.log.error('noise'); import os; os.write(1, b'noise')"
    notebook = write_notebook(tmp_path / "n.ipynb", "", noise, "1 / 0")
    done = run("report", notebook, "-o", tmp_path / "n.html")
    assert done.stderr.startswith("labkit: a cell failed") and done.stderr.count("\n") == 1
    assert not done.stdout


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


def test_the_three_introductory_notebooks_run(tmp_path):
    """In one kernel, which takes longer to start than they do."""
    notebook, *others = (
        json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())
        for name in ("template", "history", "start-here")
    )
    cells = (cell for other in others for cell in other["cells"])
    notebook["cells"] += [cell | {"metadata": {}} for cell in cells]
    (tmp_path / "n.ipynb").write_text(json.dumps(notebook))
    (tmp_path / "shapes.csv").write_text("Rows;Width\n3;8")
    parameters = {"quick": "true", "shapes": str(tmp_path / "shapes.csv")}
    assert report(str(tmp_path / "n.ipynb"), parameters, tmp_path / "n.html") is None
    assert list(labkit.Store().results("rmsnorm")["status"]) == ["ok"] * 2
    html = (tmp_path / "n.html").read_text()
    assert html.count("2 times from 1 run") == html.count("(95%: ") == 2 and "3×8" in html
