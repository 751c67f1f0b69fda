"""Keep the process's resident memory near what its tensors need, where malloc is glibc's.

It keeps freed blocks of up to 32 MiB, and cannot reuse them once small lasting ones lie between.
A run of tensors of many sizes leaves it holding several times what is live.
"""

import ctypes
import functools
import sys
from collections.abc import Callable

import psutil

_EARLY = 0.9  # memory grows between two looks


def tidier(allowed_bytes: float) -> Callable[[], None]:
    """To call often. Once the process has grown by so much, malloc gives back what is free."""
    if _malloc_trim() is None:
        return lambda: None
    trim()
    process = psutil.Process()
    most_bytes = process.memory_info().rss + _EARLY * allowed_bytes

    def tidy() -> None:
        if process.memory_info().rss > most_bytes:  # not always: each page then costs a fault
            trim()

    return tidy


def trim() -> None:
    """Have malloc give back what is free. Only glibc's can."""
    if (malloc_trim := _malloc_trim()) is not None:
        malloc_trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
