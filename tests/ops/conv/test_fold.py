import pytest
import torch
from helpers import TOLERANCES, relative_error, small_problem

from labkit import devices
from labkit.ops.conv.fold import by_phase


def phases(dtype, scale=0.02, **changes):
    """[phases, out, taps, in], as packed and in float64."""
    weight = torch.randn(64, 48, 3, 3) * scale
    problems = (
        small_problem(dtype=each, upsample=True, **changes) for each in (dtype, torch.float64)
    )
    return [
        by_phase(each, w).flatten(2, 3)
        for each, w in zip(problems, (weight, weight.double()), strict=True)
    ]


def uneven_share(taps):
    """Of the pairs of channels, those for which a flat input would give a checkerboard."""
    sums = taps.double().sum(2)
    return (sums != sums[0]).any(0).double().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0.02, 30.0])
def test_the_phases_of_an_upsampling_keep_equal_sums_once_rounded(dtype, scale):
    taps, exact = phases(dtype, scale)
    assert taps.dtype == dtype and relative_error(taps, exact) < TOLERANCES[dtype] * 0.7
    assert uneven_share(taps) < 0.03 and uneven_share(exact.to(dtype)) > 0.9


def test_fp32_is_rounded_only_for_a_gpus_tf32(monkeypatch):
    assert relative_error(*phases(torch.float32)) < 1e-7
    monkeypatch.setattr(devices, "rounds_fp32", lambda device, op: True)
    monkeypatch.setattr(devices, "has_tf32", lambda device: True)
    assert relative_error(*phases(torch.float32)) < 1e-7
    taps, exact = phases(torch.float32, device=torch.device("cuda", 0))
    assert 1e-4 < relative_error(taps, exact) < 7e-4 and uneven_share(taps) < 0.03
    assert (taps.view(torch.int32) & (2**13 - 1)).bool().double().mean() < 0.01


def test_zeros_and_weights_that_are_not_finite_stay_in_their_place():
    weight = torch.zeros(2, 2, 3, 3)
    weight[0, 0, 1, 1] = torch.nan
    taps = by_phase(small_problem(dtype=torch.float16, upsample=True), weight)
    assert taps[:, 0, ..., 0].isnan().any() and not taps[:, 1].any() and not taps[..., 1].any()
