"""The least arithmetic that a decode needs: with the upsampling folded, and matmuls alone."""

from collections.abc import Sequence

import torch

from labkit.decode import _shapes
from labkit.decode._pack import still
from labkit.decode._steps import (
    Attention,
    Residual,
    Steps,
    Upsample,
    convolutions,
    is_causal,
    latent_channels,
)
from labkit.errors import InputError


def flops(steps: Steps, latent_shape: Sequence[int]) -> float:
    """From steps that have not been packed. A clip's first frame counts as an image."""
    items, channels, *time, height, width = latent_shape
    first = _flops(still(steps), (1, channels, height, width))
    return items * (first + sum(_flops(steps, (n - 1, channels, height, width)) for n in time))


def _flops(steps: Steps, shape: Sequence[int]) -> float:
    products = 0.0
    for step, (x, _) in zip(steps, _shapes.activations(steps, shape, torch.float32), strict=True):
        each = sum(conv.weight.numel() for conv in convolutions(step)) * 1.0
        match step:
            case Residual(shortcut=shortcut) if shortcut is not None:
                each += shortcut.weight.numel()
            case Attention():
                each = 2 * x.channels * (x.channels + x.height * x.width)
            case Upsample():
                each *= 4 * 4 / 9
        products += x.batch * x.height * x.width * each
    return 2 * products


def latent_shape(
    steps: Steps, batch: int, height: int, width: int, frames: int = 1
) -> tuple[int, ...]:
    """For images or clips of this size."""
    side, stretch = _shapes.scale(steps), _shapes.stretch(steps)
    if height % side or width % side:
        raise InputError(f"an image's sides must be multiples of {side}, not {width}×{height}")
    if frames > 1 and not is_causal(steps):
        raise InputError("only a video VAE's cases have frames")
    if (frames - 1) % stretch:
        raise InputError(
            f"a clip's frames must be 1 more than a multiple of {stretch}, not {frames}"
        )
    time = [1 + (frames - 1) // stretch] * is_causal(steps)
    return batch, latent_channels(steps), *time, height // side, width // side
