"""The `decode` suite: diffusers, `torch.compile` and labkit on image VAEs."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, switch
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae import comparison, families, selection
from labkit.suites.vae.families import FAMILIES, SD, Size
from labkit.suites.vae.image_models import CaseState, Checkpoint

# On a CPU, a smaller decode spends its time reading the weights, where there is nothing to gain.
_SD_SIZES = {
    "cpu": ((192, 192), (256, 192), (256, 256)),
    "cuda": ((512, 512), (1024, 1024), (1216, 832), (2048, 2048)),
}
_QUICK_SIZES = {"cpu": ((192, 192),), "cuda": ((256, 256),)}
_SD_CPU_TIME_S = 8.0  # each of those decodes takes a second, and a verdict needs several rounds


@reproducible
def decode(
    *,
    sizes: suite_options.Shapes | None = None,
    family: selection.Names | None = None,
    dtype: str | None = None,
    checkpoint: Checkpoint = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares diffusers, `torch.compile` and labkit at decoding images.

    It measures the wall time of one decode, and checks each image against diffusers in fp32.

    Args:
        sizes: Each image's width and height in pixels. Give text such as "1024x1024 1216x832", or a
            list of such strings or of tuples. None means sizes that suit the family and the device.
        family: The architecture, with random weights. It is "SD", "Qwen-Image 2.1", "DC-AE" or
            "TAESD", or several of them in a list or separated by commas. None means the
            checkpoint's, or else SD.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        checkpoint: An image VAE with your own weights, as a single file, a diffusers folder or a
            Hugging Face Hub id. None means random weights.
        compile: Whether to add a `torch.compile` variant, which takes a minute or two to compile
            for each size. None means True on a GPU, unless `quick` is set.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the default sizes are small and each is timed briefly.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    dtype = suite_options.dtype_name(dtype, where)
    compile = comparison.includes_compile(compile, where, quick=quick)
    vaes = selection.Selection(families.IMAGE, checkpoint, where)
    chosen, cases = vaes.several(family, [SD]), []
    for each in chosen:
        like: Case = {"width": 512, "height": 512, "dtype": dtype}
        if checkpoint is not None:
            like["checkpoint"] = os.fspath(checkpoint)  # another checkpoint is another case
        elif each != SD:  # stored cases that name no VAE are SD's
            like["vae"] = vaes.name(each)
        shapes = _default_sizes(each, where, quick) if sizes is None else sizes
        cases += suite_options.cases_from(shapes, like)

    def inputs(
        width: int,
        height: int,
        dtype: str,
        batch: int = 1,
        vae: str | None = None,
        checkpoint: str | None = None,
    ) -> tuple[CaseState, Tensor]:
        if vae and checkpoint:
            raise InputError("a case has either a vae or a checkpoint")
        return vaes.inputs(width, height, 1, checkpoint or vae or SD, dtype, batch)

    def work(width: int, height: int, dtype: str, batch: int = 1, **source: str) -> Work:
        name = source.get("checkpoint") or source.get("vae") or SD
        return vaes.work(width, height, 1, name, dtype, batch)

    note, time_s = vaes.note(chosen), suite_options.max_time_s(quick)
    if checkpoint is None and SD in chosen:
        if sizes is None and where.type == "cpu":
            time_s = _SD_CPU_TIME_S
        note += " A case that names no VAE is of SD."
    return comparison.suite(
        "decode", selection.distinct(cases), inputs, work, note, where, time_s, compile=compile
    )


def _default_sizes(family: str, device: torch.device, quick: bool) -> Sequence[Size]:
    if quick:
        return [FAMILIES[family].fitted(size) for size in _QUICK_SIZES[device.type]]
    return _SD_SIZES[device.type] if family == SD else [FAMILIES[family].size(device)[:2]]
