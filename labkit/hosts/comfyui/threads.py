"""The threads that hash weights and copy frames while a node's own thread launches kernels."""

import functools
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 12  # so that no copy waits behind the weights' hash


@functools.cache
def helpers() -> ThreadPoolExecutor:
    """They last between calls, since starting them takes milliseconds from the launches."""
    return ThreadPoolExecutor(_MAX_THREADS, "labkit")
