"""The `video` suite: diffusers, `torch.compile` and labkit on causal VAEs."""

from labkit import _device
from labkit._errors import switch
from labkit.bench._definition import Work
from labkit.bench._reproduce import reproducible
from labkit.bench._suite import Suite
from labkit.suites import _clip_peers, _decode, _options, _peers

_SIZES = {
    "cuda": {"Wan 2.1": "832x480x81", "Wan 2.2": "1280x704x61", "Qwen-Image": "1024x1024x1"},
    "cpu": {"Wan 2.1": "96x64x17", "Wan 2.2": "96x64x9", "Qwen-Image": "128x128x1"},
}
_QUICK_SIZES = {"cpu": "32x32x5", "cuda": "256x256x9"}
_TIME_S = {"cpu": 4.0, "cuda": 10.0}  # a clip takes seconds, and an interval needs several rounds


@reproducible
def video(
    *,
    sizes: _options.Shapes | None = None,
    family: str | None = None,
    dtype: str | None = None,
    checkpoint: _peers.Checkpoint = None,
    compile: bool | None = None,
    device: _device.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per decode, at sizes such as "832x480x81" (width, height, frames).

    `family` is "Wan 2.1", "Wan 2.2" or "Qwen-Image", with seeded weights. By default it is the
    first, or with no sizes either each in turn. The other options are those of `decode`.
    """
    where, quick = _device.resolve(device), switch("quick", quick)
    has_all = sizes is family is checkpoint is None and not quick
    cases = []
    for each in _SIZES[where.type] if has_all else ["Wan 2.1" if family is None else family]:
        vae = _clip_peers.case_name(each, checkpoint, where)
        usual = _QUICK_SIZES[where.type] if quick else _SIZES[where.type][each]
        dtype = _options.dtype_name(dtype, where)
        cases += _clip_peers.cases(usual if sizes is None else sizes, vae, dtype=dtype)
    models = _clip_peers.Models(checkpoint, where)

    def work(width: int, height: int, frames: int, vae: str, dtype: str) -> Work:
        return models.named(vae).work(1, height, width, _options.torch_dtype(dtype), frames)

    note = _clip_peers.note(checkpoint, where)
    time_s = _options.max_time_s(quick) if quick else _TIME_S[where.type]
    compile = _decode.compiles(compile, where, quick=quick)
    return _decode.contest(
        "video", cases, models.inputs, work, note, where, time_s, compile=compile
    )
