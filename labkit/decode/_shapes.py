"""The shapes that steps make."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from labkit.decode._steps import (
    Cast,
    Conv,
    Crop,
    FoldedAttention,
    Steps,
    Stretch,
    ToFrames,
    Upsample,
    convolutions,
)


class Activation(NamedTuple):
    batch: int  # items, or a clip's frames
    height: int
    width: int
    channels: int
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self[:4])

    @property
    def size_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def cropped(self, crop: Crop) -> "Activation":
        return self._replace(height=len(crop.rows), width=len(crop.columns))


def activations(
    steps: Steps, latent_shape: Sequence[int], dtype: torch.dtype
) -> Iterator[tuple[Activation, Activation]]:
    """Each step's input and output. For the last, that is its convolution's."""
    batch, channels, height, width = latent_shape
    x = Activation(batch, height, width, channels, dtype)
    for step in steps:
        y = x
        for conv in convolutions(step):
            y = y._replace(channels=len(conv.weight))
        match step:
            case Upsample():
                y = y._replace(height=2 * x.height, width=2 * x.width)
            case Stretch(Conv()):
                y = x._replace(batch=2 * x.batch)
            case Cast(dtype):
                y = x._replace(dtype=dtype)
            case (Crop() as crop) | FoldedAttention(crop=Crop() as crop):
                y = x.cropped(crop)
        yield x, y
        x = y


def scale(steps: Steps) -> int:
    """Image pixels to a latent pixel, along one side."""
    patch = steps[-1].patch if isinstance(steps[-1], ToFrames) else 1
    return patch * 2 ** sum(isinstance(step, Upsample) for step in steps)


def stretch(steps: Steps) -> int:
    """The frames of each latent frame but the first, which has one."""
    return 2 ** sum(isinstance(step, Stretch) for step in steps)


def frames(steps: Steps, latent_frames: int) -> int:
    return max(0, 1 + (latent_frames - 1) * stretch(steps))


def image_shape(steps: Steps, latent_shape: Sequence[int]) -> torch.Size:
    """Of a batch of images, or of clips."""
    items, _, *time, height, width = latent_shape
    last, side = steps[-1], scale(steps)
    colours = (
        len(convolutions(last)[0].bias) // (last.patch if isinstance(last, ToFrames) else 1) ** 2
    )
    if isinstance(last, ToFrames):
        time = [frames(steps, count) for count in time]
    return torch.Size((items, colours, *time, height * side, width * side))
