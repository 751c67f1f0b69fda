"""Figures read as a person would say them, wherever they are printed."""

import math

import pytest
from helpers import result

import labkit
from labkit import units
from labkit.bench.runner import table
from labkit.cli.handlers.result_table import print_rows
from labkit.results import formatting
from labkit.results.compare.gate import Change


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (units.speedup(0.7, "slower"), "1.43× slower"),
        (units.speedup(1 / 222, "slower"), "222× slower"),
        (units.speedup(1.42, "faster"), "1.42× faster"),
        (units.speedup(0.99, "same"), "0.99× same"),
        (units.times(0.00451), "0.0045×"),
        (units.times(0.0999), "0.10×"),
        (units.change(220.654), "222× slower"),
        (units.change(-0.995), "200× faster"),
        (units.change(0.052), "+5.2%"),
        (units.change(-0.0001), "+0.0%"),
        (units.change(-1), "-100.0%"),
        (units.change(math.nan), "–"),
        (units.percent(0.000042), "0.0042%"),
        (units.percent(0), "0.0%"),
    ],
)
def test_a_figure_reads_as_it_is_said(text, wanted):
    assert text == wanted


def test_one_thread_is_singular():
    row = result(1.0, environment={"device_type": "cpu", "threads": 1})
    assert formatting.conditions(row).startswith("A, 1 thread · ")


def test_the_terminals_table_gives_a_loss_as_a_factor(capsys):
    print_rows(table([result(0.7), result(1.0, variant="mine")]).to_dict("records"))
    assert "1.43× slower" in capsys.readouterr().out


def test_a_large_step_is_a_factor_in_the_gate_and_the_history(command):
    assert Change(result(0.222), 0.001).words == "1.00 ms → 222 ms (222× slower)"
    labkit.Store()._append([result(0.222 if day > 3 else 0.001, day) for day in range(8)])
    out = command("history")[1]
    assert out.count("222× slower") == 2 and "%" not in out
    command("history -o page.html")
    with open("page.html", encoding="utf-8") as page:
        assert page.read().count(">222× slower</span>") == 2
