"""The plots across a board's cases, from results with known times."""

import itertools

import pytest
from helpers import AWKWARD, result
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.bench.runner import table
from labkit.reports.notebook_page import figure_html, whole_page
from labkit.results import throughput
from labkit.results.cases import grid
from labkit.ui.figures import sweep_plots
from labkit.ui.figures.panels import panels
from labkit.ui.figures.plotting import MIME_TYPE
from labkit.ui.lab.board import Board
from labkit.ui.lab.overviews import Overviews

CEILINGS = {"dtype": "bf16", "flops_per_s": 8e12, "memory_bytes_per_s": 1e12, "bytes_per_s": 1e12}


def timed(case, variant="a", time_s=1e-3, **fields):
    work = {"flops": 4e9, "moved_bytes": 1e8, "floor_s": 5e-4, "ceilings": CEILINGS}
    interval = {"low_s": 0.8 * time_s, "high_s": 2 * time_s}
    fields = {"variant": variant, "baseline": "a"} | work | interval | fields
    return result(time_s, case=case, **fields)


def board_of(rows):
    variants = list(dict.fromkeys(row["variant"] for row in rows))
    board = Board(labkit.Store(), variants, variants[0], "")
    board.add_cases(row["params"] for row in rows)
    board.add_results(table(rows))
    return board


def traces(outputs):
    return outputs[1][MIME_TYPE]["data"]


def words(outputs):
    return " ".join(each.get("text/html", "").rpartition("</style>")[2] for each in outputs)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(1, 1), (2, 1), (1, 2), (2, 2)], {"n=1": [1, 2], "n=2": [1, 2]}),
        ([(8, 8), (2, 2), (3, 90), (4, 4)], {"n=m": [2, 4, 8], "other cases": [3]}),
        ([(1, 16), (2, 8), (4, 4)], {"n=16/m": [1, 2, 4]}),
        ([(4, 1), (8, 2), (1, 3), (2, 6)], {"n=m/4": [4, 8], "n=3·m": [1, 2]}),
    ],
)
def test_cases_share_a_line_if_the_other_parameters_stay_or_follow(shapes, expected):
    found = panels([{"m": m, "n": n} for m, n in shapes], "m")
    assert {each.title: [case["m"] for case in each.cases] for each in found} == expected


@settings(max_examples=60)
@given(st.sets(st.tuples(st.integers(0, 4), st.integers(1, 4), st.sampled_from("ab")), min_size=1))
def test_every_case_is_in_one_panel_and_no_line_zigzags(values):
    cases = [{"m": m, "n": n, "kind": kind} for m, n, kind in sorted(values)]
    found = panels(cases, "m")
    assert sorted(tuple(case.values()) for each in found for case in each.cases) == sorted(values)
    for line in (each.cases for each in found if each.is_joined):
        assert all(a["m"] < b["m"] and a["kind"] == b["kind"] for a, b in itertools.pairwise(line))
        assert [c["n"] for c in line] in [sorted((c["n"] for c in line), reverse=r) for r in (0, 1)]


def test_a_line_has_the_rates_and_their_intervals_and_breaks_at_a_failure():
    rows = [timed({"n": n}, variant, n * 1e-3) for n in (1, 2, 4) for variant in "ab"]
    rows[3] |= {"status": "wrong", "n": 0}
    whole, *parts = traces(sweep_plots.against(board_of(rows), "n", "throughput"))
    assert whole["x"] == [1, 2, 4] and whole["y"] == pytest.approx([4, 2, 1])
    assert whole["error_y"]["array"][0] == pytest.approx(1)
    assert whole["error_y"]["arrayminus"][0] == pytest.approx(2)
    assert [(part["x"], part["showlegend"]) for part in parts] == [([1], True), ([4], False)]
    assert traces(sweep_plots.against(board_of(rows), "n", "GB/s"))[0]["y"][0] == pytest.approx(100)


def test_results_of_other_code_are_left_out_and_panels_are_limited():
    board = board_of([timed(case) for case in grid({"n": [1, 2, 3], "k": range(1, 12)})])
    board.entries["k=1,n=2"].outdated["a"] = "the code has changed"
    outputs = sweep_plots.against(board, "n")
    assert "9 of 11 panels" in words(outputs) and "leaves out 1 result" in words(outputs)
    assert [each["x"] for each in traces(sweep_plots.against(board, "n", where={"k": 1}))] == [
        [1, 3]
    ]


