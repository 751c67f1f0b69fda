"""The settings that a suite's results are measured under, as each row records them."""

from typing import Any

import torch

from labkit import devices
from labkit.bench.definition import Definition
from labkit.bench.source.code_hash import code_hash


def settings_of(suite: Definition) -> dict[str, Any]:
    """All that is the same for every case. PyTorch's switches are read as they stand now."""
    device, check = suite._device, suite._check
    settings = {
        "cache": suite._settings.cache,
        "filler": suite._settings.filler,
        "backward": suite._backward,
        "check": "function" if callable(check) else "on" if check else "off",
        "grad mode": torch.is_grad_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "tf32 matmul": devices.rounds_fp32(device, "matmul"),
        "tf32 conv": devices.rounds_fp32(device, "conv"),
        "inputs code": code_hash(suite.inputs),
        "reference code": code_hash(suite._reference),
        "tolerance code": code_hash(suite._tolerance),
        "check code": code_hash(check),
    }
    if device.type == "cuda":
        settings |= {"metric": suite._metric, "cudnn.benchmark": torch.backends.cudnn.benchmark}
        settings["LABKIT_KERNELS"] = devices.allowed_kernels()
    if device.type != "cuda" or suite._metric == "wall":
        settings["threads"] = torch.get_num_threads()
    return settings
