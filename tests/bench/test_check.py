import math

import numpy as np
import pytest
import torch

from labkit.bench._check import Mismatch, snapshot, worst_error

X = torch.tensor([3.0, 4.0])


def passes(output, expected):
    error, allowed = worst_error(output, snapshot(expected), None)
    return error <= allowed


def test_an_opaque_output_is_named():
    with pytest.raises(Mismatch, match="a ReLU cannot be compared"):
        passes(torch.nn.ReLU(), torch.nn.ReLU())


def test_the_error_is_relative():
    assert worst_error(X + torch.tensor([0.5, 0]), snapshot(X), None) == (pytest.approx(0.1), 1e-4)


@pytest.mark.parametrize(
    "value",
    [None, "text", 3, 2.5, [1, 2.0], [], (X, {"a": [X, None]}), np.ones((2, 2))[::-1], X * 1j,
     torch.tensor([math.nan, math.inf]), torch.zeros(0), torch.zeros(3), X > 3, 10**30],
)  # fmt: skip
def test_an_output_equals_itself(value):
    assert passes(value, value)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ((X * 1.001).bfloat16() + 0.03, X),
        ((X, X + 1), (X, X)),
        (torch.tensor([2**60 + 1]), torch.tensor([2**60])),
        (torch.ones(2), torch.zeros(2)),
        ([1, 2], [2, 1]),
    ],
)
def test_wrong_numbers(output, expected):
    assert not passes(output, expected)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (X[None], r"shape \[1, 2\], not \[2\]"),
        (X * math.nan, "NaN"),
        (None, "differs"),
        ((X,), "parts"),
    ],
)
def test_wrong_kinds(output, cause):
    with pytest.raises(Mismatch, match=cause):
        passes(output, X)
