"""The work of convolutions, for their roofline."""

import torch

from labkit import devices
from labkit.timing.roofline import TF32, Work

# F(4×4, 3×3) needs 36 products where a direct convolution has 144, and no solver needs fewer.
_WINOGRAD_SHARE = 36 / 144


def conv_work(
    flops: float, elements: int, dtype: torch.dtype, device: torch.device, *, winograd: bool
) -> Work:
    """`winograd` says whether a solver of that kind applies."""
    computed_in: torch.dtype | str = dtype
    if device.type == "cuda":
        computed_in = TF32 if dtype == torch.float32 and not devices.is_rocm() else dtype
    elif not devices.cpu_has_arithmetic(dtype):  # then it is fastest in fp32
        computed_in = torch.float32
    least_flops = flops * _WINOGRAD_SHARE if winograd else None
    return Work(flops, elements * dtype.itemsize, computed_in, least_flops)
