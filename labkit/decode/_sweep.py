"""The executor's way for an image that does not fit: sweeps of strips.

A norm needs statistics of its whole input, so each takes a sweep of its own. A sweep starts from
the last activation that was kept, and may keep its own result.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from labkit.decode._layers import Layers
from labkit.decode._stream import Stream, Sweep
from labkit.memory.planner import aligned
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops import attention, group_norm, pointwise
from labkit.ops.conv.convolver import Convolver, named
from labkit.ops.epilogue import Sum
from labkit.ops.running_norm import RunningNorm


def execute_sweeps(
    layers: Layers,
    sweeps: tuple[Sweep, ...],
    conv: Convolver,
    latent: Tensor,
    arena: Tensor,
    image: Tensor,
    between: Callable[[float], None],
) -> Tensor:
    """One item, [1, channels, height, width], from any device into `image`. `arena` is bytes.

    `between` is called around every convolution, with the share of the sweeps that is done.
    """
    decode = _Decode(layers, conv, latent, arena)
    decode.kept[len(layers) - 1] = image.permute(0, 2, 3, 1)
    for index, sweep in enumerate(sweeps):
        with named(layers[sweep.end].name):
            decode.run(sweep, functools.partial(between, index / len(sweeps)))
    return image


class _Decode:
    def __init__(self, layers: Layers, conv: Convolver, latent: Tensor, arena: Tensor) -> None:
        self._layers, self._conv, self._arena = layers, conv, arena
        self._shape = latent.shape
        self.kept = {0: latent.permute(0, 2, 3, 1)}
        self._affines: dict[int, Tensor] = {}  # by the layer that applies it
        # Two activations at most are kept at once, so each has one end of the arena.
        self._top_is_free = False
        self._base_in_arena = False

    def run(self, sweep: Sweep, between: Callable[[], None]) -> None:
        layer, after = self._layers[sweep.end], sweep.end + 1
        norm = self._layers[after].norm if after < len(self._layers) else None
        running = None if norm is None else RunningNorm(*norm)
        target = self._target(sweep)
        if layer.attention is not None:
            self._attend(sweep, running)
        else:
            self._stream(sweep, running, target, between)
        if running is not None:
            self._affines[after] = running.affine()
        if target is not None:
            self.kept[sweep.end] = target
            if not layer.opens:
                self.kept = {index: x for index, x in self.kept.items() if index >= sweep.end}
                self._top_is_free ^= sweep.into in ("arena", "middle")
                if sweep.into != "base":
                    self._base_in_arena = sweep.into != "host"

    def _target(self, sweep: Sweep) -> Tensor | None:
        layer = self._layers[sweep.end]
        shape = 1, *(side * layer.scale for side in self._shape[2:]), layer.channels
        if sweep.into == "host":
            return torch.empty(shape, dtype=layer.dtype, device="cpu")
        if sweep.into == "arena":
            return self._from_arena(torch.Size(shape), layer.dtype)
        source = {"base": sweep.base, "middle": sweep.end - 1, "image": sweep.end}.get(sweep.into)
        return None if source is None else self.kept[source]

    def _from_arena(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size_bytes = shape.numel() * dtype.itemsize
        start = len(self._arena) - in_arena(size_bytes) if self._top_is_free else 0
        return self._arena[start : start + size_bytes].view(dtype).view(shape)

    def _stream(
        self,
        sweep: Sweep,
        running: RunningNorm | None,
        target: Tensor | None,
        between: Callable[[], None],
    ) -> None:
        def finish(value: Sum, rows: slice) -> None:
            if value.addend is not None and sweep.into == "base":  # add into it, and copy nothing
                _measure(Sum(value.addend, value.bias, value.x), running)
                return
            # A bias alone stays owed, except in the image.
            if running is not None or value.addend is not None or sweep.into == "image":
                _measure(value, running)
            if target is not None:
                target[:, rows] = value.x

        stream = Stream(
            self._layers,
            sweep,
            self._conv,
            self.kept,
            self._affines,
            self._shape,
            self._arena.device,
        )
        stream.run(finish, between, base_in_arena=self._base_in_arena)

    def _attend(self, sweep: Sweep, running: RunningNorm | None) -> None:
        """In place. Every query needs all the tokens, which take the arena's other end."""
        layer = self._layers[sweep.end]
        assert layer.attention is not None
        x = self.kept[sweep.base].view(1, 1, -1, layer.channels)
        count = x.shape[2]
        shape = torch.Size((1, 1, attention.padded(count), layer.channels))
        tokens = self._from_arena(shape, layer.dtype)
        tokens[:, :, count:].zero_()
        chunks = x.split(sweep.rows, 2), tokens[:, :, :count].split(sweep.rows, 2)
        for skip, normed in zip(*chunks, strict=True):
            group_norm.apply(skip, self._affines[sweep.end], silu=False, out=normed)
        for skip, normed in zip(*chunks, strict=True):
            y = pointwise.linear(normed, *layer.attention.query)[0]
            y = attention.mix(y, tokens[0], count, torch.empty_like(y))[None]
            y = pointwise.linear(y, layer.attention.out.weight, None)
            _measure(Sum(skip, layer.added, y), running)


def in_arena(size_bytes: int) -> int:
    return aligned(size_bytes, ALIGNMENT_BYTES)


def _measure(value: Sum, running: RunningNorm | None) -> None:
    if running is None:
        group_norm.settle(value)
    else:
        running.add(value)
