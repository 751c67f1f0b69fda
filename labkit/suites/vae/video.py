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
    """Wall time per decode, at sizes such as "832x480x81" (width, height, frames).

    `family` is "Wan 2.1", "Wan 2.2", "Qwen-Image", "LTX-Video", "LTX-2" or "HunyuanVideo 1.5",
    with seeded weights, or several of them in a list or with commas. By default the first three
    run, or with `sizes` or `quick` the first. The other options are those of `decode`.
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
