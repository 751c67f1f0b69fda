"""A 1024×1024 SD decode over and over, with no rest: a GPU then runs at its power limit."""

import statistics
import time

import torch

import labkit
from labkit import devices, units
from labkit.vae.files.models import seeded_vae

TIME_S = 4.0

device = devices.resolve(None)
dtype = devices.DTYPES[devices.fast_dtype(device)]
vae = torch.nn.Module.to(seeded_vae(), device, dtype).requires_grad_(False)
latent = torch.randn(1, 4, 128, 128, device=device, dtype=dtype)
variants = {"diffusers": lambda z: vae.decode(z).sample, "labkit": labkit.Decoder(vae)}
expected = variants["diffusers"](latent).float()
print(devices.name(device))
for name, decode in 2 * list(variants.items()):
    difference = ((decode(latent) - expected).norm() / expected.norm()).item()
    times_s = []
    while sum(times_s) < TIME_S:
        start_s = time.perf_counter()
        decode(latent)
        devices.synchronize(device)
        times_s.append(time.perf_counter() - start_s)
    steady = units.seconds(statistics.median(times_s[len(times_s) // 2 :]))
    print(f"{name}: {steady} in the second half of {len(times_s)} calls, {difference:.2g} off")
