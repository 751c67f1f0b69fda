"""One sweep's convolutions, on strips of rows from top to bottom.

Each convolution carries its last two input rows over to the next strip. So no row is computed
twice, and each layer trails the one before it by its halo.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode._layers import Layer, Layers, lags, margin
from labkit.ops import group_norm, pointwise
from labkit.ops.conv.convolver import Convolver
from labkit.ops.epilogue import Sum


class Sweep(NamedTuple):
    base: int  # the kept layer that it starts from
    end: int
    # Where `end` goes: "" if only its statistics are wanted; else "arena", "host", "image", or
    # in place over the "base" or the "middle".
    into: str = ""
    has_middle: bool = False  # whether the layer before `end` is kept too
    rows: int = 1  # of `base` in a strip; for attention, queries in a chunk


def extent(layers: Layers, sweep: Sweep, latent_shape: Sequence[int]) -> tuple[int, int]:
    """The height and width that a sweep covers, in latent pixels."""
    extra = 2 * margin(layers, sweep.base, sweep.end)
    return latent_shape[2] + extra, latent_shape[3] + extra


def spans(layers: Layers, sweep: Sweep, latent_height: int) -> Iterator[list[range]]:
    """For each strip, each layer's rows from `base` on. They may lie outside the image."""
    chain, behind = layers[sweep.base : sweep.end + 1], list(lags(layers, sweep.base, sweep.end))
    heights = [sweep.rows * layer.scale // chain[0].scale for layer in chain]
    for strip in range(-(-(latent_height * chain[-1].scale + behind[-1]) // heights[-1])):
        yield [
            range(strip * height - lag, (strip + 1) * height - lag)
            for height, lag in zip(heights, behind, strict=True)
        ]


class Stream:
    """`kept` has the base and any middle, and `affines` each norm by the layer that applies it."""

    def __init__(
        self,
        layers: Layers,
        sweep: Sweep,
        conv: Convolver,
        kept: dict[int, Tensor],
        affines: dict[int, Tensor],
        latent_shape: torch.Size,
        device: torch.device,
    ) -> None:
        self._layers, self._sweep, self._conv, self._device = layers, sweep, conv, device
        self._kept, self._affines = kept, affines
        self._height, self._width = extent(layers, sweep, latent_shape)
        self._margin = margin(layers, sweep.base, sweep.end)

    def run(
        self,
        finish: Callable[[Sum, slice], None],
        between: Callable[[], None],
        *,
        base_in_arena: bool,
    ) -> None:
        """`finish` gets each strip of the last layer, with its rows."""
        layers, (base, end) = self._layers, self._sweep[:2]
        indices, middle = range(base + 1, end + 1), end - 1 if self._sweep.has_middle else None
        carries = {i: self._carry(i) for i in indices if layers[i].halo and i != middle}
        # A block that starts from the base can look its input up again. Others must hold it.
        looks_up = base_in_arena and not self._margin
        delays = {
            i: _Delay(self._rows_of(i - 2, 2))
            for i in indices
            if layers[i].closes and not (i - 2 == base and looks_up)
        }
        # Then the pass that gathers the statistics does the addition too.
        adds_last = layers[end].closes and layers[end].shortcut is None and end not in delays
        for strip in spans(layers, self._sweep, self._height):
            rows = {i: self._clipped(i, span) for i, span in enumerate(strip, base)}
            x = self._read(rows[base])
            for i in indices:
                if i + 1 in delays:
                    delays[i + 1].push(x, rows[i - 1].start)
                if i == middle:
                    x = self._kept[i][:, rows[i]]
                    continue
                x = self._window(i, x, strip[i - 1 - base], carries.get(i))  # frees the input
                between()
                x = self._convolve(i, x)
                between()
                if i in delays:
                    delays[i].add_to(x, rows[i].start, layers[i])
                elif layers[i].closes and not (adds_last and i == end):
                    _add(x, self._read(rows[i]), layers[i])
            x, inside = self._cropped(x, rows[end])
            if x.numel() and adds_last:
                finish(Sum(x, layers[end].added, self._read(inside)), inside)
            elif x.numel():
                finish(Sum(x, layers[end].owed), inside)
            del x

    def _read(self, rows: slice) -> Tensor:
        """From the base. A view, if that is in the arena and has no margin."""
        layer, x = self._layers[self._sweep.base], self._kept[self._sweep.base]
        if extra := self._margin * layer.scale:
            down = torch.arange(rows.start - extra, rows.stop - extra, device=x.device)
            across = torch.arange(-extra, x.shape[2] + extra, device=x.device)
            x = x[:, down[:, None] % x.shape[1], across % x.shape[2]]
        else:
            x = x[:, rows]
        return x.to(self._device, layer.dtype).contiguous()

    def _cropped(self, x: Tensor, rows: slice) -> tuple[Tensor, slice]:
        """The last layer's strip without the margin, and its rows in the image."""
        scale = self._layers[self._sweep.end].scale
        if not (extra := self._margin * scale):
            return x, rows
        top, bottom = max(rows.start, extra), min(rows.stop, self._height * scale - extra)
        x = x[:, top - rows.start : max(top, bottom) - rows.start, extra:-extra]
        return x.contiguous(), slice(top - extra, bottom - extra)

    def _window(self, index: int, x: Tensor, span: range, carry: Tensor | None) -> Tensor:
        """A convolution's input: the carried rows, then `x` activated, with the padding rows."""
        layer, source = self._layers[index], self._layers[index - 1]
        is_last = carry is not None and self._height * source.scale in span
        first, count = 0 if carry is None else 2, x.shape[1]
        window = self._rows_of(index - 1, first + count + is_last, layer.dtype)
        new = window[:, first : first + count]
        if layer.norm is not None and count:
            group_norm.apply(x, self._affines[index], silu=True, out=new)
        else:
            group_norm.settle(Sum(new.copy_(x), source.owed))
        if carry is None:
            return window
        window[:, :2] = carry
        if is_last:
            window[:, -1].zero_()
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

    def _carry(self, index: int) -> Tensor:
        return self._rows_of(index - 1, 2, self._layers[index].dtype).zero_()

    def _rows_of(self, index: int, count: int, dtype: torch.dtype | None = None) -> Tensor:
        layer = self._layers[index]
        shape = 1, count, self._width * layer.scale, layer.channels
        return torch.empty(shape, dtype=dtype or layer.dtype, device=self._device)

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


def _add(x: Tensor, skip: Tensor, layer: Layer) -> None:
    if not x.numel():
        return
    if layer.shortcut is None:
        group_norm.settle(Sum(x, layer.added, skip))
    else:
        pointwise.add_conv(x, skip, layer.shortcut)
