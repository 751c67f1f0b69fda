import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.ops import group_norm
from labkit.ops.epilogue import Sum


def normalized(value, groups):
    """labkit's norm and SiLU of `value`, and the same in float64."""
    x = value.x
    weight, bias = torch.randn(2, x.shape[-1], device=x.device).unbind()
    weight, bias = weight.clone(), bias.clone()
    exact = x.double() + sum(part.double() for part in value[1:] if part is not None)
    if value.addend is not None:  # that sum is stored, and so rounded
        exact = exact.to(x.dtype).double()
    exact = F.group_norm(
        exact.permute(0, 3, 1, 2).contiguous(), groups, weight.double(), bias.double(), 1e-6
    )
    value, affine = group_norm.gather(value, weight, bias, groups, 1e-6)
    return group_norm.apply(value.x, affine, silu=True), F.silu(exact).permute(0, 2, 3, 1)


@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(1, 13), st.integers(2, 13)),
    groups=st.sampled_from([1, 2, 4]),
    group_channels=st.sampled_from([3, 8, 40]),
    owed=st.integers(0, 2),
)
def test_matches_float64(device, dtype, size, groups, group_channels, owed):
    x, addend = (
        torch.randn(*size, groups * group_channels, device=device, dtype=dtype) for _ in range(2)
    )
    bias = torch.randn(x.shape[-1], device=device)
    value = Sum(*(x, bias, addend)[: owed + 1])
    assert relative_error(*normalized(value, groups)) < TOLERANCES[dtype]


def test_a_large_mean_does_not_cancel_the_variance(device):
    x = torch.randn(1, 40, 40, 8, device=device) + 3000
    # fp32 resolves these inputs to 2e-4. E[x²] − E[x]² would be wrong by the variance itself.
    assert relative_error(*normalized(Sum(x), 2)) < 1e-3


def test_long_runs_and_many_of_them(device, monkeypatch):
    kernels = pytest.importorskip("labkit.ops.kernels.group_norm_passes")
    monkeypatch.setattr(kernels, "_MEASURE_PROGRAMS", 20)
    x = torch.randn(1, 37, 41, 128, device=device) + torch.arange(37, device=device)[:, None, None]
    assert relative_error(*normalized(Sum(x), 1)) < 1e-5


def test_squares_past_the_fp16_range(device):
    x = (torch.randn(1, 9, 9, 16, device=device) * 8000).half()
    assert relative_error(*normalized(Sum(x), 4)) < TOLERANCES[torch.float16]


def test_a_constant_image_gives_the_bias(device):
    x, ones = torch.full((1, 5, 5, 4), 0.5, device=device), torch.ones(4, device=device)
    value, affine = group_norm.gather(Sum(x), ones, 3 * ones, 2, 1e-6)
    torch.testing.assert_close(
        group_norm.apply(value.x, affine, silu=False), 6 * x, atol=1e-4, rtol=0
    )
