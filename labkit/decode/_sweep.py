"""The executor's way for an image that does not fit: strips of rows, from top to bottom.

A norm needs statistics of its whole input, so each takes a sweep of its own. A sweep starts from
the last activation that was kept. Every convolution carries its last two input rows over to the
next strip, so no row is computed twice within a sweep, and none differs from a whole frame's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode._layers import Layer, Layers, lags
from labkit.memory._planner import aligned
from labkit.memory._pool import ALIGNMENT_BYTES
from labkit.ops import _attention, _norm, _pointwise
from labkit.ops._running_norm import RunningNorm
from labkit.ops._sum import Sum
from labkit.ops.conv._convolver import Convolver, named


class Sweep(NamedTuple):
    base: int  # the kept layer that it starts from
    end: int
    # Where `end` goes: "" if only its statistics are wanted; else "arena", "host", "image", or
    # in place over the "base" or the "middle".
    into: str = ""
    has_middle: bool = False  # whether the layer before `end` is kept too
    rows: int = 1  # of `base` in a strip; for attention, queries in a chunk


def spans(layers: Layers, sweep: Sweep, latent_height: int) -> Iterator[list[range]]:
    """For each strip, each layer's rows from `base` on. They may lie outside the image."""
    chain, behind = layers[sweep.base : sweep.end + 1], list(lags(layers, sweep.base, sweep.end))
    heights = [sweep.rows * layer.scale // chain[0].scale for layer in chain]
    for strip in range(-(-(latent_height * chain[-1].scale + behind[-1]) // heights[-1])):
        yield [
            range(strip * height - lag, (strip + 1) * height - lag)
            for height, lag in zip(heights, behind, strict=True)
        ]


def execute_sweeps(
    layers: Layers,
    sweeps: tuple[Sweep, ...],
    conv: Convolver,
    latent: Tensor,
    arena: Tensor,
    image: Tensor,
) -> Tensor:
    """One item, [1, channels, height, width], from any device into `image`. `arena` is bytes."""
    decode = _Decode(layers, conv, latent, arena)
    decode.kept[len(layers) - 1] = image.permute(0, 2, 3, 1)
    for sweep in sweeps:
        with named(layers[sweep.end].name):
            decode.run(sweep)
    return image


class _Decode:
    def __init__(self, layers: Layers, conv: Convolver, latent: Tensor, arena: Tensor) -> None:
        self._layers, self._conv, self._arena = layers, conv, arena
        self._height, self._width = latent.shape[2:]
        self.kept = {0: latent.permute(0, 2, 3, 1)}
        self._affines: dict[int, Tensor] = {}  # by the layer that applies it
        # Two activations at most are kept at once, so each has one end of the arena.
        self._top_is_free = False
        self._base_in_arena = False

    def run(self, sweep: Sweep) -> None:
        layer, after = self._layers[sweep.end], sweep.end + 1
        norm = self._layers[after].norm if after < len(self._layers) else None
        running = None if norm is None else RunningNorm(*norm)
        target = self._target(sweep)
        if layer.attention is not None:
            self._attend(sweep, running)
        else:
            self._stream(sweep, running, target)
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
        shape = 1, self._height * layer.scale, self._width * layer.scale, layer.channels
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

    def _stream(self, sweep: Sweep, running: RunningNorm | None, target: Tensor | None) -> None:
        layers, base, end = self._layers, sweep.base, sweep.end
        indices, middle = range(base + 1, end + 1), end - 1 if sweep.has_middle else None
        carries = {i: self._carry(i) for i in indices if layers[i].halo and i != middle}
        delays = {
            i: _Delay(self._rows_of(i - 2, 2))
            for i in indices
            if layers[i].closes and not (i - 2 == base and self._base_in_arena)
        }
        # Then the pass that gathers the statistics does the addition too.
        adds_last = layers[end].closes and layers[end].shortcut is None and end not in delays
        for strip in spans(layers, sweep, self._height):
            rows = {i: self._clipped(i, span) for i, span in enumerate(strip, base)}
            x = self.kept[base][:, rows[base]]
            if not self._base_in_arena:
                x = x.to(self._arena.device, layers[base].dtype).contiguous()
            for i in indices:
                if i + 1 in delays:
                    delays[i + 1].push(x, rows[i - 1].start)
                if i == middle:
                    x = self.kept[i][:, rows[i]]
                    continue
                x = self._window(i, x, strip[i - 1 - base], carries.get(i))  # frees the input
                x = self._convolve(i, x)
                if i in delays:
                    delays[i].add_to(x, rows[i].start, layers[i])
                elif layers[i].closes and not (adds_last and i == end):
                    _add(x, self.kept[base][:, rows[i]], layers[i])
            if not x.numel():
                continue
            if adds_last and sweep.into == "base":
                _measure(Sum(self.kept[base][:, rows[end]], layers[end].added, x), running)
                continue
            if adds_last:
                _measure(Sum(x, layers[end].added, self.kept[base][:, rows[end]]), running)
            elif running is not None or sweep.into == "image":  # nobody else would add its bias
                _measure(Sum(x, layers[end].owed), running)
            if target is not None:
                target[:, rows[end]] = x

    def _window(self, index: int, x: Tensor, span: range, carry: Tensor | None) -> Tensor:
        """A convolution's input: the carried rows, then `x` activated, with the padding rows."""
        layer, source = self._layers[index], self._layers[index - 1]
        is_last = carry is not None and self._height * source.scale in span
        first, count = 0 if carry is None else 2, x.shape[1]
        window = self._rows_of(index - 1, first + count + is_last, layer.dtype)
        new = window[:, first : first + count]
        if layer.norm is not None and count:
            _norm.apply(x, self._affines[index], silu=True, out=new)
        else:
            _norm.settle(Sum(new.copy_(x), source.owed))
        if carry is None:
            return window
        window[:, :2] = carry
        if is_last:
            window[:, -1] = 0
        carry.copy_(window[:, -2:])
        return window[:, 1:] if span.start <= 0 else window  # there is one row of padding, not two

    def _convolve(self, index: int, window: Tensor) -> Tensor:
        layer = self._layers[index]
        assert layer.conv is not None
        if window.shape[1] <= 2 * layer.halo:
            return self._rows_of(index, 0)
        if layer.upsample:  # its solvers always pad, so the halo's own outputs are cut off
            return self._conv(window, *layer.conv, upsample=True).x[:, 2:-2]
        return self._conv(window, *layer.conv, has_halo=True).x

    def _attend(self, sweep: Sweep, running: RunningNorm | None) -> None:
        """In place. Every query needs all the tokens, which take the arena's other end."""
        layer = self._layers[sweep.end]
        assert layer.attention is not None
        x = self.kept[sweep.base].view(1, 1, -1, layer.channels)
        count = x.shape[2]
        shape = torch.Size((1, 1, _attention.padded(count), layer.channels))
        tokens = self._from_arena(shape, layer.dtype)
        tokens[:, :, count:] = 0
        chunks = x.split(sweep.rows, 2), tokens[:, :, :count].split(sweep.rows, 2)
        for skip, normed in zip(*chunks, strict=True):
            _norm.apply(skip, self._affines[sweep.end], silu=False, out=normed)
        for skip, normed in zip(*chunks, strict=True):
            y = _pointwise.linear(normed, *layer.attention.query)[0]
            y = _attention.mix(y, tokens[0], count, torch.empty_like(y))[None]
            y = _pointwise.linear(y, layer.attention.out.weight, None)
            _measure(Sum(skip, layer.added, y), running)

    def _carry(self, index: int) -> Tensor:
        return self._rows_of(index - 1, 2, self._layers[index].dtype).zero_()

    def _rows_of(self, index: int, count: int, dtype: torch.dtype | None = None) -> Tensor:
        layer = self._layers[index]
        shape = 1, count, self._width * layer.scale, layer.channels
        return self._arena.new_empty(shape, dtype=dtype or layer.dtype)

    def _clipped(self, index: int, span: range) -> slice:
        height = self._height * self._layers[index].scale
        return slice(*(min(max(row, 0), height) for row in (span.start, span.stop)))


class _Delay:
    """A block's input, held for the two rows by which its output trails it."""

    def __init__(self, tail: Tensor) -> None:
        self._tail = tail
        self._strip: Tensor | None = None
        self._top = 0

    def push(self, strip: Tensor, top: int) -> None:
        self._strip, self._top = strip, top

    def add_to(self, x: Tensor, top: int, layer: Layer) -> None:
        strip, self._strip = self._strip, None
        assert strip is not None
        for held, held_top in ((self._tail, self._top - 2), (strip, self._top)):
            start = max(top, held_top)
            stop = min(top + x.shape[1], held_top + held.shape[1])
            if start < stop:
                _add(
                    x[:, start - top : stop - top],
                    held[:, start - held_top : stop - held_top],
                    layer,
                )
        if strip.shape[1] == 1:
            self._tail[:, 0] = self._tail[:, 1]
        if count := min(2, strip.shape[1]):
            self._tail[:, -count:] = strip[:, -count:]


def in_arena(size_bytes: int) -> int:
    return aligned(size_bytes, ALIGNMENT_BYTES)


def _add(x: Tensor, skip: Tensor, layer: Layer) -> None:
    if not x.numel():
        return
    if layer.shortcut is None:
        _norm.settle(Sum(x, layer.added, skip))
    else:
        _pointwise.add_conv(x, skip, layer.shortcut)


def _measure(value: Sum, running: RunningNorm | None) -> None:
    if running is None:
        _norm.settle(value)
    else:
        running.add(value)
