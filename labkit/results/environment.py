"""All that could explain why the same case took another time on another day."""

import functools
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from labkit import devices, git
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
        **revision(folder),
        **({"scheduled": scheduled} if scheduled else {}),
    }


def commit(folder: Path | None) -> dict[str, Any]:
    """Of the repository around `folder`, or else around the working directory, if there is one."""
    changes = git.ask(folder, "status", "--porcelain", "--untracked-files=no")
    return {
        "commit": git.ask(folder, "rev-parse", "HEAD"),
        "dirty": None if changes is None else bool(changes),
    }


def revision(folder: Path | None) -> dict[str, Any]:
    """The commit, and where it stands among the others, for a history that is read elsewhere."""
    found = commit(folder)
    key = found["commit"] and _ancestry(folder, found["commit"])
    return found | ({"ancestry": list(key)} if key else {})


@functools.cache  # it walks the whole history
def _ancestry(folder: Path | None, commit: str) -> tuple[int, int] | None:
    return git.ancestry(folder, [commit]).get(commit)
