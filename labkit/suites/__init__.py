"""The studies that come with labkit. Each function builds a Suite that fits the device."""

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
