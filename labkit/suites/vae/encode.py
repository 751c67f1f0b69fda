"""The `encode` suite: diffusers, `torch.compile` and labkit on each family's encoder."""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, require_choice, switch
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae import comparison, image_models, video_models
from labkit.suites.vae.image_models import CaseState, Checkpoint, Model
from labkit.suites.vae.video_models import ClipModel
from labkit.vae.direction import ENCODE
from labkit.vae.files.models import load_vae, seeded_vae

_SD, _WAN = "SD", "Wan 2.1"
_SIZES = {
    "cuda": {
        _SD: "1024x1024",
        "Qwen-Image": "1024x1024",
        _WAN: "832x480x81",
        "Wan 2.2": "1280x704x61",
    },
    "cpu": {_SD: "64x64", "Qwen-Image": "128x128", _WAN: "96x64x17", "Wan 2.2": "96x64x9"},
}
_QUICK_SIZES = {
    "cuda": {_SD: "256x256", "Qwen-Image": "256x256", _WAN: "256x256x9", "Wan 2.2": "256x256x9"},
    "cpu": {_SD: "32x32", "Qwen-Image": "32x32", _WAN: "32x32x5", "Wan 2.2": "32x32x5"},
}
_TIME_S = {"cpu": 2.0, "cuda": 10.0}  # a clip takes a second, and an interval needs several rounds

_SEEDED = "Each family's architecture with seeded random weights, not a trained checkpoint."
_NARROW = " A narrow VAE has about a sixth of its family's channels."
_INPUTS = " The inputs are random pictures, and the results are the latents' moments."


@reproducible
def encode(
    *,
    sizes: suite_options.Shapes | None = None,
    family: str | Sequence[str] | None = None,
    dtype: str | None = None,
    checkpoint: Checkpoint = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per encode, at sizes such as "1024x1024" or "832x480x81" (width, height, frames).

    `family` is "SD", "Qwen-Image", "Wan 2.1" or "Wan 2.2", with seeded weights, or several of
    them in a list or with commas. By default all four run. With `sizes` or `quick`, the default is
    SD for images and Wan 2.1 for clips. A `checkpoint` may be of any of these families. The other
    options are those of `decode`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    dtype = suite_options.dtype_name(dtype, where)
    compile = comparison.includes_compile(compile, where, quick=quick)
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    families = None if family is None else _parse_families(family)
    model = functools.lru_cache(maxsize=1)(functools.partial(_load, device=where))
    if checkpoint is not None:  # a wrong path is refused now, not in every row
        takes_clips = model(os.fspath(checkpoint)).graph.has_time
        families = families or [_WAN if takes_clips else _SD]

    if sizes is None:
        families = families or ([_SD, _WAN] if quick else list(default_sizes))
        pairs = [(each, size) for each in families for size in _parse_sizes(default_sizes[each])]
    elif families is None:
        pairs = [(_WAN if size["frames"] > 1 else _SD, size) for size in _parse_sizes(sizes)]
    else:
        pairs = [(each, size) for each in families for size in _parse_sizes(sizes)]
    cases: list[Case] = []
    for each, size in pairs:
        # A listed size may have settings of its own, as in "64x64 dtype=fp16".
        shape = {key: size[key] for key in ("width", "height", "frames")}
        case = shape | {"vae": _case_name(each, checkpoint, where), "dtype": dtype} | size
        if case not in cases:
            cases.append(case)

    def inputs(
        width: int, height: int, frames: int, vae: str, dtype: str, batch: int = 1
    ) -> tuple[CaseState, Tensor]:
        pixels = model(vae).random_input(batch, height, width, frames)
        pixels = pixels.to(suite_options.torch_dtype(dtype))
        return CaseState(model(vae), pixels.dtype), pixels

    def work(width: int, height: int, frames: int, vae: str, dtype: str, batch: int = 1) -> Work:
        return model(vae).work(batch, height, width, suite_options.torch_dtype(dtype), frames)

    note = _SEEDED if checkpoint is None else image_models.weights_note(checkpoint)
    if checkpoint is None and where.type == "cpu":
        note += _NARROW
    time_s = suite_options.max_time_s(quick) if quick else _TIME_S[where.type]
    return comparison.suite(
        "encode", cases, inputs, work, note + _INPUTS, where, time_s, compile=compile
    )


def _parse_families(family: object) -> list[str]:
    names = [name.strip() for name in family.split(",")] if isinstance(family, str) else family
    if not isinstance(names, Sequence) or not names:
        raise InputError(f'family is a list, or text such as "SD, Wan 2.1", not {family!r}')
    for name in names:
        require_choice("family", name, _SIZES["cpu"])
    return list(names)


def _parse_sizes(sizes: suite_options.Shapes) -> list[Case]:
    """A size without frames is one image."""
    parsed = []
    for size in suite_options.listed(sizes):
        try:
            (image,) = suite_options.cases_from([size], {"width": 1024, "height": 1024})
            parsed.append({"frames": 1} | image)
        except InputError:
            parsed += suite_options.cases_from([size], {"width": 832, "height": 480, "frames": 81})
    return parsed


def _case_name(family: str, checkpoint: Checkpoint, device: torch.device) -> str:
    if checkpoint is not None:
        return os.fspath(checkpoint)
    return family if family == _SD else video_models.case_name(family, None, device)


def _load(name: str, device: torch.device) -> Model:
    if name == _SD:
        vae = seeded_vae()
    elif video_models.is_seeded(name):
        vae = video_models.seeded(name, ENCODE)
    else:
        vae = load_vae(name)
    takes_clips = image_models.checked_graph(vae, name, ENCODE).has_time
    return (ClipModel if takes_clips else Model)(vae, device, ENCODE)
