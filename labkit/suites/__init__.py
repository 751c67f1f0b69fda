"""The benchmarks that come with labkit.

Each function builds a `Suite` whose default sizes and dtype suit the device. Call the suite's `run`
method, or open it in a `Lab`. From a terminal, `labkit run NAME` does the same.

Example:
    >>> table = labkit.suites.matmul(shapes="64x64x64", quick=True).run()
"""

from labkit.suites.convolution.conv import conv
from labkit.suites.interpolate_suite import interpolate
from labkit.suites.matmul_suite import matmul
from labkit.suites.memory_suite import memory
from labkit.suites.vae.chunks import chunks
from labkit.suites.vae.decode import decode
from labkit.suites.vae.encode import encode
from labkit.suites.vae.techniques import techniques
from labkit.suites.vae.tiling import tiling
from labkit.suites.vae.video import video

__all__ = [
    "chunks",
    "conv",
    "decode",
    "encode",
    "interpolate",
    "matmul",
    "memory",
    "techniques",
    "tiling",
    "video",
]
