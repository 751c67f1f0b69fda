"""SD decodes in small budgets against diffusers' blended tiles: `small_budgets.py [VAE]`.

VAE is a path or a hub id, and by default the weights are seeded. Calls come back to back. Errors
are against a whole decode in fp32, and memory is PyTorch's reserved peak without the image.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import labkit
from labkit import devices, units
from labkit.suites.vae.image_models import blended
from labkit.vae.files.models import load_vae, seeded_vae

BUDGETS_MIB = {1024: (768, 256), 2048: (768,)}
TILE = 512
TIME_S = 0.8
ROUNDING = 1.1  # times the error of a whole decode, since both are random


def steady_s(decode: Callable[[Tensor], Tensor], latent: Tensor) -> float:
    times_s: list[float] = []
    while sum(times_s) < TIME_S:
        start_s = time.perf_counter()
        decode(latent)
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[len(times_s) // 2 :])


def error(image: Tensor, exact: Tensor) -> float:
    return ((image - exact).norm() / exact.norm()).item()


def reserved_peak_bytes(decoder: labkit.Decoder, latent: Tensor) -> int:
    """Of the calls that capture any graph, and replay it."""
    decoder(latent)  # packs the weights
    gc.collect()
    decoder._runner.trim()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    image_bytes = max(decoder(torch.randn_like(latent)).nbytes for _ in range(3))
    return torch.cuda.max_memory_reserved() - before_bytes - image_bytes


def measure(vae: nn.Module, side: int) -> bool:
    """Whether every budget held, and gave the whole decode's pixels."""
    size = 1, vae.config.latent_channels, side // 8, side // 8
    latent = torch.randn(size, device=vae.device, dtype=vae.dtype)
    with devices.without_triton():  # so that the reference shares no kernel with the rest
        exact = labkit.Decoder(vae, "tf32", graphs=False)(latent).float()
    whole_error = error(labkit.Decoder(vae, graphs=False)(latent), exact)
    tiles_error = error(blended(vae, latent, TILE, 8), exact)
    tiles_s = steady_s(lambda z: blended(vae, z, TILE, 8), latent)
    print(f"{side}×{side}, whole: error {whole_error:.4f}")
    print(f"  blended tiles of {TILE}: {units.seconds(tiles_s)}, error {tiles_error:.4f}")
    is_right = True
    for budget_mib in BUDGETS_MIB[side]:
        decoder = labkit.Decoder(vae, memory_budget=budget_mib * 2**20)
        peak_bytes = reserved_peak_bytes(decoder, latent)
        time_s, own_error = steady_s(decoder, latent), error(decoder(latent), exact)
        stats = decoder.stats()
        holds = peak_bytes <= budget_mib * 2**20 and stats["fallback"] is None
        is_right &= (is_ok := holds and own_error <= ROUNDING * whole_error)
        print(
            f"  labkit in {budget_mib} MiB: {units.seconds(time_s)}, {tiles_s / time_s:.2f}×, "
            f"error {own_error:.4f}, reserved {peak_bytes / 2**20:.0f} MiB, "
            f"spilled {stats['plan']['spilled_bytes'] / 2**20:.0f} MiB{'' if is_ok else ': WRONG'}"
        )
        del decoder  # or its graph's memory would count as the next one's baseline
    return is_right


if __name__ == "__main__":
    device = devices.resolve(None)
    if device.type != "cuda":
        sys.exit("this needs a GPU; budget_peak.py measures a budget on a CPU")
    model = load_vae(sys.argv[1]) if sys.argv[1:] else seeded_vae()
    dtype = devices.fast_dtype(device)
    nn.Module.to(model, device, devices.DTYPES[dtype]).requires_grad_(False)
    torch.manual_seed(0)
    print(f"{devices.name(device)}, {dtype}")
    verdicts = [measure(model, side) for side in BUDGETS_MIB]
    sys.exit(0 if all(verdicts) else 1)
