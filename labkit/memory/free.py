"""How much memory is there for the taking."""

import contextlib
import math
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
# Folder, limit, usage, and the prefix of its statistics: version 2, then version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def shares_host_memory(device: torch.device) -> bool:
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    driver_bytes, total_bytes = torch.cuda.mem_get_info(device)
    used_bytes = torch.cuda.memory_allocated(device)
    if shares_host_memory(device):  # its driver knows neither of page cache nor of other programs
        driver_bytes = free_host_bytes()
    cached_bytes = torch.cuda.memory_reserved(device) - used_bytes
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return min(driver_bytes + cached_bytes, allowed_bytes - used_bytes)


def free_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, _free_in_container_bytes()))


def _free_in_container_bytes() -> float:
    """A container sees all of the machine's memory, and is killed for using more than its share."""
    for folder, limit, usage, prefix in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # "max" is no number: no limit
            limit_bytes, used_bytes = (
                int((_CGROUPS / folder / name).read_text()) for name in (limit, usage)
            )
            words = (_CGROUPS / folder / "memory.stat").read_text().split()
            names = f"{prefix}active_file", f"{prefix}inactive_file"  # page cache makes way
            cache_bytes = sum(int(words[words.index(name) + 1]) for name in names)
            return max(0, limit_bytes - used_bytes + cache_bytes)
    return math.inf
