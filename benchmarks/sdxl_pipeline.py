"""The end of an fp16 SDXL pipeline, back to back: cast the VAE to fp32, decode, and cast it back.

    python benchmarks/sdxl_pipeline.py [VAE]

VAE is a file, a folder or a hub id. Without one, the weights are seeded.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable

import diffusers
import torch

import labkit
from labkit import devices, units
from labkit.vae.files.models import load_vae, seeded_vae

TIME_S, WARM_UP_CALLS = 1.5, 3

diffusers.logging.set_verbosity_error()  # it logs a warning at every cast
torch.set_grad_enabled(False)
device = devices.resolve(None)
side = 128 if device.type == "cuda" else 4
stock = (load_vae(sys.argv[1]) if sys.argv[1:] else seeded_vae()).to(device, torch.float16)
accelerated, wrapped = copy.deepcopy(stock), copy.deepcopy(stock)
handle, decoder = labkit.accelerate(accelerated), labkit.Decoder(wrapped)
variants = {
    "diffusers": (stock, lambda z: stock.decode(z).sample, None),
    "accelerate": (accelerated, lambda z: accelerated.decode(z).sample, handle),
    "Decoder": (wrapped, decoder, decoder),
}
latent = torch.randn(1, stock.config.latent_channels, side, side).to(device, torch.float16)


def finish(vae: torch.nn.Module, decode: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    vae.to(dtype=torch.float32)
    image = decode(latent.float() / vae.config.scaling_factor)
    vae.to(dtype=torch.float16)
    devices.synchronize(device)
    return image


with devices.fp32_as(device, "ieee"):
    exact = finish(*variants["diffusers"][:2])
print(f"{devices.name(device)}, {exact.shape[3]}×{exact.shape[2]}, errors against true fp32")
medians_s, errors = {}, {}
for name, (vae, decode, counter) in variants.items():
    for _ in range(WARM_UP_CALLS):
        finish(vae, decode)
    times_s = []
    while sum(times_s) < TIME_S:
        start_s = time.perf_counter()
        image = finish(vae, decode)
        times_s.append(time.perf_counter() - start_s)
    medians_s[name] = statistics.median(times_s[len(times_s) // 2 :])
    errors[name] = ((image - exact).norm() / exact.norm()).item()
    line = f"{name}: {units.seconds(medians_s[name])}, error {errors[name]:.2g}"
    if counter is None:
        print(line)
        continue
    stats = counter.stats()
    packs = round(stats["calls"] * (1 - stats["caches"]["weights"]))
    print(
        f"{line}, {medians_s['diffusers'] / medians_s[name]:.2f}× diffusers; "
        f"{stats['calls']} calls packed {packs} times, with {stats['retries']['overflow']} retries"
    )
    if stats["fallback"] or not errors[name] <= max(2 * errors["diffusers"], 1e-4):
        sys.exit(f"{name} fell back or is too far off: {stats['fallback'] or errors[name]}")
