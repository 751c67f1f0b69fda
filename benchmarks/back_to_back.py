"""Decodes and encodes over and over, with no rest: a GPU then runs at its power limit.

python benchmarks/back_to_back.py [WORK ...] [--kernels "auto portable torch"] [--compile] [--sd ID]

Errors are against diffusers in true fp32; for a causal VAE, of the clip's first two latent frames.
Memory is the peak that the calls add to the VAE, with the result and every copy of the weights.
"""

import argparse
import functools
import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import labkit
from labkit import devices, units
from labkit.suites.vae import families, image_models
from labkit.vae.direction import DECODE, ENCODE, Direction
from labkit.vae.files.models import load_vae
from labkit.vae.graph.network import INPUT

Call = Callable[[Tensor], Tensor]


class Work(NamedTuple):
    family: str
    direction: Direction = DECODE
    size: families.Size | None = None  # if not the family's own
    budget: str | None = None  # for one more variant
    tile: int | None = None  # of diffusers' blended tiles, for another


DECODES = {
    "sd": Work("SD"),
    "qwen": Work("Qwen-Image"),
    "qwen2.1": Work("Qwen-Image 2.1", budget="1GiB"),
    "dc-ae": Work("DC-AE"),
    "taesd": Work("TAESD"),
    "wan2.1": Work("Wan 2.1"),
    "wan2.2": Work("Wan 2.2"),
    "ltx": Work("LTX-Video", budget="3GiB"),
    "ltx2": Work("LTX-2", budget="3GiB"),
    "hunyuan1.5": Work("HunyuanVideo 1.5", budget="6GiB", tile=256),
}
WORKS = {
    **DECODES,
    "sd-2048": Work("SD", size=(2048, 2048, 1)),
    **{f"{name}-encode": Work(work.family, ENCODE) for name, work in DECODES.items()},
}
LEAST_CALLS = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("works", nargs="*", help=" ".join(WORKS))
parser.add_argument("--kernels", default="auto", help="values of LABKIT_KERNELS")
parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes")
parser.add_argument("--sd", help="published weights, in place of seeded ones")
parser.add_argument("--seconds", type=float, default=3.0, help="for each variant")
options = parser.parse_args()
device = torch.device("cuda", torch.cuda.current_device())
dtype = devices.DTYPES[devices.fast_dtype(device)]
torch.set_grad_enabled(False)


def measured(call: Call, x: Tensor, exact: Tensor) -> tuple[float, float, int]:
    """The median time of the later calls, the error, and the peak memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes, times_s = torch.cuda.memory_allocated(), []
    start = call(x)[:, :, : exact.shape[2]]
    peak_bytes = torch.cuda.max_memory_allocated()  # before the error takes memory of its own
    error = ((start - exact).norm() / exact.norm()).item()
    del start
    torch.cuda.reset_peak_memory_stats()
    while sum(times_s) < options.seconds or len(times_s) < LEAST_CALLS:
        start_s = time.perf_counter()
        call(x)
        devices.synchronize(device)
        times_s.append(time.perf_counter() - start_s)
    peak_bytes = max(peak_bytes, torch.cuda.max_memory_allocated()) - before_bytes
    return statistics.median(times_s[len(times_s) // 3 :]), error, peak_bytes


def prepared(work: Work) -> tuple[image_models.Model, Tensor, Tensor]:
    """With an input, and the exact result or its beginning."""
    torch.manual_seed(0)
    if work.family == "SD" and options.sd:
        vae = load_vae(options.sd)
    else:
        with device:
            vae = families.seeded(work.family, work.direction)
    model = image_models.Model(vae, device, work.direction)
    width, height, frames = work.size or families.FAMILIES[work.family].gpu_size
    x = model.random_input(1, height, width, frames).to(dtype)
    is_causal = frames > 1 and not model.graph.lag
    exact = model.reference(x[:, :, : model.graph.frames(INPUT, 2)] if is_causal else x)
    if options.compile:
        model.compiled(dtype)(x)
    return model, x, exact


def compare(name: str, model: image_models.Model, x: Tensor, exact: Tensor) -> None:
    work, vae = WORKS[name], model.cast(dtype)
    results = {"diffusers": measured(functools.partial(model.call, vae), x, exact)}
    if hasattr(vae, "clear_cache"):
        vae.clear_cache()
    if work.tile:
        scale = families.FAMILIES[work.family].side
        blended = functools.partial(image_models.blended, vae, tile=work.tile, scale=scale)
        results["diffusers' tiles"] = measured(blended, x, exact)
    if options.compile:
        results["torch.compile"] = measured(model.compiled(dtype), x, exact)
    kind = labkit.Decoder if work.direction == DECODE else labkit.Encoder
    for kernels in options.kernels.split():
        os.environ["LABKIT_KERNELS"] = kernels
        for budget in dict.fromkeys([None, work.budget]):
            call = functools.partial(image_models.by_engine, kind(vae, memory_budget=budget))
            results[f"{kernels} in {budget}" if budget else kernels] = measured(call, x, exact)
            del call
    for variant, (time_s, error, peak_bytes) in results.items():
        speed_up = results["diffusers"][0] / time_s
        figures = f"{units.seconds(time_s)}, {speed_up:.2f}×, error {error:.3g}"
        print(f"{name}, {variant}: {figures}, {units.size(peak_bytes)}", flush=True)


if __name__ == "__main__":
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(WORKS)}")
    print(devices.name(device))
    for each in options.works or WORKS:
        compare(each, *prepared(WORKS[each]))
