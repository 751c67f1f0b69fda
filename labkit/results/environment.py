"""All that could explain why the same case took another time on another day."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from labkit import devices
from labkit.results.result_rows import SCHEDULED
from labkit.timing.gpu.card import open_card

_PACKAGES = ("labkit", "torch", "triton", "numpy", "diffusers")  # those that the run imported


def describe(device: torch.device, folder: Path | None) -> dict[str, Any]:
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
        "device": devices.name(device),
        "device_type": device.type,
        "driver": open_card(device).driver(),
        "system": platform.platform(),
        "threads": torch.get_num_threads(),
        "versions": {name: str(version) for name, version in versions.items() if version},
        **commit(folder),
        **({"scheduled": scheduled} if scheduled else {}),
    }


def commit(folder: Path | None) -> dict[str, Any]:
    """Of the repository around `folder`, or else around the working directory, if there is one."""
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return {
        "commit": _git(folder, "rev-parse", "HEAD"),
        "dirty": None if changes is None else bool(changes),
    }


def _git(folder: Path | None, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            capture_output=True,
            check=True,
            timeout=10,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
