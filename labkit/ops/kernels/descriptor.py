"""What Hopper's copy engine (TMA) needs to know of a tensor."""

from collections.abc import Sequence

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


def described(x: Tensor, shape: Sequence[int], box: list[int]) -> TensorDescriptor:
    """A dense tensor, as if it had this shape. It is read and written a `box` at a time.

    Not by its own strides, which may be anything where a side is 1.
    """
    strides = [1]
    for side in shape[:0:-1]:
        strides.insert(0, side * strides[0])
    return TensorDescriptor(x, list(shape), strides, box)
