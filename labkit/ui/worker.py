"""The one thread on which every Lab measures and draws, so that the two never overlap."""

import logging
import queue
import threading
import time
from collections.abc import Callable

import torch

from labkit.timing.cpu_probe import release_thread_pool
from labkit.timing.timer import QUIET

# The browser draws after the kernel has moved on, and often on the same cores and the same GPU.
_BROWSER_S = 0.4

_jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_started = threading.Lock()


def submit(job: Callable[[], None]) -> None:
    """Run `job` after those before it, and never during a measurement that a cell has started."""
    # torch keeps both by thread, and a button should measure what a cell would.
    threads, grad = torch.get_num_threads(), torch.is_grad_enabled()

    def as_in_the_caller() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.set_grad_enabled(grad):
            job()

    release_thread_pool()
    _jobs.put(as_in_the_caller)
    if _started.acquire(blocking=False):
        # A daemon, so that a long run cannot hold up the kernel's shutdown.
        threading.Thread(target=_work, name="labkit", daemon=True).start()


def let_browser_draw() -> None:
    time.sleep(_BROWSER_S)


def _work() -> None:
    while True:
        job = _jobs.get()
        try:
            with QUIET:
                job()
                release_thread_pool()
        except BaseException:  # jobs show their own errors; the thread must outlive any other
            logging.getLogger("labkit").exception("a Lab job failed")
        del job  # it holds its Lab, and so that suite's tensors
