"""The one thread on which all pools prefetch heaps and give idle ones back."""

import atexit
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from labkit import fork

_SWEEP_S = 1.0


class _Worker:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self.jobs = queue.SimpleQueue()
        self.sweeps: set[weakref.WeakMethod[Callable[[], None]]] = set()
        self._started = threading.Lock()

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            thread = threading.Thread(target=self._work, name="labkit-pool", daemon=True)
            thread.start()
            atexit.register(self._stop, thread)

    def _stop(self, thread: threading.Thread) -> None:
        # A daemon that is killed inside torch's C++ aborts the process.
        self.jobs.put(None)
        thread.join()

    def _work(self) -> None:
        sweep_s = time.monotonic() + _SWEEP_S
        while self._run_next(max(0, sweep_s - time.monotonic())):
            if time.monotonic() >= sweep_s:
                self._sweep()
                sweep_s = time.monotonic() + _SWEEP_S

    def _run_next(self, timeout_s: float) -> bool:
        with contextlib.suppress(queue.Empty):
            if (job := self.jobs.get(timeout=timeout_s)) is None:
                return False
            future, fn = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn())
                except Exception as error:
                    future.set_exception(error.with_traceback(None))
        return True

    def _sweep(self) -> None:
        for reference in self.sweeps.copy():
            if (sweep := reference()) is None:
                self.sweeps.discard(reference)
            else:
                sweep()


_worker = fork.in_child(_Worker(), _Worker.__init__)


def submit(fn: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    _worker.jobs.put((future, fn))
    _worker.start()
    return future


def every_second(method: Callable[[], None]) -> None:
    """For as long as its object lives. It must not block."""
    _worker.sweeps.add(weakref.WeakMethod(method))
    _worker.start()
