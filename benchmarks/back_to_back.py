"""Decodes and encodes over and over, with no rest: a GPU then runs at its power limit.

python benchmarks/back_to_back.py [WORK ...] [--kernels "auto portable torch"] [--sd PATH_OR_HUB_ID]

Errors are against diffusers in true fp32; for a clip, of its first five frames. Memory is the peak
that the calls add to the VAE, with the result and every copy of the weights.
"""

import argparse
import copy
import functools
import gc
import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import labkit
from labkit import devices, units
from labkit.suites.vae import image_models, video_models
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.files.models import load_vae, seeded_vae

WORKS = {  # the VAE, the direction, and the picture's height, width and frames
    "sd": ("SD", DECODE, 1024, 1024, 1),
    "sd-2048": ("SD", DECODE, 2048, 2048, 1),
    "sd-encode": ("SD", ENCODE, 1024, 1024, 1),
    "qwen": ("Qwen-Image", DECODE, 1024, 1024, 1),
    "qwen-encode": ("Qwen-Image", ENCODE, 1024, 1024, 1),
    "wan2.1": ("Wan 2.1", DECODE, 480, 832, 81),
    "wan2.1-encode": ("Wan 2.1", ENCODE, 480, 832, 81),
    "wan2.2": ("Wan 2.2", DECODE, 704, 1280, 61),
    "wan2.2-encode": ("Wan 2.2", ENCODE, 704, 1280, 61),
}
LEAST_CALLS = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("works", nargs="*", help=" ".join(WORKS))
parser.add_argument("--kernels", default="auto", help="values of LABKIT_KERNELS")
parser.add_argument("--sd", help="published weights, in place of seeded ones")
parser.add_argument("--seconds", type=float, default=3.0, help="for each variant")
options = parser.parse_args()
device = torch.device("cuda", torch.cuda.current_device())
dtype = devices.DTYPES[devices.fast_dtype(device)]


def measured(
    call: Callable[[Tensor], Tensor], x: Tensor, exact: Tensor
) -> tuple[float, float, int]:
    """The median time of the later calls, the error, and the peak memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes, times_s = torch.cuda.memory_allocated(), []
    start = call(x)[:, :, : exact.shape[2]]
    error = ((start - exact).norm() / exact.norm()).item()
    del start
    while sum(times_s) < options.seconds or len(times_s) < LEAST_CALLS:
        start_s = time.perf_counter()
        call(x)
        devices.synchronize(device)
        times_s.append(time.perf_counter() - start_s)
    peak_bytes = torch.cuda.max_memory_allocated() - before_bytes
    return statistics.median(times_s[len(times_s) // 3 :]), error, peak_bytes


@torch.no_grad()
def compare(work: str) -> None:
    name, direction, height, width, frames = WORKS[work]
    torch.manual_seed(0)
    if name == "SD" and options.sd:
        vae = load_vae(options.sd)
    else:
        with device:
            vae = seeded_vae() if name == "SD" else video_models.seeded(name, direction)
    model = image_models.Model(vae, device, direction)
    x = model.random_input(1, height, width, frames).to(dtype)
    exact = model.reference(x[:, :, : 2 if direction == DECODE else 5] if frames > 1 else x)
    vae = torch.nn.Module.to(copy.deepcopy(model.fp32), dtype)
    results = {"diffusers": measured(functools.partial(model.call, vae), x, exact)}
    if hasattr(vae, "clear_cache"):
        vae.clear_cache()
    for kernels in options.kernels.split():
        os.environ["LABKIT_KERNELS"] = kernels
        coder = (labkit.Decoder if direction == DECODE else labkit.Encoder)(vae)
        results[kernels] = measured(functools.partial(image_models.by_engine, coder), x, exact)
        del coder
    for variant, (time_s, error, peak_bytes) in results.items():
        speed_up = results["diffusers"][0] / time_s
        figures = f"{units.seconds(time_s)}, {speed_up:.2f}×, error {error:.3g}"
        print(f"{work}, {variant}: {figures}, {units.size(peak_bytes)}", flush=True)


if unknown := set(options.works) - WORKS.keys():
    parser.error(f"{unknown.pop()} is not one of {', '.join(WORKS)}")
print(devices.name(device))
for each in options.works or WORKS:
    compare(each)
