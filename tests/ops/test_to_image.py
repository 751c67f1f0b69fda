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
    from labkit.ops.kernels.image_taps import to_image

    x = torch.randn(shape, device=device, dtype=dtype)
    affine = torch.randn(shape[0], 2, shape[3], device=device)
    weight = torch.randn(outputs, shape[3], 3, 3, device=device, dtype=dtype)
    bias = torch.randn(outputs, device=device)
    scale, shift = affine.double()[..., None, None].unbind(1)
    activated = F.silu(x.permute(0, 3, 1, 2) * scale + shift)
    exact = F.conv2d(activated, weight.double(), bias.double(), padding=1)
    image = to_image(x, affine, weight, bias)
    assert image.is_contiguous() and image.dtype == dtype
    assert relative_error(image, exact) < TOLERANCES[dtype]
