"""The figures over many cases, the warnings about them, and their exports."""

import csv
import io
import math

import numpy as np
import pandas as pd
import pytest
from helpers import public_file
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.results.compare import export
from labkit.results.compare.case_size import RANGES, cases_to_fill, range_of, size_of

SIZES = [30_000, 1_000_000, 50_000_000]


def compared(speedups, elements=None, **columns):
    """Names are c0, c1 and so on. Times grow with the size."""
    elements = elements or [SIZES[at % 3] for at in range(len(speedups))]
    table = {"case": [f"c{at}" for at in range(len(speedups))], "elements": elements, **columns}
    table["new_us"] = [count / 1000 for count in elements]
    table["old_us"] = [time * ratio for time, ratio in zip(table["new_us"], speedups, strict=True)]
    return labkit.compare(pd.DataFrame(table), "old", "new")


def test_the_bicubic_table_gives_its_published_figures():
    path = public_file("interpolate/pytorch_pr174578_bicubic_channel_sweep.csv")
    result = labkit.compare(path, "before", "after")
    figures = result.geomean, result.median, result.total_ratio
    assert [round(figure, 2) for figure in figures] == [4.63, 3.43, 10.75]
    assert len(result.cases) == 12 and math.isnan(result.geomean_low)


def test_summary_figures_overall_and_by_parameter():
    result = compared([8, 2, 0.5, 2], [99_999, 100_000, 5_000_000, 5_000_001], op=list("abab"))
    assert result.geomean == pytest.approx(2) and result.median == pytest.approx(2)
    assert result.total_ratio == pytest.approx(13_499_994 / 10_200_000)
    assert (result.worst, result.regressions) == (0.5, 1) and "c2" in result.worst_case
    assert list(result.by()["cases"]) == [1, 2, 1]
    assert list(result.by()["geomean"]) == pytest.approx([8, 1, 2])
    assert result.by("OP")["worst"].to_dict() == pytest.approx({"a": 0.5, "b": 2})
    with pytest.raises(ValueError, match="split by"):
        result.by("colour")


@settings(max_examples=25)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=9))
def test_swapping_the_sides_inverts_the_summary(speedups):
    result, swapped = compared(speedups), compared([1 / ratio for ratio in speedups])
    assert result.geomean * swapped.geomean == pytest.approx(1)
    for figure in (result.geomean, result.median, result.total_ratio):
        assert result.worst * (1 - 1e-9) <= figure <= max(speedups) * (1 + 1e-9)


def test_the_interval_holds_the_true_mean():
    rng, ends = np.random.default_rng(0), []
    for _ in range(20):
        rows = [
            {"case": case, "variant": name, "time_ms": list(time * rng.lognormal(0, 0.1, 12))}
            for case, ratio in [("a", 1), ("b", 4)]
            for name, time in [("old", ratio), ("new", 1)]
        ]
        result = labkit.compare(pd.DataFrame(rows), "old", "new")
        ends.append((result.geomean_low, result.geomean_high))
    assert sum(low < 2 < high for low, high in ends) >= 19
    assert np.median([high / low for low, high in ends]) < 1.4


def test_a_fair_table_has_no_warnings():
    assert compared([2, 2.2, 1.9, 2.4, 1.8, 2.1], dtype=["fp32", "bf16"] * 3).warnings == []


@pytest.mark.parametrize(
    ("speedups", "elements"),
    [
        ([2, 2], [30_000, 1_000_000]),
        ([1.5, 3], [30_000, 1_000_000]),
        ([5], [1_000_000]),
        ([1.02, 1.04], [8, 16]),
        ([0.5, 0.5], [8, 1000]),
        ([2, 1.2], [1_000_000, 1_100_000]),
    ],
)
def test_an_empty_size_range_is_no_warning_unless_the_headline_could_mislead(speedups, elements):
    assert compared(speedups, elements).warnings == []


@pytest.mark.parametrize(
    ("speedups", "columns", "words"),
    [
        ([1.1, 1.2, 1.0, 1.3, 1800, 1.1], {}, ["outlier", "c4", "1.14×"]),
        ([9, 1.5, 0.8, 8, 1.6, 0.7], {}, ["Tiny cases", "c5", "c2"]),
        ([4, 1.1], {}, ["size range over 5M", "reverse", "c0", "c1"]),
        ([2], {}, ["size range 100k–5M or over 5M", "overhead", "c0"]),
        ([2, 2, 2, 9, 9, 9], {"dtype": ["fp32"] * 3 + ["fp16"] * 3}, ["fp16", "fp32", "c3"]),
        ([2, 2, 2, math.nan], {}, ["Left out 1 of 4", "c3"]),
        ([2] * 3, {"old_gpu": ["A100"] * 3, "new_gpu": ["A100", "H100", "A100"]}, ["H100", "c1"]),
        ([2] * 3, {"old_mhz": [1400] * 3, "new_mhz": [1400, 1400, 1980]}, ["clocks", "c2"]),
        ([2] * 3, {"floor_us": [1, 1500, 1]}, ["new is below the physical floor", "c1"]),
    ],
)
def test_each_warning_names_its_cases(speedups, columns, words):
    warnings = compared(speedups, **columns).warnings
    assert any(all(word in warning for word in words) for warning in warnings), warnings


@pytest.mark.parametrize(
    ("case", "elements"),
    [
        ({"m": 16, "k": 512, "n": 8}, 8192),
        ({"width": 64, "height": 32, "batch": 2, "dtype": "fp32"}, 4096),
        ({"shape": "2x8x42x42", "scale": 2}, 28224),
        ({"input": "(1, 3, 8, 8)", "output": [1, 3, 16, 16]}, 768),
        ({"Numel": "30k"}, 30_000),
    ],
)
def test_sizes_and_the_cases_that_fill_a_range(case, elements):
    assert size_of(case).elements == elements
    for wanted in RANGES:
        (added,) = cases_to_fill([case], wanted)
        assert range_of(size_of(added).elements) == wanted and set(added) == set(case)


NAMES = ["=1+1", "+x", "-x", "@SUM(A1)", "a|b", "<img src=x>", "[a](b)"]


def test_exported_names_stay_text():
    table = pd.DataFrame({"case": NAMES, "old_ms": 2.0, "new_ms": 1.0})
    result = labkit.compare(table, "old", "new")
    rows = list(csv.reader(io.StringIO(export.as_csv([case.row for case in result._judged]))))
    assert [row[0] for row in rows[1:]] == [f"'{name}" for name in NAMES[:4]] + NAMES[4:]
    text = result.to_markdown()
    assert "| '=1+1 |" in text and r"| a\|b |" in text
    assert "<img" not in text and "[a](b)" not in text
