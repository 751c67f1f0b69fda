"""What a causal decoder does in time, on [frames, height, width, channels].

A convolution's *past* is the two input frames before those in hand. Before the clip it is zeros.
"""

import torch
from torch import Tensor

PAST_FRAMES = 2


def frame(past: Tensor | None, x: Tensor, index: int) -> Tensor:
    """[1, height, width, channels]. Negative indices are the past's."""
    source = x if index >= 0 or past is None else past
    return source[index][None]


def carry(past: Tensor, x: Tensor) -> None:
    """Make `past` that of the frames after `x`."""
    if len(x) == 1:
        past[0] = past[1]
    past[-len(x) :] = x[-PAST_FRAMES:]


def interleave(y: Tensor, out: Tensor) -> Tensor:
    """Each frame's channels hold those of one or two frames of `out`."""
    frames = y.unflatten(3, (-1, out.shape[3])).permute(0, 3, 1, 2, 4)
    out.view(frames.shape).copy_(frames)
    return out


def spread(x: Tensor, stretch: int, out: Tensor) -> Tensor:
    """A shortcut past an upsampling by 2×2 pixels and `stretch` frames.

    Several channels of `x` become one of `out`, and each is repeated over its share of those
    places. A clip's first frame is not stretched, and takes the last of its frames.
    """
    frames, height, width, _ = x.shape
    channels, halves = out.shape[3], 1 + stretch  # each halving of the places is an axis
    varying = (x.shape[3] // channels).bit_length() - 1
    places = x.view(frames, height, width, channels, *[2] * varying, *[1] * (halves - varying))
    places = places if stretch == 2 else places.unsqueeze(4)
    places = places[:, :, :, :, -1:] if len(out) == frames else places
    shape = frames, len(out) // frames, height, 2, width, 2, channels
    out.view(shape).copy_(places.permute(0, 4, 1, 5, 2, 6, 3))
    return out


def to_frames(taps: Tensor, past: Tensor | None, bias: Tensor, patch: int) -> Tensor:
    """The last convolution's sum in time, as [frames, colours, height, width] within −1..1.

    `taps` has each frame's products with the filter's first frame, then with its second and third.
    """
    frames, outputs = len(taps), len(bias)
    parts = taps.split(outputs, 3)
    total = parts[0 if past is None else PAST_FRAMES] + bias
    if past is not None:
        for tap, earlier in enumerate(past.split(outputs, 3)[:PAST_FRAMES]):
            lag = PAST_FRAMES - tap
            total[:lag] += earlier[tap : tap + frames]
            total[lag:] += parts[tap][:-lag]
        carry(past, taps)
    pixels = torch.clamp_(total, -1, 1).unflatten(3, (-1, patch, patch))  # across, then down
    return pixels.permute(0, 3, 1, 5, 2, 4).flatten(4).flatten(2, 3)
