"""The `matmul` suite: does it pay to store the right-hand matrix transposed, as nn.Linear does?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.suites import suite_options

_QUICK = "16x512x16 256x256x256"
_SHAPES = {
    "cpu": "16x512x16 64x64x64 256x256x256 1x2048x2048 512x512x512 1024x1024x1024",
    "cuda": "16x512x16 256x256x256 1024x1024x1024 16x4096x4096 2048x2048x2048 4096x4096x4096 "
    "8192x8192x8192",
}
_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 1e-2}


@reproducible
def matmul(
    *,
    shapes: suite_options.Shapes | None = None,
    dtype: str | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares `a @ b` with `F.linear`, which takes `b` transposed.

    Args:
        shapes: The sizes M×K×N, for an M×K matrix times a K×N matrix. Give text such as
            "16x512x16 1024x1024x1024", or a list of such strings or of tuples. None means sizes
            that suit the device.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the default sizes are small and each is timed briefly.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    like = {"m": 16, "k": 512, "n": 16, "dtype": suite_options.dtype_name(dtype, where)}
    default_shapes = _QUICK if quick else _SHAPES[where.type]

    def inputs(m: int, k: int, n: int, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
        # Never zeros: they draw less power, and so run at a higher clock than real data.
        a = torch.randn(m, k, device=where, dtype=suite_options.torch_dtype(dtype))
        b = torch.randn(k, n, device=where, dtype=a.dtype)
        return a, b, b.T.contiguous()

    return Suite(
        "matmul",
        suite_options.cases_from(default_shapes if shapes is None else shapes, like),
        inputs,
        {"matmul": lambda a, b, b_t: a @ b, "linear": lambda a, b, b_t: F.linear(a, b_t)},
        reference=lambda a, b, b_t: a.double() @ b.double(),
        tolerance=lambda dtype, **_: _TOLERANCES[dtype],
        work=_work,
        note="Random data, checked against float64. linear reads the right-hand matrix transposed.",
        device=where,
        max_time_s=suite_options.max_time_s(quick),
    )


def _work(m: int, k: int, n: int, dtype: str) -> Work:
    kind = suite_options.torch_dtype(dtype)
    return 2 * m * k * n, (m * k + k * n + m * n) * kind.itemsize, kind
