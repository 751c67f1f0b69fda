"""The most memory that a way of decoding takes. Tests hold these bounds against real decodes."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from labkit import devices
from labkit.decode._layers import Layer, Layers
from labkit.decode._shapes import Activation, activations
from labkit.decode._steps import FoldedAttention, Steps, ToFrames
from labkit.decode._stream import Sweep, extent
from labkit.ops import attention, running_norm, strips, to_image
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.conv.solvers.stacked import largest_piece

# An allocator holds more than is live, since a freed block serves only requests that fit it.
_CPU_SLACK, _GPU_SLACK = 1.25, 1.5
# cuBLAS's workspace is 32 MiB, and PyTorch reserves in steps of up to 20 MiB.
_GPU_FIXED_BYTES = 64 * 2**20
# PyTorch unfolds an input this small itself, nine times over, and does not call oneDNN.
_UNFOLDED_ELEMENTS = 20480
_THREAD_BYTES = 2**15  # oneDNN's scratch memory for each thread
_TRANSPOSED_COPIES = 3  # of its input, in the buffers of oneDNN's transposed convolution


class Linear(NamedTuple):
    """Live bytes, by the rows in a strip."""

    fixed_bytes: float
    row_bytes: float

    def at(self, rows: int) -> float:
        return self.fixed_bytes + rows * self.row_bytes


def reserved_bytes(live_bytes: float, device: torch.device) -> int:
    """What an allocator takes to serve temporaries of this peak."""
    return math.ceil(live_bytes * _slack(device)) + _fixed_bytes(device)


def live_bytes(allowed_bytes: float, device: torch.device) -> float:
    """The inverse of `reserved_bytes`."""
    return (allowed_bytes - _fixed_bytes(device)) / _slack(device)


@contextlib.contextmanager
def one_block(size_bytes: int, device: torch.device) -> Iterator[None]:
    """Have PyTorch's GPU allocator serve these `reserved_bytes` from one block, and give it back.

    It splits the block and joins the parts again. Left alone, it would add a block for every size
    that is larger than the last, and come to about three times the live bytes. Nothing that lasts
    may be allocated inside, since that would pin the block.
    """
    is_capturing = torch.cuda.is_current_stream_capturing()
    if not is_capturing:
        torch.cuda.empty_cache()  # what packing the weights has left would come on top
    torch.empty(max(0, size_bytes - _GPU_FIXED_BYTES), dtype=torch.uint8, device=device)
    yield
    if not is_capturing:
        torch.cuda.empty_cache()  # or the next image would be carved from it


def frame_bytes(
    layers: Layers,
    shape: torch.Size,
    solved: Iterable[tuple[Problem, Solver]],
    device: torch.device,
) -> float:
    """The live bytes of a whole frame's temporaries, beside its planned buffers."""
    batch, _, height, width = shape
    pixels, most = batch * height * width, _solving_bytes(solved)
    for layer in layers:
        elements = pixels * layer.scale**2 * layer.channels
        strip_elements = min(elements, max(strips.elements(device), batch * layer.channels))
        if not devices.runs_triton(device):  # a bias is added to the whole tensor at once
            most = max(most, _widened_bytes(layer.dtype, device) * elements + 4 * strip_elements)
        if layer.attention is not None:
            x = Activation(batch, height, width, layer.channels, layer.dtype)
            most = max(most, _attending_bytes(x, None, device))
    last = layers[-1]
    image_elements = pixels * last.scale**2 * last.channels
    if to_image.is_fused(device, last.channels):
        most = max(most, 9 * 4 * image_elements)  # its taps
    most += 4 * (3 * image_elements + 2 * pixels * layers[0].channels)
    return most + batch * _statistics_bytes(layers, device, parts=4)


def chunk_bytes(
    steps: Steps,
    shape: Sequence[int],
    dtype: torch.dtype,
    solved: Iterable[tuple[Problem, Solver]],
    device: torch.device,
) -> float:
    """The same for a causal VAE's chunk."""
    most = _solving_bytes(solved)
    for step, (x, y) in zip(steps, activations(steps, shape, dtype), strict=True):
        if not devices.runs_triton(device):  # a strip in fp32, and its norms
            strip = min(y.shape.numel(), max(strips.elements(device), y.batch * y.channels))
            most = max(most, strip * (4 + _widened_bytes(y.dtype, device) + 4 / y.channels))
        if isinstance(step, FoldedAttention):
            most = max(most, _attending_bytes(x, step.queries, device))
        if isinstance(step, ToFrames):  # in fp32: their sum, a widened term, and the patches
            most = max(most, 3 * 4 * y.batch * y.height * y.width * len(step.conv.bias))
    return most + 3 * 4 * math.prod(shape)


