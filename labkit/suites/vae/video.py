"""The `video` suite: diffusers, `torch.compile` and labkit on video VAEs."""

from labkit import devices
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.suites import suite_options
from labkit.suites.vae import comparison, families, image_models, selection

_TIME_S = {"cpu": 4.0, "cuda": 10.0}  # a clip takes seconds, and an interval needs several rounds


@reproducible
def video(
    *,
    sizes: suite_options.Shapes | None = None,
    family: selection.Names | None = None,
    dtype: str | None = None,
    checkpoint: image_models.Checkpoint = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares diffusers, `torch.compile` and labkit at decoding video.

    It measures the wall time of one decode, and checks each clip against diffusers in fp32.

    Args:
        sizes: Each clip's width, height and frames. Give text such as "832x480x81", or a list of
            such strings or of tuples. None means a size that suits each family and the device.
        family: The architecture, with random weights. It is "Wan 2.1", "Wan 2.2", "Qwen-Image",
            "LTX-Video", "LTX-2" or "HunyuanVideo 1.5", or several of them in a list or separated by
            commas. None means the checkpoint's, or else the first three. With `sizes` or `quick`,
            that default is Wan 2.1 alone.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        checkpoint: A video VAE with your own weights, as a single file, a diffusers folder or a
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
    vaes = selection.Selection(families.VIDEO, checkpoint, where)
    default = families.WAN_KIND if sizes is None and not quick else [families.WAN]
    chosen, cases = vaes.several(family, default), []
    for each in chosen:
        known = families.FAMILIES[each]
        usual = known.fitted(comparison.QUICK_CLIP[where.type]) if quick else known.size(where)
        shapes = [usual] if sizes is None else sizes
        cases += selection.clip_cases(shapes, vaes.name(each), dtype=dtype)
    cases, note = selection.distinct(cases), vaes.note(chosen)
    time_s = suite_options.max_time_s(quick) if quick else _TIME_S[where.type]
    return comparison.suite(
        "video", cases, vaes.inputs, vaes.work, note, where, time_s, compile=compile
    )
