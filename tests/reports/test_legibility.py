"""A report, a history and a schedule's index, in both themes, wide and on a phone."""

from helpers import result
from legibility import cramped_texts, faint_texts

import labkit
from labkit.reports.history_page import history_page
from labkit.reports.index_page import write_index
from labkit.reports.notebook_page import whole_page
from labkit.reports.run_records import new_record
from labkit.reports.schedule import Schedule
from labkit.results.history.series import History
from labkit.results.result_rows import frame
from labkit.ui.figures.heat_map import heat_map
from labkit.ui.lab import board_html


def report():
    boards = [labkit.Lab.recorded(name)._board for name in ("decode", "tiling", "conv")]
    parts = [board_html.table(board) for board in boards]
    parts.append(board_html.details(boards[0], next(iter(boards[0].entries.values()))))
    large = [result(time_s, variant=name) for name, time_s in [("v", 50), ("w", 1), ("x", 900)]]
    parts += [heat_map(labkit.compare(frame(large), "v", name)) for name in "wx"]
    parts += [labkit.Lab.recorded(name).data for name in ("scorecard", "replays")]
    return whole_page(
        "Report", '<p class="failure">A cell failed</p>' + "".join(parts), has_figures=False
    )


def test_every_page_is_legible_in_both_themes_and_at_390_px(page, tmp_path):
    store, case = labkit.Store(), {"width": 1024, "height": 1024, "layout": "contiguous"}
    times_s = [2e-4] * 7 + [0.0444] * 4 + [2e-4] * 4
    store._append([result(time_s, day, case=case) for day, time_s in enumerate(times_s)])
    record = new_record(tmp_path, "nightly attention", "nightly")
    record.status, record.reason = "timed out", "it was stopped after 7200 s"
    record.store, record.suites, record.results, record.compared = str(store.path), ["s"], 4, 4
    record.regressions = [["s: 1024×1024 · contiguous, v", "NVIDIA H100", "1.00 s → 1.20 s"]]
    record.save()
    write_index(Schedule(tmp_path / "s.toml", "Nightly", tmp_path, None, {}, []))
    (tmp_path / "history.html").write_text(history_page(History(store), "time"), "utf-8")
    (tmp_path / "report.html").write_text(report(), "utf-8")

    for name in ("index", "history", "report"):
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto((tmp_path / f"{name}.html").as_uri())
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        body = page.locator("body")
        assert cramped_texts(body) == [], name
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, name
        page.set_viewport_size({"width": 1200, "height": 800})
        shades = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert faint_texts(body) == [], (name, scheme)
            shades.add(body.evaluate("body => getComputedStyle(body).backgroundColor"))
        assert len(shades) == 2
        if name == "history":
            assert "10,000 µs" in page.locator(".ytick").all_text_contents()
            assert "222× slower" in page.locator(".textpoint").first.text_content()
