"""Rearrangements, depthwise convolutions and linear attention, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error

from labkit import devices
from labkit.ops import linear_attention, rearrange


@pytest.mark.parametrize(
    ("down", "up", "terms", "channels"),
    [
        ((1, 1), (2, 2), 1, 8),
        ((2, 2), (1, 1), 4, 300),
        ((1, 4), (1, 1), 1, 48),
        ((1, 1), (1, 4), 2, 3),
    ],
)
def test_any_table_of_sources(device, dtype, down, up, terms, channels):
    x = torch.randn(2 * down[0], 3 * down[1], 5 * down[1], 6, device=device, dtype=dtype)
    patches = x.view(2, down[0], 3, down[1], 5, down[1], 6).permute(0, 2, 4, 1, 3, 5, 6).flatten(3)
    size = terms, up[0], up[1], up[1], channels
    sources = torch.randint(rearrange.ZERO, patches.shape[3], size, device=device)
    exact = F.pad(patches.double(), (0, 1))[..., sources].mean(3).permute(0, 3, 1, 4, 2, 5, 6)
    out = x.new_full((2 * up[0], 3 * up[1], 5 * up[1], channels), torch.nan)
    rearrange.rearrange(x, rearrange.Table(sources.int(), *down, True), out)
    assert relative_error(out, exact.reshape(out.shape)) < TOLERANCES[dtype]


@pytest.mark.parametrize(("side", "gates", "halo"), [(3, True, 0), (5, False, 0), (3, False, 1)])
def test_a_depthwise_convolution_and_its_gate(device, dtype, side, gates, halo):
    if not devices.runs_triton(device):
        pytest.skip("without Triton it is PyTorch's own")
    from labkit.ops.kernels import conv_depthwise

    x = torch.randn(2, 7, 6, 140, device=device, dtype=dtype)
    weight, bias = torch.randn(side, side, 140, device=device), torch.randn(140, device=device)
    filters, padding = weight.double().movedim(2, 0)[:, None], (side // 2 - halo, side // 2)
    exact = F.conv2d(x.double().movedim(3, 1), filters, bias.double(), 1, padding, 1, 140)
    exact = (exact[:, :70] * F.silu(exact[:, 70:]) if gates else exact).movedim(1, 3)
    conv_depthwise.convolve(x, weight, bias, out := x.new_full(exact.shape, torch.nan))
    assert relative_error(out, exact) < TOLERANCES[dtype]


@pytest.mark.parametrize(("width", "sides"), [(16, (1, 1)), (32, (9, 31)), (8, (3, 4))])
def test_linear_attention_is_attention_with_relu_for_softmax(device, dtype, width, sides):
    x = torch.randn(2, *sides, 2 * 3 * width, device=device, dtype=dtype)
    queries, keys, values = x.double().view(2, -1, 2, 3, width).transpose(1, 2).unbind(3)
    scores = queries.relu() @ keys.relu().mT
    exact = (scores / (scores.sum(3, keepdim=True) + 1e-15) @ values).transpose(1, 2)
    out = x.new_full((2, *sides, 2 * width), torch.nan)
    linear_attention.attend(x, linear_attention.sums(x, width), 1e-15, out)
    assert relative_error(out, exact.reshape(out.shape)) < TOLERANCES[dtype]
