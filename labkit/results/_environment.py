"""All that could explain why the same case took another time on another day."""

import os
import platform
import subprocess
import sys
from typing import Any

import torch

from labkit import _device
from labkit.results._rows import SCHEDULED
from labkit.timing._card import open_card

_PACKAGES = ("labkit", "torch", "triton", "numpy", "diffusers")  # those that the run imported


def describe(device: torch.device) -> dict[str, Any]:
    gpu = device.type == "cuda"
    versions = {
        "python": platform.python_version(),
        **{name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES},
        "cuda": gpu and torch.version.cuda,
        "rocm": gpu and torch.version.hip,
        "cudnn": gpu and torch.backends.cudnn.version(),
    }
    scheduled = os.environ.get(SCHEDULED)
    return {
        "device": _device.name(device),
        "device_type": device.type,
        "driver": open_card(device).driver(),
        "system": platform.platform(),
        "threads": torch.get_num_threads(),
        "versions": {name: str(version) for name, version in versions.items() if version},
        **commit(),
        **({"scheduled": scheduled} if scheduled else {}),
    }


def commit() -> dict[str, Any]:
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return {
        "commit": _git("rev-parse", "HEAD"),
        "dirty": None if changes is None else bool(changes),
    }


def _git(*arguments: str) -> str | None:
    """About the repository around the working directory, if there is one."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            capture_output=True,
            check=True,
            timeout=10,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
