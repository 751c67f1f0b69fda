"""What counts as the same output."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from helpers import small_suite

import labkit

X = torch.tensor([3.0, 4.0])


@dataclasses.dataclass(slots=True)
class Slotted:
    sample: torch.Tensor


def row(output, expected, **options):
    variants = {"reference": lambda x: expected, "mine": lambda x: output}
    return small_suite(variants, [{"n": 1}], max_time_s=0.001, **options).run().iloc[1]


def test_the_error_is_relative():
    assert row(X + torch.tensor([0.5, 0]), X)["error"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    "value",
    ["text", 3, 2.5, [1, 2.0], (X, {"a": [X, None]}), np.ones((2, 2))[::-1], X * 1j, X > 3, 10**30,
     torch.tensor([math.nan, math.inf, 1]), X.to_sparse(), Slotted(X), ["a", "b"], {1, 2},
     X.to(torch.float8_e4m3fn), np.array(["a"]), X.expand(3, 2), torch.nn.Linear(2, 2)],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_an_output_equals_itself(value):
    assert row(value, value)["status"] == "ok"


@pytest.mark.parametrize(
    ("output", "expected", "cause"),
    [
        ((X * 1.001).bfloat16() + 0.03, X, "relative error"),
        ((X, X + 1), (X, X), "its output[1] has"),
        (torch.tensor([2**60 + 1]), torch.tensor([2**60]), "relative error"),
        (torch.ones(2), torch.zeros(2), "relative error"),
        ([1, 2], [2, 1], "relative error"),
        (Slotted(X + 1), Slotted(X), "its output.sample has"),
        (X[None], X, "shape [1, 2], not [2]"),
        (X * math.nan, X, "NaN"),
        (X.to(torch.float8_e4m3fn), (2 * X).to(torch.float8_e4m3fn), "relative error"),
        (None, X, "differs"),
        (X, None, "differs"),
        ("a", "b", "differs"),
        ((X,), X, "parts"),
    ],
)
def test_each_kind_of_differing_output_is_wrong(output, expected, cause):
    found = row(output, expected)
    assert found["status"] == "wrong" and cause in found["reason"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "nothing to compare"),
        ([], "nothing to compare"),
        (torch.zeros(0), "nothing to compare"),
        (torch.zeros(3), "proves nothing"),
        (torch.full((3,), math.nan), "proves nothing"),
        ((torch.zeros(3), torch.full((3,), math.inf)), "proves nothing"),
    ],
)
def test_agreement_that_proves_nothing_is_timed_without_a_speedup(value, cause):
    found = row(value, value)
    assert found["status"] == "unchecked" and cause in found["reason"]
    assert found["n"] and math.isnan(found["speedup"])


def test_an_opaque_output_is_named():
    found = row((X, iter([1])), (X, iter([1])))
    assert found["status"] == "unchecked" and "list_iterator cannot be compared" in found["reason"]


def test_without_the_check_there_is_a_speedup_and_a_warning():
    table = small_suite({"a": torch.relu, "b": torch.abs}, check=False).run()
    assert set(table["status"]) == {"unchecked"} and table["speedup"].notna().all()
    comparison = labkit.compare(table, "a", "b")
    assert comparison.geomean > 0 and any("check=False" in text for text in comparison.warnings)


@pytest.mark.parametrize("check", [torch.allclose, torch.testing.assert_close, torch.eq])
def test_a_check_function_decides(check):
    assert row(X.clone(), X, check=check)["status"] == "ok"
    found = row(X + 1, X, check=check)
    assert found["status"] == "wrong" and "the check refused its output" in found["reason"]


def test_a_check_function_gets_the_output_as_it_was_returned():
    seen = []
    row({"a": (X + 1, 2)}, {"a": (X, 3)}, check=lambda got, want: seen.append((got, want)))
    assert any(got["a"][1] == 2 and want["a"][0].equal(X) for got, want in seen)


def test_a_check_function_that_gives_a_number_is_an_error():
    found = row(X, X, check=lambda got, want: (got - want).norm())
    assert found["status"] == "error" and "True or False" in found["reason"]
