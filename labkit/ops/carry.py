"""The rows that a strip takes over from the strip before it."""

import torch
from torch import Tensor

from labkit import devices


def exchange_rows(strip: Tensor, carry: Tensor, stop: int) -> None:
    """Complete a strip whose new rows end at `stop`: the carried rows above, and zeros below.

    Its last rows then become the carry. Both are dense, and [1, rows, width, channels].
    """
    if devices.runs_triton(strip.device):
        from labkit.ops.kernels import carry_rows

        return carry_rows.exchange(strip, carry, stop)
    strip[:, : carry.shape[1]] = carry
    if stop < strip.shape[1]:
        strip[:, stop:].zero_()
    carry.copy_(strip[:, -carry.shape[1] :])


def prepare(device: torch.device) -> None:
    """Whole frames do not carry, and a later size that goes in strips should compile nothing."""
    if devices.runs_triton(device):
        from labkit.ops.kernels import carry_rows

        carry_rows.compile_for(device)
