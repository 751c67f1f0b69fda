"""The least arithmetic that a decode needs: with the upsampling folded, and matmuls alone."""

from labkit._errors import InputError
from labkit.decode._steps import (
    Attention,
    Conv,
    Residual,
    Steps,
    ToImage,
    Upsample,
    latent_channels,
)


def flops(steps: Steps, latent_pixels: int) -> float:
    """For one image, from steps that have not been packed."""
    pixels, products = latent_pixels, 0.0
    for step in steps:
        match step:
            case Conv(weight, _) | ToImage(_, Conv(weight, _)):
                products += pixels * weight.numel()
            case Residual(_, conv1, _, conv2, shortcut):
                products += pixels * sum(c.weight.numel() for c in (conv1, conv2, shortcut) if c)
            case Attention(_, query):
                width = query.weight.shape[1]
                products += 2 * pixels * width * (width + pixels)
            case Upsample(Conv(weight, _)):
                pixels *= 4
                products += pixels * weight.numel() * 4 / 9
    return 2 * products


def latent_shape(steps: Steps, batch: int, height: int, width: int) -> tuple[int, ...]:
    """For images of this size."""
    side = scale(steps)
    if height % side or width % side:
        raise InputError(f"an image's sides must be multiples of {side}, not {width}×{height}")
    return batch, latent_channels(steps), height // side, width // side


def scale(steps: Steps) -> int:
    """Image pixels to a latent pixel, along one side."""
    return 2 ** sum(isinstance(step, Upsample) for step in steps)
