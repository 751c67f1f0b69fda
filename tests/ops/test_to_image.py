import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error

from labkit import devices


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((1, 1, 1, 16), 3),
        ((2, 9, 17, 96), 3),
        ((1, 5, 1, 6), 4),
        ((1, 3, 4, 8), 1),
    ],
)
def test_the_last_convolution(device, dtype, shape, outputs):
    if not devices.runs_triton(device):
        pytest.skip("without Triton it is a norm and a convolution")
    from labkit.ops.kernels.image_taps import add_taps, multiply_taps

    x = torch.randn(shape, device=device, dtype=dtype)
    affine = torch.randn(shape[0], 2, shape[3], device=device)
    weight = torch.randn(outputs, shape[3], 3, 3, device=device, dtype=dtype)
    bias = torch.randn(outputs, device=device)
    scale, shift = affine.double()[..., None, None].unbind(1)
    activated = F.silu(x.permute(0, 3, 1, 2) * scale + shift)
    exact = F.conv2d(activated, weight.double(), bias.double(), padding=1)
    taps = multiply_taps(x, affine, weight, torch.empty(*shape[:3], 9 * outputs, device=device))
    image = add_taps(taps, bias, x.new_empty(*shape[:3], outputs))
    assert relative_error(image.movedim(3, 1), exact) < TOLERANCES[dtype]
