import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error

from labkit.ops.epilogue import Activation, Epilogue
from labkit.ops.rms_norm import finish


@pytest.mark.parametrize("channels", [3, 96, 1024])
@pytest.mark.parametrize("mode", ["bias", "norm", "total", "residual", "residual alone"])
def test_each_way_to_finish(device, dtype, channels, mode):
    y, skip = torch.randn(2, 2, 3, 7, channels, device=device).to(dtype)
    bias, gain = torch.randn(2, channels, device=device)
    kept = None if mode in ("bias", "norm") else skip.clone()
    addend = kept if mode.startswith("residual") else None
    epilogue = Epilogue(bias, addend, None if mode in ("bias", "residual alone") else gain, kept)
    total = y.double() + bias + epilogue.adds * skip
    expected = total if mode == "bias" else y.clone()
    if epilogue.gain is not None:
        expected = F.silu(F.normalize(total, dim=-1) * gain)
    assert relative_error(finish(y, epilogue, y), expected) < TOLERANCES[dtype]
    assert epilogue.total is None or relative_error(epilogue.total, total) < TOLERANCES[dtype]


def test_a_pixel_of_zeros_stays_so_and_nan_stays_in_its_pixel(device):
    y = torch.ones(1, 1, 3, 4, device=device)
    y[..., 0, :], y[..., 1, 0] = 0, torch.nan
    zeros, spoiled, ones = finish(
        y, Epilogue(gain=y.new_ones(4), activation=Activation("none")), y
    )[0, 0]
    assert not zeros.any() and spoiled.isnan().all() and torch.allclose(ones, y.new_tensor(0.5))
