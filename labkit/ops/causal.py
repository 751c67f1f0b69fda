"""The past of a causal convolution, on [frames, height, width, channels].

A convolution's *past* is the two input frames before those in hand. Before the clip it is zeros,
or the first frame again.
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


class History:
    """All of a clip's frames so far. It starts with room for `capacity`, and doubles when full."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._block: Tensor | None = None
        self.is_complete = False

    @property
    def frames(self) -> Tensor:
        assert self._block is not None
        return self._block[: self._count]

    def add(self, x: Tensor) -> None:
        start, stop = self._count, self._count + len(x)
        if self._block is None:
            self._block = x.new_empty(max(stop, self._capacity), *x.shape[1:])
        elif stop > len(self._block):
            earlier, self._block = self.frames, x.new_empty(2 * stop, *x.shape[1:])
            self._block[:start] = earlier
        self._block[start:stop], self._count = x, stop
