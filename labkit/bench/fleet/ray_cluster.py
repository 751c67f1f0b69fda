"""A connection to a Ray cluster, or a private one on this machine."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from labkit.errors import InputError, one_line

LOCAL = "local"
_CONNECT_TIMEOUT_S = 10
_NOT_SENT = ["*.sqlite", "*.sqlite-journal", ".git", ".venv", "__pycache__"]


@contextlib.contextmanager
def connected(address: str, folder: Path | None) -> Iterator[Any]:
    """Gives the module `ray`. `folder` becomes the workers' working directory."""
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR}
        if address == LOCAL:
            # Ray reads these when it is imported, and hands them to the processes that it starts.
            stack.enter_context(_environment(private_settings()))
            options["include_dashboard"] = False
        elif folder is not None:
            options["runtime_env"] = {"working_dir": str(folder), "excludes": _NOT_SENT}
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: in labkit's folder, pip install '.[ray]'") from None
        _check_reachable(address)
        try:
            if address == LOCAL:
                home = stack.enter_context(tempfile.TemporaryDirectory(prefix="labkit-"))
                with _environment(quiet_home(Path(home))):
                    ray.init(address, **options)
            else:
                ray.init(address, **options)
        except Exception as error:
            raise InputError(f"cannot use the Ray cluster {address}: {one_line(error)}") from error
        finally:
            stack.callback(ray.shutdown)
        yield ray


def private_settings() -> dict[str, str]:
    """Ray runs whatever it is sent. So: on loopback, with a token, and reporting to nobody."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this holds on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def quiet_home(folder: Path) -> dict[str, str]:
    """Even with usage statistics off, a head asks the clouds' metadata servers where it runs,
    unless its home folder has this file. `restore_home` gives a worker the real one back.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    real = {"LABKIT_HOME": os.path.expanduser("~"), "PYTHONUSERBASE": site.getuserbase()}
    return {"HOME": str(folder), **real}


def restore_home() -> None:
    if home := os.environ.pop("LABKIT_HOME", None):
        os.environ["HOME"] = home


def _check_reachable(address: str) -> None:
    """Ray would retry a mistyped address for minutes."""
    if address in (LOCAL, "auto"):
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--ray takes HOST:PORT, auto or local, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot reach the Ray cluster {address}: {reason}") from None


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
