"""The convolutions that the executor will hand to solvers."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from labkit.decode._layers import Layers
from labkit.decode._shapes import Activation, activations
from labkit.decode._steps import (
    Conv,
    Norm,
    Residual,
    RmsNorm,
    Steps,
    Stretch,
    ToFrames,
    ToImage,
    Upsample,
    next_norm,
)
from labkit.decode._stream import Sweep, extent, spans
from labkit.ops import to_image
from labkit.ops.conv.convolver import same_size
from labkit.ops.conv.problem import FINISHES, Problem

_EPILOGUES = {type(None): "none", Norm: "norm", RmsNorm: FINISHES[False]}  # by the next norm


def problems(
    steps: Steps,
    latent_shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    into: bool,
    half_sums: bool = False,
) -> Iterator[Problem]:
    """This follows `execute` line by line, and a test holds the two together."""

    def problem(
        x: Activation, conv: Conv, epilogue: str, shortcut: int = 0, *, upsample: bool = False
    ) -> Problem:
        return same_size(
            (*x[:3], conv.weight.shape[1]), conv.weight.shape, device, x.dtype,
            upsample=upsample, into=into, epilogue=epilogue, shortcut=shortcut, half_sums=half_sums,
        )  # fmt: skip

    for index, (x, _) in enumerate(activations(steps, latent_shape, dtype)):
        epilogue = _EPILOGUES[type(next_norm(steps, index))]
        match step := steps[index]:
            case Conv():
                yield problem(x, step, epilogue)
            case Upsample(conv, joins):
                yield problem(x, conv, FINISHES[True] if joins else epilogue, upsample=True)
            case Residual(RmsNorm(), conv1, _, conv2):
                yield problem(x, conv1, FINISHES[False])
                yield problem(x, conv2, FINISHES[True])
            case Residual(_, conv1, _, conv2, shortcut):
                yield problem(x, conv1, "norm")
                yield problem(x, conv2, "residual", shortcut.weight.shape[1] if shortcut else 0)
            case Stretch(Conv() as conv):
                yield problem(x, conv, FINISHES[False])
            case ToFrames(_, conv):
                yield problem(x, conv, "none")
            case ToImage(_, conv) if not to_image.is_fused(device, len(conv.weight)):
                yield dataclasses.replace(problem(x, conv, "none"), into=False)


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
