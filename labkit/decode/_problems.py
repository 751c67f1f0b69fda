"""The convolutions that the executor will hand to solvers."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from labkit.decode._plan import plan
from labkit.decode._steps import Conv, Residual, Steps, ToImage, Upsample, is_normed
from labkit.ops import _to_image
from labkit.ops.conv._convolver import same_size
from labkit.ops.conv._problem import Problem


def planned_problems(
    steps: Steps, latent_shape: torch.Size, device: torch.device, dtype: torch.dtype
) -> Counter[Problem]:
    """How often a whole decode meets each, with its batch split as the plan has it."""
    batch, _, pooled = plan(latent_shape, device)
    found: Counter[Problem] = Counter()
    for start in range(0, latent_shape[0], batch):
        part = min(batch, latent_shape[0] - start), *latent_shape[1:]
        found.update(problems(steps, part, device, dtype, into=pooled))
    return found


def problems(
    steps: Steps, latent_shape: Sequence[int], device: torch.device, dtype: torch.dtype, into: bool
) -> Iterator[Problem]:
    """This follows `execute` line by line, and a test holds the two together."""
    batch, _, height, width = latent_shape

    def problem(conv: Conv, epilogue: str, *, upsample: bool = False, into: bool = into) -> Problem:
        shape = batch, height, width, conv.weight.shape[1]
        return same_size(
            shape, conv.weight.shape, device, dtype, upsample=upsample, into=into, epilogue=epilogue
        )

    for index, step in enumerate(steps):
        epilogue = "norm" if is_normed(steps, index) else "none"
        match step:
            case Conv():
                yield problem(step, epilogue)
            case Upsample(conv):
                yield problem(conv, epilogue, upsample=True)
                height, width = 2 * height, 2 * width
            case Residual(_, conv1, _, conv2, shortcut):
                yield problem(conv1, "norm")
                yield problem(conv2, "residual" if shortcut is None else "none")
            case ToImage(_, conv) if not _to_image.is_fused(device, len(conv.weight)):
                yield problem(conv, "none", into=False)
