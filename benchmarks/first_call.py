"""The decoder's first call in a new process with no compiled kernels, and then at further sizes.

python benchmarks/first_call.py ["Wan 2.1" | "Wan 2.2"]
"""

import os
import sys
import tempfile
import time

import torch

import labkit
from labkit import devices, units
from labkit.vae.families.diffusers_vae import graph_of
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.sizes import input_size

IMAGES = [(1024, 1024, 1), (512, 512, 1), (1216, 832, 1), (2048, 2048, 1), (1000, 1336, 1)]
CLIPS = [(832, 480, 17), (1280, 704, 9), (640, 640, 13)]

with tempfile.TemporaryDirectory() as empty:
    os.environ["TRITON_CACHE_DIR"] = empty
    device = devices.resolve(None)
    dtype = devices.DTYPES[devices.fast_dtype(device)]
    with device:
        vae = seeded_family(sys.argv[1]) if sys.argv[1:] else seeded_vae()
    decoder, graph = labkit.Decoder(torch.nn.Module.to(vae, dtype)), graph_of(vae)
    print(devices.name(device))
    for width, height, frames in CLIPS if graph.has_time else IMAGES:
        size = input_size(graph, 1, height, width, frames)
        latent = torch.randn(size, device=device, dtype=dtype)
        calls = []
        for _ in range(3):
            devices.synchronize(device)
            start_s = time.perf_counter()
            decoder(latent)
            devices.synchronize(device)
            calls.append(units.seconds(time.perf_counter() - start_s))
        print(f"{width}×{height}×{frames}, calls 1 to 3: {', '.join(calls)}")
