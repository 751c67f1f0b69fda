"""Processes: those that do a job for labkit and must not outlive it, and how this one ends."""

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from labkit import notices

_PR_SET_PDEATHSIG = 1
_PARENT = "LABKIT_PARENT"


def start(module: str, *arguments: object, env: dict[str, str], **options: Any) -> subprocess.Popen:
    """Runs `module.main(*arguments)`, with the arguments as strings and this process's `sys.path`.

    In a session of its own: Ctrl-C is this process's to answer.
    """
    program = f"from labkit.processes import _run_child; _run_child({module!r})"
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, _PARENT: str(os.getpid()), **env},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


def _run_child(module: str) -> None:
    _die_with_parent()
    with notices.sent_to(notices.show):
        importlib.import_module(module).main(*sys.argv[1:])


def kill(process: subprocess.Popen) -> None:
    """With all that it started, such as a Jupyter kernel, which has a session of its own."""
    import psutil

    family = []
    if process.returncode is None:  # or its number may be another's by now
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """By default, being terminated would skip every `finally`."""
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def ending(status: int) -> str:
    """Such as "died of SIGSEGV"."""
    with contextlib.suppress(ValueError):
        return f"died of {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _die_with_parent() -> None:
    """Even a parent that is killed, while this process hangs in C and holds a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ.pop(_PARENT)):
        os._exit(1)
