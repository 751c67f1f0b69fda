"""GroupNorm's statistics over an image that comes in parts, and is never whole."""

import itertools

import torch
from torch import Tensor

from labkit import devices
from labkit.ops import group_norm
from labkit.ops.epilogue import Sum

# Merging takes a dozen launches however many parts there are, so it waits for this many.
MAX_PARTS = 32
_LEAST_EPS = 1e-20  # a part may be flat where the image is not


class RunningNorm:
    """For one item."""

    def __init__(self, weight: Tensor, bias: Tensor, groups: int, eps: float) -> None:
        kind = _InKernel if devices.runs_triton(weight.device) else _FromParts
        self._merger: _InKernel | _FromParts = kind(weight, bias, groups, eps)

    def add(self, value: Sum) -> Sum:
        """As `group_norm.gather`, it settles a value that has an addend, and returns that."""
        return self._merger.add(value)

    def result(self) -> Tensor:
        """The scale and shift that `group_norm.gather` would give for the whole."""
        return self._merger.result()


class _InKernel:
    """The kernel that turns moments into a norm merges each part too, at no further launch."""

    def __init__(self, weight: Tensor, bias: Tensor, groups: int, eps: float) -> None:
        self._norm = weight, bias, groups, eps
        self._totals = weight.new_empty((1, groups, 3))
        self._affine: Tensor | None = None

    def add(self, value: Sum) -> Sum:
        from labkit.ops.kernels import group_norm_passes

        pending_bias = value.bias if value.addend is None else None
        moments = value.moments or group_norm_passes.add_and_measure(*value[:3])
        self._affine = group_norm_passes.affine(
            moments, pending_bias, *self._norm, self._totals, is_first=self._affine is None
        )
        return Sum(value.x, pending_bias)

    def result(self) -> Tensor:
        assert self._affine is not None
        return self._affine


class _FromParts:
    """Each part is measured as a norm of its own, without weight or bias.

    That norm's scale and shift give back the part's mean and variance, which merge exactly.
    """

    def __init__(self, weight: Tensor, bias: Tensor, groups: int, eps: float) -> None:
        self._weight, self._bias = weight, bias
        self._plain = torch.ones_like(weight), torch.zeros_like(bias), groups, max(eps, _LEAST_EPS)
        self._parts: list[tuple[int, Tensor]] = []

    def add(self, value: Sum) -> Sum:
        value, affine = group_norm.gather(value, *self._plain)
        self._parts.append((value.x.numel(), affine))
        if len(self._parts) == MAX_PARTS:
            self._parts = [(sum(size for size, _ in self._parts), self._merged())]
        return value

    def result(self) -> Tensor:
        affine = self._merged() * self._weight
        affine[:, 1] += self._bias
        return affine

    def _merged(self) -> Tensor:
        sizes, affines = zip(*self._parts, strict=True)
        if len(affines) == 1:
            return affines[0]
        scale, shift = torch.stack(affines).unbind(2)
        # Filled in on the device: a CUDA graph cannot capture a copy from a list.
        runs = [(len(list(run)), size / sum(sizes)) for size, run in itertools.groupby(sizes)]
        shares = torch.cat([scale.new_full((count, 1, 1), share) for count, share in runs])
        means = -shift / scale
        mean = (shares * means).sum(0)
        scale = (shares * (scale**-2 + (means - mean).square())).sum(0).rsqrt()
        return torch.stack([scale, -mean * scale], dim=1)