def layer_bytes(layers: Layers, index: int, width: int, device: torch.device) -> Linear:
    """What a layer holds while it works on a strip, by the rows of its input."""
    layer, source = layers[index], layers[index - 1]
    assert layer.conv is not None
    in_elements = width * source.scale * source.channels
    window = in_elements * layer.dtype.itemsize
    out_elements = width * layer.scale**2 // source.scale * layer.channels
    out, widened = out_elements * layer.dtype.itemsize, _widened_bytes(layer.dtype, device)
    weight_bytes, copies = 0, 0.0
    if device.type == "cpu":
        weight_bytes = _weight_scratch_bytes(layer.conv.weight.shape, layer.upsample)
        copies = _TRANSPOSED_COPIES * layer.upsample
        if not devices.cpu_has_arithmetic(layer.dtype):  # PyTorch always unfolds these
            copies = 4 * out / window if layer.upsample else 9
    measuring = 0 if devices.runs_triton(device) else 4 + widened
    stages = (
        source.row_bytes(width) + window + widened * in_elements,
        (1 + copies) * window + out,
        out + max(measuring * out_elements, out * layers[-1].wraps),  # a margin is cropped off
    )
    skip = layers[index - 1 - layer.closes].row_bytes(width) * (layer.opens or layer.closes)
    spare_bytes = 2 * layer.halo * ((1 + copies) * window + out * layer.upsample)
    if layers[index - 1 - layer.closes].upsample:  # that strip is a view of four rows more
        spare_bytes += 4 * (skip or source.row_bytes(width))
    return Linear(weight_bytes + spare_bytes, max(stages) + skip)


def sweep_bytes(
    layers: Layers,
    sweep: Sweep,
    each: Callable[[int, int], Linear],
    shape: torch.Size,
    device: torch.device,
) -> Linear:
    """By the rows of its base. `each` is `layer_bytes`, of an index and a width."""
    _, _, height, width = shape
    held_bytes = _statistics_bytes(layers, device, parts=running_norm.MAX_PARTS)
    if layers[sweep.end].attention is not None:
        fixed_bytes, query_bytes = _attention_bytes(layers[sweep.end], height * width, device)
        return Linear(held_bytes + fixed_bytes, query_bytes)
    fixed_bytes = row_bytes = 0.0
    width = extent(layers, sweep, shape)[1]
    for index in range(sweep.base + 1, sweep.end + 1):
        layer, source, own = layers[index], layers[index - 1], each(index, width)
        held_bytes += 2 * layer.halo * source.row_bytes(width)
        held_bytes += 2 * layer.closes * layers[index - 2].row_bytes(width)
        fixed_bytes = max(fixed_bytes, own.fixed_bytes)
        row_bytes = max(row_bytes, own.row_bytes * source.scale / layers[sweep.base].scale)
    return Linear(held_bytes + fixed_bytes, row_bytes)


def _solving_bytes(solved: Iterable[tuple[Problem, Solver]]) -> float:
    return max(
        solver.workspace_bytes(problem) + _vendor_bytes(problem) for problem, solver in solved
    )


def _attending_bytes(x: Activation, queries: int | None, device: torch.device) -> float:
    count = x.height * x.width
    if scratch := attention.scratch_shape((x.batch, count, x.channels), device, x.dtype, queries):
        # The scratch itself is planned.
        return 2 * 4 * -(-scratch[2] // attention.FUSED_TILE) * scratch[:2].numel()
    queries = queries or attention.chunk_queries(x.batch, count, device)
    return x.batch * _attention_bytes(x, count, device).at(queries) + x.size_bytes


def _attention_bytes(layer: Layer | Activation, count: int, device: torch.device) -> Linear:
    """By the queries in a chunk."""
    keys, itemsize = attention.padded(count), layer.dtype.itemsize
    widened = 4 * keys * layer.channels * attention.widens_tokens(device, layer.dtype)
    # Scores in fp32, and then their softmax: by Triton rounded at once, else in fp32 first.
    score_bytes = 4 + (itemsize if devices.runs_triton(device) else 4 + itemsize % 4)
    return Linear(widened, keys * score_bytes + 20 * layer.channels)


def _widened_bytes(dtype: torch.dtype, device: torch.device) -> int:
    """For each element. On a CPU, an op on mixed dtypes makes fp32 copies of input and output."""
    return 0 if dtype == torch.float32 or devices.runs_triton(device) else 8


def _statistics_bytes(layers: Layers, device: torch.device, parts: int) -> int:
    """Every norm's scale and shift, and the temporaries of merging so many parts."""
    moments = 2**21 if device.type == "cuda" else 0
    return moments + 8 * max(layer.channels for layer in layers) * (len(layers) + 5 * parts)


def _vendor_bytes(problem: Problem) -> float:
    """Scratch memory inside the CPU's library. On a GPU, the slack has to cover it."""
    if problem.on_gpu:
        return 0
    if problem.taps > 1:
        problem = largest_piece(problem)
    shape = torch.Size((problem.outputs, problem.inputs, *problem.filter))
    elements = min(problem.in_elements, strips.CPU_ELEMENTS + 3 * problem.width * problem.inputs)
    copies: float = _TRANSPOSED_COPIES * problem.upsample
    if not devices.cpu_has_arithmetic(problem.dtype):
        copies = max(9, 16 * problem.upsample * problem.outputs / problem.inputs)
    return (
        _weight_scratch_bytes(shape, problem.upsample) + copies * elements * problem.dtype.itemsize
    )


def _weight_scratch_bytes(shape: torch.Size, upsample: bool) -> int:
    """oneDNN lays the weight out anew in every call, with its channels in blocks of 16."""
    outputs, inputs, down, across = shape
    taps = 16 if upsample else down * across
    weight_bytes = 4 * taps * (outputs + -outputs % 16) * (inputs + -inputs % 16)
    return weight_bytes + 9 * 4 * _UNFOLDED_ELEMENTS + _THREAD_BYTES * torch.get_num_threads()


def _slack(device: torch.device) -> float:
    return _CPU_SLACK if device.type == "cpu" else _GPU_SLACK


def _fixed_bytes(device: torch.device) -> int:
    return _GPU_FIXED_BYTES if device.type == "cuda" else 0
