"""How much an op takes on at once, where it needs temporaries."""

import torch
from torch import Tensor

# 8 MiB in fp32. malloc reuses blocks of this size; larger ones it maps anew each time, and a page
# fault for every 4 KiB costs more than most ops' own work. It also keeps temporaries small beside
# the planned buffers.
CPU_ELEMENTS = 2**21
_GPU_ELEMENTS = 2**25  # enough to outlast a launch several times


def elements(device: torch.device) -> int:
    return _GPU_ELEMENTS if device.type == "cuda" else CPU_ELEMENTS


def of_pixels(x: Tensor) -> tuple[Tensor, ...]:
    """Views of [batch, some pixels, channels]."""
    batch, _, _, channels = x.shape
    return x.view(batch, -1, channels).split(max(1, elements(x.device) // (batch * channels)), 1)
