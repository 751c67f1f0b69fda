"""Whatever people pass to a variant, a right one stays right and a wrong one is found."""

import collections
import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

Both = collections.namedtuple("Both", "x scale")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Tagged(torch.Tensor):
    pass


def traced():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(nn.Linear(8, 8), torch.randn(8, 8))


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    return model


def in_inference_mode():
    with torch.inference_mode():
        return torch.randn(8)


def with_an_attribute():
    x = torch.randn(8)
    x.twice = 2 * x
    return x


def circular():
    items = [torch.randn(8)]
    items.append(items)
    return items


def with_a_graph():
    x = torch.randn(8, requires_grad=True)
    return x, x.sin()


def module(make):
    return lambda: [make(), torch.randn(8, 8)], lambda given: given[0](given[1])


KINDS = {
    "sparse": (lambda: torch.randn(4, 4).relu().to_sparse(), lambda x: x.to_dense()),
    "expanded": (lambda: torch.randn(4).expand(3, 4), torch.sin),
    "views": (lambda: list(torch.randn(2, 9)[:, 1:]), lambda xs: xs[0] * xs[1]),
    "complex": (lambda: torch.randn(8, dtype=torch.complex64).conj(), torch.fft.fft),
    "float8": (lambda: torch.randn(8).to(torch.float8_e4m3fn), lambda x: x.float()),
    "empty": (lambda: [torch.randn(0), torch.randn(8)], torch.cat),
    "by seed": (lambda: torch.randn(int(torch.randint(5, 500, ()))), torch.sin),
    "indices": (lambda: [torch.randn(9), torch.randperm(9)], lambda xs: xs[0][xs[1]]),
    "subclass": (lambda: torch.randn(8).as_subclass(Tagged), torch.sin),
    "inference": (in_inference_mode, torch.sin),
    "attribute": (with_an_attribute, lambda x: x.twice + x),
    "named": (lambda: [Both(torch.randn(8), float(torch.rand(())))], lambda b: b[0].x * b[0].scale),
    "frozen": (lambda: Frozen(torch.randn(8)), lambda given: given.x.sin()),
    "circular": (circular, lambda items: items[0].sin()),
    "graph": (
        lambda: list(with_a_graph()),
        lambda g: torch.autograd.grad(g[1].sum(), g[0], retain_graph=True)[0],
    ),
    "reversed": (lambda: np.random.rand(8)[::-1], np.sin),
    "words": (lambda: np.array(["a", "bc"]), lambda words: np.char.str_len(words)),
    "frame": (lambda: pd.DataFrame({"a": np.random.rand(8)}), lambda table: table["a"].to_numpy()),
    "script": module(traced),
    "tied": module(tied),
    "lazy": module(lambda: nn.LazyLinear(4)),
    "spectral": module(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "lstm": (lambda: [nn.LSTM(8, 8), torch.randn(4, 8)], lambda given: given[0](given[1])[0]),
    "compiled": module(lambda: torch.compile(nn.Linear(8, 8), backend="eager")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_argument_is_checked_and_timed(judged, kind):
    inputs, fn = KINDS[kind]
    table = judged({"a": fn, "right": lambda x: fn(x), "wrong": lambda x: 2 * fn(x)}, inputs)
    assert list(table["status"]) == ["ok", "ok", "wrong"], list(table["reason"])


def test_a_suite_runs_in_inference_mode(judged):
    with torch.inference_mode():
        table = judged({"new": torch.sin, "in place": torch.sin_})
    assert set(table["status"]) == {"ok"}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("size", [0, 3])
def test_a_variant_may_resize_an_argument(judged, size):
    variants = {
        "new": lambda x, out, spare: x.sin(),
        "out": lambda x, out, spare: torch.sin(x, out=out),
        "unwritten": lambda x, out, spare: out.resize_(8),
        "scratch": lambda x, out, spare: spare.resize_(8).copy_(x).sin(),
        "wrong": lambda x, out, spare: torch.cos(x, out=out),
    }
    table = judged(variants, lambda: (torch.randn(8), torch.ones(size), torch.ones(size)))
    assert list(table["status"]) == ["ok", "ok", "wrong", "ok", "wrong"], list(table["reason"])
