"""What PyTorch reserves for Wan 2.1 at 1280×720, by the clip's length and the budget. On a GPU.

python benchmarks/stream.py
"""

import gc
import time

import torch
from torch import nn

import labkit
from labkit import devices, units
from labkit.vae.files.models import seeded_family

device = devices.resolve("cuda")
vae = nn.Module.to(seeded_family("Wan 2.1"), device, torch.bfloat16)
long = torch.randn(1, 16, 203, 90, 160, device=device, dtype=torch.bfloat16)
expected = labkit.Decoder(vae)(long[:, :, :21])


def study(budget: str | None, frames: int, *, streams: bool) -> str:
    # Weights carved from an earlier decode's block would pin it, and this one would find it free.
    gc.collect()
    torch.cuda.empty_cache()
    clip = torch.empty_like(expected)
    decoder, latent = labkit.Decoder(vae, memory_budget=budget), long[:, :, : 1 + frames // 4]
    decoder(latent[:, :, :2, :1, :1])  # packs the weights
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    idle_bytes = before_bytes - torch.cuda.memory_allocated()
    for _ in range(1 if frames > 81 else 2):  # the first may compile
        torch.cuda.empty_cache()
        done, start_s = 0, time.perf_counter()
        for piece in decoder.stream(latent) if streams else [decoder(latent)]:
            kept = clip[:, :, done : done + piece.shape[2]]
            kept.copy_(piece[:, :, : kept.shape[2]])
            done += piece.shape[2]
        time_s = time.perf_counter() - start_s
        del piece
    peak_bytes = torch.cuda.max_memory_reserved() - before_bytes - clip.nbytes * (not streams)
    error = ((clip - expected).float().norm() / expected.float().norm()).item()
    return (
        f"{'stream' if streams else 'call'} of {done} frames in {budget or 'any memory'}: "
        f"{units.seconds(time_s)}, {peak_bytes / 2**30:.3f} GiB reserved "
        f"({idle_bytes / 2**20:.0f} MiB were idle before), "
        f"tile {decoder.stats()['plan']['tile']}, {error:.2g} from the whole decode"
    )


print(devices.name(device))
print(study(None, 81, streams=False))
print(study("7GiB", 81, streams=True))
print(study("7GiB", 809, streams=True))
print(study("2GiB", 81, streams=False))
print(study("2GiB", 81, streams=True))
