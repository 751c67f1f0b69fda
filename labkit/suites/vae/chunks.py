"""The `chunks` suite: one clip in chunks of several lengths, and in small budgets."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from labkit import devices, units
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, positive_whole, switch
from labkit.suites import suite_options
from labkit.suites.vae import families, image_models, selection

_SIZE = {"cpu": (64, 48, 33), "cuda": (832, 480, 81)}
_QUICK_SIZE = {"cpu": (32, 32, 9), "cuda": (256, 256, 9)}
_LENGTHS, _QUICK_LENGTHS = (1, 2, 4, 8), (1, 2)
_TIME_S = {"cpu": 2.0, "cuda": 4.0}


@reproducible
def chunks(
    *,
    sizes: suite_options.Shapes | None = None,
    lengths: str | int | Sequence[int] | None = None,
    budgets: str | Sequence[int | str] | None = None,
    family: str | None = None,
    dtype: str | None = None,
    checkpoint: image_models.Checkpoint = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that decodes a video with several chunk lengths and memory budgets.

    It measures the wall time and the peak memory of each, with diffusers as the baseline.

    Args:
        sizes: Each clip's width, height and frames. Give text such as "832x480x81", or a list of
            such strings or of tuples. None means a size that suits the family and the device.
        lengths: The chunk lengths to try, in latent frames, as a number, a list, or text such as
            "1 2 4". None means 1, 2, 4 and 8, or 1 and 2 with `quick`.
        budgets: The memory budgets to try, as text such as "2GiB, 768MiB", or a list of such
            strings or of byte counts. None means two budgets that suit the family on a GPU, and no
            budgets on a CPU or with `quick`.
        family: The architecture, with random weights. It is "Wan 2.1", "Wan 2.2", "Qwen-Image",
            "LTX-Video", "LTX-2" or "HunyuanVideo 1.5". None means the checkpoint's, or else Wan
            2.1.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        checkpoint: A video VAE with your own weights, as a single file, a diffusers folder or a
            Hugging Face Hub id. None means random weights.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the default sizes are small and each is timed briefly.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    vaes = selection.Selection(families.VIDEO, checkpoint, where)
    family, dtype = vaes.one(family), suite_options.dtype_name(dtype, where)
    shapes = [_default_size(family, where, quick)] if sizes is None else sizes
    cases = selection.clip_cases(shapes, vaes.name(family), dtype=dtype)
    variants: dict[str, Callable[..., Tensor]] = {"diffusers": image_models.by_diffusers}
    for length in (_QUICK_LENGTHS if quick else _LENGTHS) if lengths is None else _parsed(lengths):
        variants[f"chunks of {length}"] = functools.partial(_labkit, None, length)
    if budgets is None:
        budgets = () if quick or where.type == "cpu" else families.FAMILIES[family].budgets
    for budget_bytes in suite_options.budgets(budgets):
        variants[f"in {units.size(budget_bytes)}"] = functools.partial(_labkit, budget_bytes, None)
    return Suite(
        "chunks",
        cases,
        vaes.inputs,
        variants,
        reference=image_models.reference,
        tolerance=lambda dtype, **_: image_models.tolerance(dtype, where),
        metric="wall",
        note=f"{vaes.note([family])} All but the first are labkit. Errors are "
        "against diffusers in fp32. Peak memory includes the clip.",
        device=where,
        max_time_s=suite_options.max_time_s(quick) if quick else _TIME_S[where.type],
    )


def _default_size(family: str, device: torch.device, quick: bool) -> families.Size:
    known = families.FAMILIES[family]
    if device.type == "cuda" and not quick and family not in families.WAN_KIND:
        return known.gpu_size  # at Wan's length, HunyuanVideo's reference would not fit
    return known.fitted((_QUICK_SIZE if quick else _SIZE)[device.type])


def _parsed(lengths: object) -> list[int]:
    if isinstance(lengths, str):
        words = re.findall(r"[^\s,;]+", lengths)
        lengths = [int(word) if re.fullmatch(r"[0-9]{1,9}", word) else word for word in words]
    elif isinstance(lengths, int):
        lengths = [lengths]
    if not isinstance(lengths, Sequence):
        raise InputError(f'lengths are a list, or text such as "1 2 4", not {lengths!r}')
    return [positive_whole("a chunk's length", length) for length in lengths]


def _labkit(
    budget_bytes: int | None, length: int | None, state: image_models.CaseState, latent: Tensor
) -> Tensor:
    return image_models.by_engine(state.coder(budget_bytes, chunk=length), latent)
