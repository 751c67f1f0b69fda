"""The `decode` suite: diffusers, `torch.compile` and labkit on one VAE."""

import functools
import os
from typing import Any

from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.suites import suite_options
from labkit.suites.vae import comparison, image_models
from labkit.suites.vae.image_models import CaseState

_SIZES = {"cpu": "64x64 96x64 128x128", "cuda": "512x512 1024x1024 1216x832 2048x2048"}
_QUICK_SIZES = {"cpu": "32x32 48x32", "cuda": "256x256"}


@reproducible
def decode(
    *,
    sizes: suite_options.Shapes | None = None,
    dtype: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per decode, at image sizes such as "1024x1024 1216x832" (width first).

    `checkpoint` is a file, diffusers folder or hub id. `compile` adds `torch.compile`, which needs
    about a minute for each size; by default it is on for a GPU, unless `quick`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    like: dict[str, Any] = {
        "width": 512,
        "height": 512,
        "dtype": suite_options.dtype_name(dtype, where),
    }
    if checkpoint is not None:
        like["checkpoint"] = os.fspath(checkpoint)  # another checkpoint is another case
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    cases = suite_options.cases_from(default_sizes if sizes is None else sizes, like)
    compile = comparison.includes_compile(compile, where, quick=quick)
    model = functools.lru_cache(maxsize=1)(lambda source: image_models.load(source, where))
    if checkpoint is not None:
        model(like["checkpoint"])  # a wrong path is refused now, not in every row

    def inputs(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> tuple[CaseState, Tensor]:
        latent = (
            model(checkpoint)
            .random_input(batch, height, width)
            .to(suite_options.torch_dtype(dtype))
        )
        return CaseState(model(checkpoint), latent.dtype), latent

    def work(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> Work:
        return model(checkpoint).work(batch, height, width, suite_options.torch_dtype(dtype))

    note, time_s = image_models.weights_note(checkpoint), suite_options.max_time_s(quick)
    return comparison.suite("decode", cases, inputs, work, note, where, time_s, compile=compile)
