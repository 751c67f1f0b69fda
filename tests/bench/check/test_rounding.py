"""Two right ways to write an op agree, and a fault in one element, a row or a tile never passes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from labkit import devices

SIDES = 257, 96


def wide(fn):
    """As a fused kernel computes: in fp32, rounding once."""
    return lambda *xs: fn(*(x.float() for x in xs)).to(xs[0].dtype)


def fused_attention(*qkv):
    return F.scaled_dot_product_attention(*(t[None, None] for t in qkv), is_causal=True)[0, 0]


def attention(q, k, v):
    scores = q @ k.T / math.sqrt(q.shape[-1])
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def layer_norm(x, w, _):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w[0]


def softmax(x, *_):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def conv_operands(x, w):
    return x[:256].reshape(1, 8, 32, 96), w.flatten()[: 8 * 8 * 9].view(8, 8, 3, 3)


def unfolded(x, w, _):
    x, w = conv_operands(x, w)
    return (w.flatten(1) @ F.unfold(x, 3, padding=1)[0]).view(-1, 96)


def rotated(x, w, _):
    pairs = torch.view_as_complex(x.float().unflatten(1, (-1, 2)))
    turns = torch.polar(torch.ones_like(pairs.real), w[:, :48].float())
    return torch.view_as_real(pairs * turns).flatten(1).to(x.dtype)


def rotated_by_hand(x, w, _):
    a, b, cos, sin = x[:, ::2], x[:, 1::2], w[:, :48].cos(), w[:, :48].sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(1)


OPS = {
    "matmul": (
        lambda x, w, _: x @ w.T,
        lambda x, w, _: x[:, :48] @ w[:, :48].T + x[:, 48:] @ w[:, 48:].T,
    ),
    "attention": (fused_attention, attention),
    "softmax": (lambda x, *_: x.softmax(-1), softmax),
    "log_softmax": (lambda x, *_: x.log_softmax(-1), lambda x, *_: x - x.logsumexp(-1, True)),
    "layer_norm": (lambda x, w, _: F.layer_norm(x, x.shape[1:], w[0]), layer_norm),
    "rms_norm": (
        lambda x, w, _: F.rms_norm(x, x.shape[1:], w[0], 1e-6),
        lambda x, w, _: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w[0],
    ),
    "gelu": (lambda x, *_: F.gelu(x), lambda x, *_: x / 2 * (1 + (x / math.sqrt(2)).erf())),
    "swiglu": (lambda x, w, _: x * x.sigmoid() * w, wide(lambda x, w, _: F.silu(x) * w)),
    "conv": (lambda x, w, _: F.conv2d(*conv_operands(x, w), padding=1).view(-1, 96), unfolded),
    "cumsum": (
        wide(lambda x, *_: x.cumsum(1)),
        lambda x, *_: x @ x.new_ones(96, 96).triu(),
    ),
    "rotary": (rotated, rotated_by_hand),
    "pooling": (
        lambda x, *_: F.avg_pool1d(x, 3, 1),
        lambda x, *_: (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3,
    ),
}  # fmt: skip


def faults(fn, seed):
    """In a random place: an element off by the output's typical size, a zero row, a stale tile."""
    draw = random.Random(seed)
    row, column = draw.randrange(SIDES[0] - 17), draw.randrange(SIDES[1] - 18)

    def element(y):
        typical = y.float().square().mean().sqrt()
        y[row, column] += draw.choice([-1, 1]) * (typical + y[row, column].abs())

    def whole_row(y):
        y[row] = 0

    def tile(y):
        y[row : row + 16, column : column + 16] = y[
            row + 1 : row + 17, column : column + 16
        ].clone()

    def with_fault(spoil):
        def faulty(*arguments):
            spoil(y := fn(*arguments).clone())
            return y

        return faulty

    return {spoil.__name__: with_fault(spoil) for spoil in (element, whole_row, tile)}


@pytest.mark.parametrize("dtype", devices.DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_rounding_differences_pass_and_faults_do_not(judged, op, dtype):
    def inputs():
        return tuple(torch.randn(SIDES).to(devices.DTYPES[dtype]) for _ in range(3))

    for first, second in (OPS[op], OPS[op][::-1]):
        faulty = faults(second, f"{op} {dtype} {first is OPS[op][0]}")
        table = judged({"first": first, "second": second, **faulty}, inputs)
        assert list(table["status"]) == ["ok", "ok", *["wrong"] * 3], list(table["reason"])


def test_an_ill_conditioned_element_gets_a_wider_tolerance(judged):
    def steep_at_one_spot(x):
        y = x.float().clone()
        y[:64] = (40 * y[:64]).sin()
        return y.bfloat16()

    def off_at(index):
        def variant(x):
            y = steep_at_one_spot(x)
            y[index] += 0.25 * (1 + y[index].abs())
            return y

        return variant

    variants = {"base": steep_at_one_spot, "steep": off_at(5), "flat": off_at(5000)}
    table = judged(variants, lambda: torch.randn(2**14).bfloat16())
    assert list(table["status"]) == ["ok", "ok", "wrong"]
