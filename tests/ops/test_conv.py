from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.ops import _conv, _strips


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 6)] * 5))
def test_the_folded_upsample_is_nearest_and_then_a_convolution(sizes):
    batch, height, width, inputs, outputs = sizes
    x = torch.randn(batch, inputs, height, width).double()
    weight = torch.randn(outputs, inputs, 3, 3).double()
    exact = F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1)
    folded = _conv.upsample_conv(x.permute(0, 2, 3, 1), _conv.fold_upsample(weight))
    assert relative_error(folded.permute(0, 3, 1, 2), exact) < 1e-12


@settings(max_examples=40)
@given(st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 4)), st.integers(1, 300))
def test_strips_give_the_whole_result(size, strip_elements):
    x = torch.randn(*size, 3).double()
    for op, weight_shape in [
        (_conv.conv, (5, 3, 3, 3)),
        (_conv.conv, (5, 3, 1, 1)),
        (_conv.upsample_conv, (3, 5, 4, 4)),
    ]:
        weight = torch.randn(weight_shape).double()
        whole = op(x, weight)
        with mock.patch.object(_strips, "CPU_ELEMENTS", strip_elements):
            out = torch.full_like(whole, torch.nan)
            assert op(x, weight, out) is out and relative_error(out, whole) < 1e-12
            with mock.patch.object(_conv, "_MAX_ELEMENTS", 0):
                assert relative_error(op(x, weight), whole) < 1e-12


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((1, 1, 1, 16), 3),
        ((2, 9, 17, 96), 3),
        ((1, 5, 1, 6), 4),
        ((1, 3, 4, 8), 1),
        ((1, 3, 4, 8), 12),
    ],
)
def test_the_last_convolution(device, dtype, shape, outputs):
    x = torch.randn(shape, device=device, dtype=dtype)
    affine = torch.randn(shape[0], 2, shape[3], device=device)
    weight = torch.randn(outputs, shape[3], 3, 3, device=device, dtype=dtype)
    bias = torch.randn(outputs, device=device)
    scale, shift = affine.double()[..., None, None].unbind(1)
    activated = F.silu(x.permute(0, 3, 1, 2) * scale + shift)
    exact = F.conv2d(activated, weight.double(), bias.double(), padding=1)
    image = _conv.norm_silu_conv_to_image(x, affine, weight, bias)
    assert image.is_contiguous() and image.dtype == dtype
    assert relative_error(image, exact) < TOLERANCES[dtype]
