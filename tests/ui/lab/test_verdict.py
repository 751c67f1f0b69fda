"""The line above a Lab's table, from rows with known times."""

import math

import pytest
from helpers import result
from widgets import words

import labkit
from labkit.bench.runner import table
from labkit.ui.lab import board_html
from labkit.ui.lab.board import Board
from labkit.ui.lab.summary import verdict

NOISY = {"median_s": 1.0, "samples_s": [0.5, 1, 2] * 3}


def board_of(columns=None, **variants):
    """Each variant has an item for each case: a time, a status, a row's fields, or None."""
    board = Board(labkit.Store(), list(variants), "plain", "")
    rows = []
    for name, outcomes in variants.items():
        for layer, outcome in enumerate(outcomes):
            board.add_cases([case := {"layer": layer}])
            shared = {"case": case, "variant": name, "baseline": "plain"}
            if isinstance(outcome, str):
                rows.append(result(math.nan, status=outcome, n=0, **shared))
            elif outcome is not None:
                fields = outcome if isinstance(outcome, dict) else {}
                rows.append(result(1.0 if fields else outcome, **shared) | fields)
    board.add_results(table(rows).assign(**columns or {}))
    return board


@pytest.mark.parametrize(
    ("variants", "line"),
    [
        ({"plain": [None], "mine": [None]}, "Nothing is measured yet."),
        (
            {"plain": [1, 2, None]},
            "plain takes 1.00 s to 2.00 s over 2 cases; 1 case is not measured.",
        ),
        ({"plain": ["error"]}, "plain failed in 1 case. No case has a current time."),
        (
            {"plain": [2, 2, 2], "mine": [1, 1.25, 2.2]},
            "mine is 1.43× faster than plain over 3 cases; 1 case is slower.",
        ),
        ({"plain": [0.7], "mine": [1]}, "mine is 1.43× slower than plain over 1 case."),
        ({"plain": [1, 1], "mine": [1, 1]}, "mine is as fast as plain over 2 cases."),
        (
            {"plain": [1.1], "mine": [NOISY]},
            "mine shows no clear difference from plain over 1 case.",
        ),
        (
            {"plain": [2, 1], "mine": [1, 2]},
            "mine is as fast as plain over 2 cases; 1 case is slower; 1 case is faster.",
        ),
        (
            {"plain": [2, 2], "mine": [1, "wrong"]},
            "mine is wrong in 1 case. mine is 2.00× faster than plain over 1 case. "
            "⚠ 1 warning below",
        ),
        (
            {"plain": [2], "<b>": ["oom"]},
            "<b> ran out of memory in 1 case. No case has a speed-up.",
        ),
        (
            {"plain": [2], "mine": [{"status": "unchecked"}]},
            "No case has a speed-up; 1 case is unchecked.",
        ),
        (
            {"plain": [6], "a": [2], "b": [3]},
            "a, the best of 2 candidates, is 3.00× faster than plain over 1 case.",
        ),
        (
            {"plain": [6, 6], "narrow": [1, "skipped"], "whole": [3, 3]},
            "whole is 2.00× faster than plain over 2 cases.",
        ),
        (
            {"plain": [1], **{name: ["wrong"] for name in "abcd"}},
            "4 results of 4 variants are wrong or failed. No case has a speed-up.",
        ),
    ],
)
def test_the_verdict_says_what_the_rows_show(variants, line):
    assert words(verdict.line(board_of(**variants))) == line


def test_the_verdict_and_the_summary_estimate_the_models_gain():
    board = board_of({"calls": 12, "model_share": 0.5}, plain=[2, None], mine=[1, None])
    assert (
        "weighted by the model's calls it is 2.00× faster; the whole model would be an estimated "
        "1.33× faster; 1 case is not measured"
    ) in words(verdict.line(board))
    assert "1 case has no ratio, and counts as unchanged" in words(board_html.table(board))


def test_a_solver_tables_verdict_counts_clear_wins():
    winners = {"winner": [False, True, True, False]}
    board = board_of(winners, plain=[2, 2], mine=[1, 3])
    board.is_solver_table = True
    assert words(verdict.line(board)) == (
        "Another solver clearly wins against plain on 1 of 2 shapes; mine on 1."
    )


def test_a_report_has_the_verdict_then_the_table_then_the_folded_summary():
    page = board_html.table(board_of(plain=[0.7, 0.7], mine=[1, 1])).partition("</style>")[2]
    marks = "lk-verdict", "lk-row", ">1.43× slower<", 'lk-folded"><summary>Summary', "geometric"
    places = [page.index(mark) for mark in marks]
    assert places == sorted(places)
