"""The work of convolutions, for their roofline."""

import torch

from labkit import devices
from labkit.timing.roofline import TF32, Work

# F(4×4, 3×3) needs 36 products where a direct convolution has 144, and no solver needs fewer.
_WINOGRAD_SHARE = 36 / 144


def conv_work(
    flops: float, elements: int, dtype: torch.dtype, device: torch.device, *, winograd: bool
) -> Work:
    """`winograd` says whether the filters are of the kind that it takes: 3×3, at a stride of 1."""
    moved_bytes = elements * dtype.itemsize
    if device.type == "cuda":  # Winograd would leave its matrix units idle
        is_tf32 = dtype == torch.float32 and not devices.is_rocm()
        return Work(flops, moved_bytes, TF32 if is_tf32 else dtype)
    # A CPU without half-precision units is fastest in fp32, whatever the tensors hold.
    computed_in = dtype if devices.cpu_has_arithmetic(dtype) else torch.float32
    return Work(flops, moved_bytes, computed_in, flops * _WINOGRAD_SHARE if winograd else None)
