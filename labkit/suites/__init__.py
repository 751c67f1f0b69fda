"""The studies that come with labkit. Each function builds a Suite that fits the device."""

from labkit.suites._chunks import chunks
from labkit.suites._conv import conv
from labkit.suites._decode import decode
from labkit.suites._interpolate import interpolate
from labkit.suites._matmul import matmul
from labkit.suites._memory import memory
from labkit.suites._techniques import techniques
from labkit.suites._tiling import tiling
from labkit.suites._video import video

__all__ = [
    "chunks",
    "conv",
    "decode",
    "interpolate",
    "matmul",
    "memory",
    "techniques",
    "tiling",
    "video",
]
