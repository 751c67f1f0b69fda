"""A profile's suite: each case weighed by the model's calls."""

import json
import math

import pytest
from helpers import result

import labkit
from labkit.results import result_rows

NAN = math.nan


def table(*cases):
    """Each case is both times, its calls, its share of the model, and perhaps a status."""
    rows, weights = [], []
    for number, (old_s, new_s, calls, share, *status) in enumerate(cases):
        shared = {"case": {"layer": number}, "baseline": "old"}
        rows.append(result(old_s, variant="old", **shared))
        rows.append(result(new_s, variant="new", status=next(iter(status), "ok"), **shared))
        weights += [(calls, share)] * 2
    calls, shares = zip(*weights, strict=True)
    return result_rows.frame(rows).assign(calls=calls, model_share=shares)


# The third is wrong, and the user added the fourth.
MODEL = (4, 1, 10, 0.4), (1, 2, 20, 0.2), (1, 0.1, 5, 0.05, "wrong"), (100, 1, NAN, NAN)
WEIGHTED, WHOLE = 60 / 50, 1 / (0.4 + 0.4 / 4 + 0.2 * 2)


def test_calls_weigh_the_cases_and_shares_give_the_models_gain():
    found = labkit.compare(table(*MODEL), "old", "new")
    assert (found.weighted, found.model_speedup) == pytest.approx((WEIGHTED, WHOLE))
    assert found._parameters() == ["suite", "device", "layer"]
    assert list(found.cases["calls"][:3]) == [10, 20, 5]
    for text in (found.to_markdown(), repr(found)):
        assert "new is 1.20× faster" in text and "took 60% of its time" in text
        assert "an estimated 1.11× faster" in text
        assert "1 case has no ratio, and counts as unchanged" in text


def test_a_loss_is_said_as_one_and_no_ratio_is_no_change():
    slower = labkit.compare(table((1, 2, 3, 1.0)), "old", "new")
    assert "an estimated 2.00× slower" in slower.to_markdown()
    wrong = labkit.compare(table((2, 1, 3, 0.5, "wrong")), "old", "new")
    assert math.isnan(wrong.weighted) and wrong.model_speedup == 1


@pytest.mark.parametrize(
    "rows",
    [
        table(*MODEL).drop(columns=["calls", "model_share"]),
        table(MODEL[3]),
        table(*MODEL[:2]).assign(device=list("AABB")),
        table(*MODEL[:2])[["case", "variant", "median_s", "calls", "model_share"]],
    ],
    ids=["another suite", "only added cases", "two devices", "not whole results"],
)
def test_without_a_model_both_figures_are_nan_and_unsaid(rows):
    found = labkit.compare(rows, "old", "new")
    assert math.isnan(found.weighted) and math.isnan(found.model_speedup)
    assert "model" not in found.to_markdown() and "calls" not in found._parameters()


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_the_terminal_and_the_json_say_them_of_a_saved_table(command, style):
    saved = table(*MODEL)
    thousands = (f"{calls:.0f}{'.' if style else ','}000" for calls in saved["calls"][:6])
    saved.assign(calls=[*thousands, "", ""]).to_csv("saved.csv", **style)
    line = "compare saved.csv --baseline old --candidate new"
    assert "an estimated 1.11× faster" in command(line)[1]
    facts = json.loads(command(line, "--json")[1])
    assert (facts["weighted"], facts["model_speedup"]) == pytest.approx((WEIGHTED, WHOLE))
