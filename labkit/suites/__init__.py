"""The studies that come with labkit. Each function builds a Suite that fits the device."""

from labkit.suites._conv import conv
from labkit.suites._decode import decode
from labkit.suites._matmul import matmul
from labkit.suites._memory import memory
from labkit.suites._techniques import techniques
from labkit.suites._tiling import tiling

__all__ = ["conv", "decode", "matmul", "memory", "techniques", "tiling"]
