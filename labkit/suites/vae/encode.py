"""The `encode` suite: diffusers, `torch.compile` and labkit on each family's encoder."""

import torch

from labkit import devices
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, switch
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae import comparison, selection
from labkit.suites.vae.families import FAMILIES, SD, WAN, Size
from labkit.suites.vae.image_models import Checkpoint
from labkit.vae.direction import ENCODE

_DEFAULT_FAMILIES = (SD, "Qwen-Image", WAN, "Wan 2.2")
_TIME_S = {"cpu": 2.0, "cuda": 10.0}  # a clip takes a second, and an interval needs several rounds

_INPUTS = " The inputs are random pictures, and the results are the latents or their moments."


@reproducible
def encode(
    *,
    sizes: suite_options.Shapes | None = None,
    family: selection.Names | None = None,
    dtype: str | None = None,
    checkpoint: Checkpoint = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares diffusers, `torch.compile` and labkit at encoding.

    It measures the wall time of one encode, and checks each result against diffusers in fp32.

    Args:
        sizes: Each input's width and height in pixels, followed by the frames for a video. Give
            text such as "1024x1024 832x480x81", or a list of such strings or of tuples. None means
            a size that suits each family and the device.
        family: The architecture, with random weights. It is any family that `decode` or `video`
            takes, or several of them in a list or separated by commas. None means the checkpoint's,
            or else SD, Qwen-Image, Wan 2.1 and Wan 2.2. With `sizes` or `quick`, that default is SD
            for images and Wan 2.1 for videos.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        checkpoint: A VAE with your own weights, as a single file, a diffusers folder or a Hugging
            Face Hub id. None means random weights.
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
    vaes = selection.Selection(list(FAMILIES), checkpoint, where, ENCODE)
    chosen = vaes.several(family, [SD, WAN] if quick else _DEFAULT_FAMILIES)
    if sizes is None:
        usual = [(each, _default_size(each, where, quick)) for each in chosen]
        pairs = [(each, case) for each, size in usual for case in _parse_sizes([size])]
    elif family is checkpoint is None:
        pairs = [(WAN if size["frames"] > 1 else SD, size) for size in _parse_sizes(sizes)]
    else:
        pairs = [(each, size) for each in chosen for size in _parse_sizes(sizes)]
    cases: list[Case] = []
    for each, size in pairs:
        # A listed size may have settings of its own, as in "64x64 dtype=fp16".
        shape = {key: size[key] for key in ("width", "height", "frames")}
        cases.append(shape | {"vae": vaes.name(each), "dtype": dtype} | size)
    cases = selection.distinct(cases)
    note = vaes.note([each for each, _ in pairs]) + _INPUTS
    time_s = suite_options.max_time_s(quick) if quick else _TIME_S[where.type]
    return comparison.suite(
        "encode", cases, vaes.inputs, vaes.work, note, where, time_s, compile=compile
    )


def _default_size(family: str, device: torch.device, quick: bool) -> Size:
    size = FAMILIES[family].size(device)
    if not quick:
        return size
    clip = FAMILIES[family].fitted(comparison.QUICK_CLIP[device.type])
    return clip if size[2] > 1 else clip[:2]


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
