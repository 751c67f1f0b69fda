"""For `labkit run`: a Triton softmax whose block size is tuned for each shape, beside PyTorch's.

Without a GPU, TRITON_INTERPRET=1 runs it on tiny shapes. Those times mean nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit

if torch.cuda.is_available():
    device, shapes = "cuda", {"rows": [256, 4096], "width": [1024, 4096, 16384]}
    settings = {"block": [256, 1024, 4096, 16384], "num_warps": [4, 8]}
else:
    device, shapes = "cpu", {"rows": [2], "width": [24, 48, 96]}
    settings = {"block": [16, 64], "num_warps": [4]}


@triton.jit
def _softmax_kernel(x, y, width, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    """A program for each row. One pass finds its maximum and its sum, and a second one writes."""
    start = tl.program_id(0).to(tl.int64) * width
    largest = float("-inf")
    total = 0.0
    for left in range(0, width, BLOCK):
        at = left + tl.arange(0, BLOCK)
        values = tl.load(x + start + at, at < width, float("-inf")).to(tl.float32)
        larger = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))
        largest = larger
    for left in range(0, width, BLOCK):
        at = left + tl.arange(0, BLOCK)
        values = tl.load(x + start + at, at < width).to(tl.float32)
        tl.store(y + start + at, tl.exp(values - largest) / total, at < width)


def softmax(x: Tensor, block: int, num_warps: int) -> Tensor:
    y = torch.empty_like(x)
    _softmax_kernel[(len(x),)](x, y, x.shape[1], BLOCK=block, num_warps=num_warps)
    return y


def work(rows: int, width: int) -> tuple[int, int, torch.dtype]:
    """For each element: a maximum, a difference, an exponential, a sum and a quotient, in fp32."""
    return 5 * rows * width, 2 * rows * width * torch.float16.itemsize, torch.float32


suite = labkit.Suite(
    "tuned softmax",
    shapes,
    lambda rows, width: torch.randn(rows, width, dtype=torch.float16, device=device),
    {"PyTorch": lambda x: x.softmax(-1), "Triton": labkit.Variant(softmax, tune=settings)},
    work=work,
    note="Softmax over the rows of a random fp16 matrix. Triton's kernel is tuned for each shape.",
    device=device,
    max_time_s=0.5,
)
