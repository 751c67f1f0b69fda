"""Running PyTorch's profiler without its chatter."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def without_logging(profiler: Any) -> Iterator[None]:
    """Kineto logs every start and stop, straight to the file descriptor."""
    with _muted_stderr():
        profiler.__enter__()
    try:
        yield
    finally:
        with _muted_stderr():
            profiler.__exit__(None, None, None)


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
