"""The `techniques` suite: a decode whose every technique has a switch, for scorecards."""

import functools
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, switch
from labkit.ops.conv.database import Database
from labkit.suites import suite_options
from labkit.suites.vae import families, image_models, selection
from labkit.suites.vae.photograph import Photograph
from labkit.suites.vae.switches import SwitchedDecoder, Techniques
from labkit.vae import tuning
from labkit.vae.decoder import Decoder
from labkit.vae.direction import DECODE
from labkit.vae.files.models import seeded_family

_SIZES = {"cpu": "96x96", "cuda": "512x512 768x768 1024x1024"}
_QUICK_SIZES = {"cpu": "16x16", "cuda": "256x256"}
_BATCH = 2
_WORKLOAD_SIDES = {"cpu": (32, 48, 64), "cuda": (512, 768, 1024)}
_WORKLOAD_CALLS = 20


@reproducible
def techniques(
    *,
    sizes: suite_options.Shapes | None = None,
    checkpoint: image_models.Checkpoint = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build the suite that `Lab.scorecard` uses to measure each of the decoder's optimizations.

    It decodes a batch of two images with diffusers in fp32, with diffusers in bf16, and with
    labkit. The variant "labkit" has a keyword argument for each optimization, which a scorecard
    switches on and off.

    Args:
        sizes: Each image's width and height in pixels. Give text such as "512x512 768x768", or a
            list of such strings or of tuples. None means sizes that suit the device.
        checkpoint: An image VAE with your own weights, as a single file, a diffusers folder or a
            Hugging Face Hub id. None means SD with random weights on a GPU, and on a CPU the small
            demo VAE that comes with labkit.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the default sizes are small and each is timed briefly.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    model, vae, _, note = selection.studied(None, checkpoint, where)
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    like = {"width": 512, "height": 512, "vae": vae, "batch": _BATCH}
    wan_name = f"tiny {families.WAN}" if where.type == "cpu" else families.WAN
    wan = functools.cache(lambda: _wan(where))
    tuned: dict[torch.Size, str | None] = {}
    note += f" Any clip is of {wan_name} with seeded weights."
    if _lacks_bf16(where):
        note += " This CPU has no bf16 arithmetic."

    def inputs(
        width: int, height: int, vae: str, batch: int, frames: int = 1
    ) -> tuple[_CaseState, Tensor]:
        own = wan() if vae == "Wan" else model
        return _CaseState(own, tuned), own.random_input(batch, height, width, frames)

    @functools.cache
    def workload(**switches: bool) -> dict[str, Any]:
        decoder = _decoder(model.fp32, None, **switches)
        sides = _WORKLOAD_SIDES[where.type]
        for index in range(_WORKLOAD_CALLS):
            decoder(model.random_input(1, sides[index % 3], sides[index % 3]))
        return decoder.stats()

    def of_pool(figure: str, **switches: bool) -> float:
        pool = workload(**switches)["pool"]
        if not pool["requests"]:
            raise InputError("these decodes took nothing from the pool")
        return pool[figure]

    def psnr_db(**switches: bool) -> float:
        photograph = Photograph(checkpoint, where, quick=quick)
        decoder = _decoder(photograph.vae, None, **switches)
        return photograph.quality(decoder(photograph.latent)).psnr_db

    suite = Suite(
        "techniques",
        suite_options.cases_from(default_sizes if sizes is None else sizes, like),
        inputs,
        {
            "diffusers fp32": functools.partial(_diffusers, torch.float32, False),
            "diffusers bf16": functools.partial(_diffusers, torch.bfloat16, False),
            "labkit": _labkit,
        },
        reference=image_models.reference,
        tolerance=image_models.TOLERANCES["bf16"],
        metric="wall",
        note=note,
        device=where,
        max_time_s=suite_options.max_time_s(quick) / 2,
    )
    suite._figures = {
        "efficiency": functools.partial(of_pool, "efficiency"),
        "fragmentation": functools.partial(of_pool, "fragmentation"),
        "cache_hit_rate": lambda **switches: workload(**switches)["caches"]["hit_rate"],
        "psnr_db": psnr_db,
    }
    return suite


def _wan(device: torch.device) -> image_models.Model:
    """Tiny on a CPU, where diffusers' 3-D convolutions may take 25 times as long in bf16."""
    if device.type == "cpu":
        return image_models.Model(seeded_family(families.WAN, base_dim=8, num_res_blocks=1), device)
    return image_models.Model(families.seeded(families.WAN, DECODE), device)


class _CaseState:
    def __init__(self, model: image_models.Model, tuned: dict[torch.Size, str | None]) -> None:
        self.model = model
        self.tuned = tuned  # by the latent's size. It outlasts this state, which each check makes
        self.decoders: dict[tuple[bool, Techniques], Decoder] = {}


@torch.no_grad()
def _diffusers(
    dtype: torch.dtype, channels_last: bool, state: _CaseState, latent: Tensor
) -> Tensor:
    if channels_last:
        return (
            state.model.channels_last(dtype)
            .decode(image_models.channels_last(latent.to(dtype)))
            .sample
        )
    return state.model.cast(dtype).decode(latent.to(dtype)).sample


def _labkit(
    state: _CaseState,
    latent: Tensor,
    *,
    layout: bool = True,
    precision: bool = True,
    engine: bool = True,
    pooling: bool = True,
    tiles: bool = True,
    caches: bool = True,
    batching: bool = True,
    chunks: bool = True,
    fusion: bool = True,
    solvers: bool = True,
    video_solvers: bool | None = None,
) -> Tensor:
    """Without `engine`, or for a clip without `chunks`, it is diffusers, which has only `layout`
    and `precision`. By default, `video_solvers` follows `solvers`.
    """
    if not engine or (state.model.graph.links_frames and not chunks):
        return _diffusers(torch.bfloat16 if precision else torch.float32, layout, state, latent)
    video_solvers = solvers if video_solvers is None else video_solvers
    on = Techniques(pooling, tiles, caches, batching, fusion, solvers, video_solvers)
    if (precision, on) not in state.decoders:
        vae = state.model.fp32
        if tiles and latent.shape not in state.tuned:
            state.tuned[latent.shape] = _fastest_plan(vae, latent)
        tuned = state.tuned.get(latent.shape)
        state.decoders[precision, on] = _decoder(vae, tuned, precision=precision, **on._asdict())
    return image_models.by_engine(state.decoders[precision, on], latent)


def _decoder(vae: torch.nn.Module, tuned: str | None = None, **switches: bool) -> Decoder:
    if not switches.get("engine", True):
        raise InputError("this figure needs the technique engine")
    on = Techniques(*(switches.get(name, True) for name in Techniques._fields))
    # Not "auto", which may give an fp32 VAE the half-precision kernels.
    wide = "tf32" if devices.rounds_fp32(next(vae.parameters()).device, "conv") else "fp32"
    return SwitchedDecoder(vae, "bf16" if switches.get("precision", True) else wide, on, tuned)


def _fastest_plan(vae: torch.nn.Module, latent: Tensor) -> str | None:
    """In the finished engine. Tuning every variant would take longer than timing them all."""
    engine = _decoder(vae)._current(latent)[1]
    if not engine.identity.takes_clips:
        latent = engine.sample_of(latent)  # Qwen-Image 2.1's has an axis of frames
    with torch.no_grad(), engine.switched():
        plans = tuning.tune_plan(engine, latent, Database(None), "find", progress=False)
    return next((str(plan["plan"]) for plan in plans if plan["chosen"]), None)


def _lacks_bf16(device: torch.device) -> bool:
    return device.type == "cpu" and not devices.cpu_has_arithmetic(torch.bfloat16)
