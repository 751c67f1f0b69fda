"""Call the vendor's library (cuDNN, MIOpen or oneDNN), which mostly allocates its own result.

Then a given output is filled in pieces. So is a huge one.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.conv import pieces
from labkit.ops.conv.problem import Pair, Problem

# Past 32-bit indices, vendor libraries have few kernels or none. SD gets there at 8.4 megapixels.
MAX_ELEMENTS = 2**31 - 1
# MIOpen compiles and searches for each new shape, which can take minutes.
DYNAMIC = not devices.is_rocm()


def memory_format(channels_first: bool) -> torch.memory_format:
    return torch.contiguous_format if channels_first else torch.channels_last


def conv(problem: Problem, x: Tensor, weight: Tensor, has_halo: bool = False) -> Tensor:
    """Channels-first indices, in and out. With a halo, `x` needs no padding above and below."""
    padding = 0 if has_halo else problem.padding[0], problem.padding[1]
    return F.conv2d(x, weight, None, problem.stride, padding, problem.dilation, problem.groups)


def fills(problem: Problem) -> bool:
    """Whether `conv_into` can do this. Only cuDNN's plain convolution takes an output."""
    return (
        problem.into
        and problem.on_gpu
        and problem.groups == 1
        and max(problem.in_elements, problem.out_elements) <= MAX_ELEMENTS
        and not devices.is_rocm()
        and torch.backends.cudnn.enabled
        and torch.backends.cudnn.is_available()
    )


def conv_into(problem: Problem, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """In two dimensions, or in three with no padding in time."""
    cudnn, time = torch.backends.cudnn, x.ndim - 4
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    torch.ops.aten.cudnn_convolution.out(
        x.movedim(-1, 1), weight, (0,) * time + problem.padding, (1,) * time + problem.stride,
        (1,) * time + problem.dilation, 1, cudnn.benchmark, deterministic, problem.conv_rounds,
        out=out.movedim(-1, 1),
    )  # fmt: skip
    return out


def run(
    problem: Problem,
    fn: Callable[[Tensor, bool], Tensor],
    x: Tensor,
    out: Tensor | None,
    scale: int,
) -> Tensor:
    """`fn` is like `conv`, but makes `scale` output rows wherever that makes one."""

    def call(part: Tensor, has_halo: bool) -> Tensor:
        return fn(part.permute(0, 3, 1, 2), has_halo)

    if (split := _split(problem, scale)) is None:
        layout = memory_format(problem.channels_first)
        return call(x, False).contiguous(memory_format=layout).permute(0, 2, 3, 1)
    out, height = problem.output(out), problem.out_height // scale
    for items, top, end in pieces.pieces(problem.batch, height, *split):
        part, has_halo = x[items], end - top < height
        if has_halo:
            part = _window(problem, part, top, end)
        out[items, top * scale : end * scale] = call(part, has_halo).permute(0, 2, 3, 1)
    return out


def workspace_bytes(problem: Problem, scale: int) -> int:
    """Of `run`."""
    if (split := _split(problem, scale)) is None:
        return 0
    items, rows = split
    elements = items * rows * scale * problem.out_width * problem.outputs
    if rows * scale < problem.out_height:
        width = problem.width * problem.scale // scale
        elements += pieces.window_rows(problem, rows) * width * problem.inputs
    return elements * problem.dtype.itemsize


def _split(problem: Problem, scale: int) -> Pair | None:
    """None for a single call that gives the output itself."""
    inputs = problem.in_elements if scale == problem.scale else 4 * problem.in_elements
    if not problem.into and inputs <= MAX_ELEMENTS and problem.out_elements <= MAX_ELEMENTS:
        return None
    height, largest = problem.out_height // scale, max(inputs, problem.out_elements)
    most_rows = pieces.most_elements(problem) * problem.batch * height // largest
    return pieces.split(problem.batch, height, most_rows)


def _window(problem: Problem, item: Tensor, top: int, end: int) -> Tensor:
    first, rows = (
        top * problem.stride[0] - problem.padding[0],
        pieces.window_rows(problem, end - top),
    )
    if first >= 0 and first + rows <= item.shape[1] and not problem.channels_first:
        return item[:, first : first + rows]
    return pieces.fill_window(problem.empty(1, rows, *item.shape[2:]), item, first, 0)
