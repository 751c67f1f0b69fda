"""The decoder's first call in a new process with no compiled kernels, and then at further sizes.

python benchmarks/first_call.py
"""

import os
import tempfile
import time

import torch

import labkit
from labkit import devices, units
from labkit.vae.files.models import seeded_vae

with tempfile.TemporaryDirectory() as empty:
    os.environ["TRITON_CACHE_DIR"] = empty
    device = devices.resolve(None)
    dtype = devices.DTYPES[devices.fast_dtype(device)]
    decoder = labkit.Decoder(torch.nn.Module.to(seeded_vae(), device, dtype))
    print(devices.name(device))
    for width, height in [(1024, 1024), (512, 512), (1216, 832), (2048, 2048), (1000, 1336)]:
        latent = torch.randn(1, 4, height // 8, width // 8, device=device, dtype=dtype)
        calls = []
        for _ in range(3):
            devices.synchronize(device)
            start_s = time.perf_counter()
            decoder(latent)
            devices.synchronize(device)
            calls.append(units.seconds(time.perf_counter() - start_s))
        print(f"{width}×{height}, calls 1 to 3: {', '.join(calls)}")
