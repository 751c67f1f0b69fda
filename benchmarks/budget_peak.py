"""What the system says that a budgeted SD decode takes: `budget_peak.py SIDE BUDGET`.

On a GPU that is PyTorch's reserved peak. On a CPU it is the peak of resident memory (Linux).
"""

import re
import sys
import time
from pathlib import Path

import torch
from torch import nn

import labkit
from labkit import devices, units
from labkit.memory import resident
from labkit.vae.files.models import seeded_vae


def status_bytes(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


side, device = int(sys.argv[1]), devices.resolve(None)
vae = nn.Module.to(seeded_vae(), device, devices.DTYPES[devices.fast_dtype(device)])
decoder = labkit.Decoder(vae, memory_budget=sys.argv[2])
latent = torch.randn(1, 4, side // 8, side // 8, device=device)
decoder(latent[:, :, :2, :2])  # packs the weights
if device.type == "cuda":
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
else:
    resident.trim()  # or the free pages that malloc holds would hide some of the growth
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before_bytes = status_bytes("VmRSS")
for _ in range(4):  # the third replays a graph, if the plan has one
    start_s = time.perf_counter()
    image_bytes = decoder(latent).nbytes
    time_s = time.perf_counter() - start_s
    peak_bytes = torch.cuda.max_memory_reserved() if latent.is_cuda else status_bytes("VmHWM")
    print(units.seconds(time_s), units.size(peak_bytes - before_bytes - image_bytes))
print(devices.name(device), decoder.stats()["plan"])
