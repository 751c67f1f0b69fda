"""Locks between processes. The kernel frees a holder's lock however it ends."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from labkit.errors import InputError
from labkit.reports.schedule import digest

# Not $TMPDIR, which differs between users, and between cron and a shell.
_SHARED = "/tmp"
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def shared_path(name: str) -> Path:
    return Path(os.environ.get("LABKIT_LOCKS") or _SHARED, f"labkit-{name}.lock")


@contextlib.contextmanager
def held(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Says whether it got the lock, which is always if it waits."""
    handle = _opened(path)
    try:
        try:
            fcntl.flock(
                handle,
                (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB),
            )
            is_held = True
        except BlockingIOError:
            is_held = False
        yield is_held
    finally:
        os.close(handle)


@contextlib.contextmanager
def device(name: str | None, env: dict[str, str]) -> Iterator[dict[str, str]]:
    """Wait for it, and give the variables that show a process only that device.

    Only a report that names its GPU runs beside others. Any other may use them all, or the CPU.
    """
    if name is None or name == "cpu":
        with held(shared_path("machine")):
            yield {} if name is None else dict.fromkeys(_GPU_LISTS, "")
        return
    index = int(name.partition(":")[2] or 0)
    variable = next((each for each in reversed(_GPU_LISTS) if each in env), _GPU_LISTS[0])
    visible = env[variable].split(",") if variable in env else None
    if visible is not None and not "".join(visible[index : index + 1]).strip():
        raise InputError(f"there is no {name}: {variable} is {env[variable]!r}")
    gpu = str(index) if visible is None else visible[index].strip()
    with held(shared_path("machine"), shared=True), held(shared_path(f"gpu-{digest(gpu)}")):
        yield {variable: gpu}


def _opened(path: Path) -> int:
    """Read-only, which is enough to lock it, so that another user's file serves too."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            handle = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return os.open(path, flags)
        os.fchmod(handle, 0o644)
        return handle
    except OSError as error:
        raise InputError(f"cannot lock {path}: {error.strerror}") from None
