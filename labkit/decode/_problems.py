"""The convolutions that the executor will hand to solvers."""

from collections.abc import Iterator, Sequence

import torch

from labkit.decode._layers import Layers
from labkit.decode._steps import Cast, Conv, Residual, Steps, ToImage, Upsample, is_normed
from labkit.decode._stream import Sweep, extent, spans
from labkit.ops import _to_image
from labkit.ops.conv._convolver import same_size
from labkit.ops.conv._problem import Problem


def problems(
    steps: Steps,
    latent_shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    into: bool,
    half_sums: bool = False,
) -> Iterator[Problem]:
    """This follows `execute` line by line, and a test holds the two together."""
    batch, _, height, width = latent_shape

    def problem(
        conv: Conv, epilogue: str, shortcut: int = 0, *, upsample: bool = False, into: bool = into
    ) -> Problem:
        return same_size(
            (batch, height, width, conv.weight.shape[1]), conv.weight.shape, device, dtype,
            upsample=upsample, into=into, epilogue=epilogue, shortcut=shortcut, half_sums=half_sums,
        )  # fmt: skip

    for index, step in enumerate(steps):
        epilogue = "norm" if is_normed(steps, index) else "none"
        match step:
            case Conv():
                yield problem(step, epilogue)
            case Upsample(conv):
                yield problem(conv, epilogue, upsample=True)
                height, width = 2 * height, 2 * width
            case Cast():
                dtype = step.dtype
            case Residual(_, conv1, _, conv2, shortcut):
                yield problem(conv1, "norm")
                yield problem(conv2, "residual", shortcut.weight.shape[1] if shortcut else 0)
            case ToImage(_, conv) if not _to_image.is_fused(device, len(conv.weight)):
                yield problem(conv, "none", into=False)


def strip_problems(
    layers: Layers, sweep: Sweep, latent_shape: Sequence[int], device: torch.device, half_sums: bool
) -> Iterator[Problem]:
    """Those of each layer's tallest strips. The others, at top and bottom, are not worth tuning."""
    height, width = extent(layers, sweep, latent_shape)
    strips = list(spans(layers, sweep, height))
    for index in range(sweep.base + 1, sweep.end + 1):
        layer, source = layers[index], layers[index - 1]
        if layer.conv is None or (sweep.has_middle and index == sweep.end - 1):
            continue
        outputs = (strip[index - sweep.base] for strip in strips)
        rows = [min(span.stop, height * layer.scale) - max(span.start, 0) for span in outputs]
        window_rows = max(rows) * source.scale // layer.scale + 2 * layer.halo
        shape = 1, window_rows, width * source.scale, source.channels
        problem = same_size(
            shape, layer.conv.weight.shape, device, layer.dtype,
            upsample=layer.upsample, has_halo=not layer.upsample, half_sums=half_sums,
        )  # fmt: skip
        yield from [problem] * rows.count(max(rows))
