"""The past of a causal convolution, on [frames, height, width, channels].

A convolution's *past* is the two input frames before those in hand. Before the clip it is zeros.
"""

from torch import Tensor

PAST_FRAMES = 2


def frame(past: Tensor | None, x: Tensor, index: int) -> Tensor:
    """[1, height, width, channels]. Negative indices are the past's."""
    source = x if index >= 0 or past is None else past
    return source[index][None]


def carry(past: Tensor, x: Tensor) -> None:
    """Make `past` that of the frames after `x`."""
    for index in range(len(past) - len(x)):
        past[index] = past[index + len(x)]
    past[-len(x) :] = x[-len(past) :]