def test_the_roofline_is_of_the_stored_ceilings():
    board = board_of([timed({"n": 1})])
    board.recorded = True
    roof, point = traces(outputs := sweep_plots.under_the_roofline(board))
    assert "Roofline, recorded on A" in words(outputs)
    assert (roof["x"][1], roof["y"][1:]) == (8, [8, 8]) and "1,000 GB/s" in roof["name"]
    assert (point["x"], point["y"]) == ([40], [pytest.approx(4)])


def test_plots_come_unasked_only_where_they_mean_something():
    def titles(cases, **fields):
        outputs = sweep_plots.unasked(board_of([timed(case, **fields) for case in cases]))
        return [words([each]).split(">")[2].removesuffix("</div") for each in outputs[::2]]

    sizes = grid({"dtype": ["a", "b"], "n": [1, 2, 3]})
    assert titles(sizes) == ["TFLOP/s against n", "Roofline"]
    assert titles(sizes, flops=0) == ["GB/s against n"]
    assert titles(sizes[:2]) == ["Roofline"]
    assert not titles(grid({"mode": list("abcdefghij"), "n": [1, 2, 3]}), flops=0)
    assert not titles(grid({"mode": list("abc")}), flops=0)


def test_results_without_work_or_settings_get_a_sentence():
    nan = float("nan")
    bare = {"flops": nan, "moved_bytes": nan, "ceilings": {}}
    old, without = (board_of([timed({"n": 1}, **bare, floor_s=each)]) for each in (1e-4, nan))
    assert "were stored without the FLOP" in words(sweep_plots.under_the_roofline(old))
    assert "needs work=" in words(sweep_plots.against(without, "n", "TFLOP/s"))
    assert "None of these results" in words(sweep_plots.settings(old))
    assert not sweep_plots.unasked(old) and not throughput.rates(old.newest)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": "m"}, "x must be one of n, not 'm'"),
        ({"y": "speed"}, "time, throughput, TFLOP/s, GB/s"),
        ({"where": "n=1"}, "where is a dict"),
        ({"where": {"k": 1}}, "a parameter in where must be one of n"),
        ({"where": {"n": 7}}, "no case has"),
    ],
)
def test_a_bad_plot_is_refused(arguments, cause):
    lab = Overviews()
    lab._board = board_of([timed({"n": 1})])
    with pytest.raises(ValueError, match=cause):
        lab.plot(**arguments)


def test_names_stay_text_and_a_wrong_setting_shows_in_a_browser(tmp_path, page):
    from playwright.sync_api import expect

    name = f"<b>%{{y}}</b>{AWKWARD}"
    times = {"median_s": 1e-3, "low_s": 1e-3, "high_s": 1e-3, "status": "ok", "reason": ""}
    attempts = [
        {"setting": {"<i>": 1}} | times,
        {"setting": {"<i>": 2}} | times | {"median_s": 1.5e-3},
        {"setting": {"<i>": "<b>"}, "status": "wrong", "reason": "<b>off</b>"},
    ]
    fields = {"tuning": attempts, "best_setting": {"<i>": 1}, "device": name}
    fields["ceilings"] = CEILINGS | {"dtype": name}
    cases = grid({name: [1, 2, 3], "kind": ["<b>a", "<b>b"]})
    outputs = sweep_plots.unasked(board_of([timed(case, name, **fields) for case in cases]))
    body = "".join(each.get("text/html") or figure_html(each[MIME_TYPE]) for each in outputs)
    (tmp_path / "page.html").write_text(whole_page("", body, has_figures=True))
    page.goto((tmp_path / "page.html").as_uri())

    lines, roofline, tuning = page.locator(".js-plotly-plot").all()
    expect(lines.locator(".legendtext, .xtitle")).to_have_text([name] * 2)
    expect(lines.locator(".annotation-text")).to_have_text(['kind="<b>a"', 'kind="<b>b"'])
    expect(roofline.locator(".legendtext").first).to_have_text(name)
    labels = tuning.locator(".heatmap-label text")
    assert sorted(labels.all_text_contents()) == sorted(["1.00 ms", "1.50×", "wrong"] * 6)
    expect(tuning.locator(".xtick").last).to_have_text("<b>")
    labels.filter(has_text="wrong").first.hover(force=True)
    expect(tuning.locator(".hovertext")).to_contain_text("wrong: <b>off</b>")
    roofline.locator(".scatterlayer .point").first.hover(force=True)
    expect(roofline.locator(".hovertext")).to_contain_text(name)
    assert not page.locator("main img, main b, main i").count() and not page.blocked
