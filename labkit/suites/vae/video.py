"""The `video` suite: diffusers, `torch.compile` and labkit on causal VAEs."""

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.suites import suite_options
from labkit.suites.vae import comparison, image_models, video_models

_SIZES = {
    "cuda": {"Wan 2.1": "832x480x81", "Wan 2.2": "1280x704x61", "Qwen-Image": "1024x1024x1"},
    "cpu": {"Wan 2.1": "96x64x17", "Wan 2.2": "96x64x9", "Qwen-Image": "128x128x1"},
}
_QUICK_SIZES = {"cpu": "32x32x5", "cuda": "256x256x9"}
_TIME_S = {"cpu": 4.0, "cuda": 10.0}  # a clip takes seconds, and an interval needs several rounds


@reproducible
def video(
    *,
    sizes: suite_options.Shapes | None = None,
    family: str | None = None,
    dtype: str | None = None,
    checkpoint: image_models.Checkpoint = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per decode, at sizes such as "832x480x81" (width, height, frames).

    `family` is "Wan 2.1", "Wan 2.2" or "Qwen-Image", with seeded weights. By default it is the
    first, or with no sizes either each in turn. The other options are those of `decode`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    has_all = sizes is family is checkpoint is None and not quick
    cases = []
    for each in _SIZES[where.type] if has_all else ["Wan 2.1" if family is None else family]:
        vae = video_models.case_name(each, checkpoint, where)
        usual = _QUICK_SIZES[where.type] if quick else _SIZES[where.type][each]
        dtype = suite_options.dtype_name(dtype, where)
        cases += video_models.cases(usual if sizes is None else sizes, vae, dtype=dtype)
    models = video_models.Models(checkpoint, where)

    def work(width: int, height: int, frames: int, vae: str, dtype: str) -> Work:
        return models.named(vae).work(1, height, width, suite_options.torch_dtype(dtype), frames)

    note = video_models.note(checkpoint, where)
    time_s = suite_options.max_time_s(quick) if quick else _TIME_S[where.type]
    compile = comparison.includes_compile(compile, where, quick=quick)
    return comparison.suite(
        "video", cases, models.inputs, work, note, where, time_s, compile=compile
    )
