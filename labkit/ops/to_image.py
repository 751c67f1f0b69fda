"""The end of a decode: norm, SiLU and a 3×3 convolution to a few channels."""

import torch
from torch import Tensor

from labkit import devices
from labkit.ops import group_norm
from labkit.ops.conv.convolver import Convolver

_MAX_FUSED_OUTPUTS = 7  # 9 taps each must fit a 64-wide accumulator


def is_fused(device: torch.device, outputs: int) -> bool:
    """Whether it has kernels of its own, and so needs no solver."""
    return devices.runs_triton(device) and outputs <= _MAX_FUSED_OUTPUTS


def to_image(x: Tensor, affine: Tensor, weight: Tensor, bias: Tensor, conv: Convolver) -> Tensor:
    """Gives [batch, channels, height, width]. May overwrite `x`."""
    if is_fused(x.device, len(weight)):
        from labkit.ops.kernels import image_taps

        return image_taps.to_image(x, affine, weight, bias)
    value = conv(group_norm.apply(x, affine, silu=True, out=x), weight, bias)
    y = value.x.permute(0, 3, 1, 2)
    owed = 0 if value.bias is None else value.bias[:, None, None]
    return torch.add(y, owed, out=y.new_empty(y.shape))
