"""How much an op takes on at once, where it needs temporaries."""

import torch

# 8 MiB in fp32. malloc reuses blocks of this size; larger ones it maps anew each time, and a page
# fault for every 4 KiB costs more than most ops' own work. It also keeps temporaries small beside
# the planned buffers.
CPU_ELEMENTS = 2**21
_GPU_ELEMENTS = 2**25  # enough to outlast a launch several times


def elements(device: torch.device) -> int:
    return _GPU_ELEMENTS if device.type == "cuda" else CPU_ELEMENTS
