"""Which activations to keep, where, and how tall each sweep's strips are.

Keeping an activation spares the sweeps after it from computing it again, and leaves less memory for
their strips. Going from one kept activation to the next is a leg, and the best schedule is the
shortest path of legs that fit.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from labkit import devices
from labkit.decode import _footprint
from labkit.decode._layers import Layers, lags
from labkit.decode._stream import Sweep, extent
from labkit.decode._sweep import in_arena
from labkit.ops import attention

_Stop = tuple[int, bool]  # a kept layer, and whether it is outside the arena


class Schedule(NamedTuple):
    sweeps: tuple[Sweep, ...]
    arena_bytes: int
    host_bytes: int
    size_bytes: int  # on the device, the arena included
    tile: int  # the side of a square of the widest pixels, with as many bytes as its largest strip


class _Leg(NamedTuple):
    start: _Stop
    stop: _Stop
    sweeps: tuple[Sweep, ...]
    arena_bytes: int
    host_bytes: int


class _Rates(NamedTuple):
    """Rough figures. They only rank schedules, which all give the same pixels."""

    flops_per_s: float
    bytes_per_s: float
    call_s: float  # to launch one layer on one strip
    host_bytes_per_s: float = 8e9  # across the bus, from pageable memory


class Scheduler:
    """For one item of one size. It spills to the host only if `host_bytes` allows."""

    def __init__(
        self, layers: Layers, shape: torch.Size, device: torch.device, host_bytes: float
    ) -> None:
        self._layers, self._shape, self._device = layers, shape, device
        self._height, self._width = shape[2:]
        self._rates = _rates(device, layers[-1].dtype)
        each = functools.cache(functools.partial(_footprint.layer_bytes, layers, device=device))
        self._legs = [leg for leg in self._all_legs(host_bytes > 0) if leg.host_bytes <= host_bytes]
        self._arenas = sorted({leg.arena_bytes for leg in self._legs})
        sweeps = {sweep for leg in self._legs for sweep in leg.sweeps}
        self._live = {
            sweep: _footprint.sweep_bytes(layers, sweep, each, shape, device) for sweep in sweeps
        }

    @functools.cached_property
    def least_bytes(self) -> int:
        def peaks_bytes(leg: _Leg) -> list[float]:
            return [self._live[sweep].at(1) for sweep in leg.sweeps]

        totals = []
        for arena_bytes in self._arenas:
            live_bytes, legs = self._shortest(arena_bytes, peaks_bytes, max)
            if legs:
                totals.append(arena_bytes + _footprint.reserved_bytes(live_bytes, self._device))
        return min(totals)

    def fastest(self, budget_bytes: float, tile: int) -> Schedule | None:
        """No strip has more bytes than `tile` × `tile` of the widest pixels at full resolution."""
        tile_bytes = tile**2 * widest_pixel_bytes(self._layers)
        best_s, best = math.inf, None
        for arena_bytes in self._arenas:
            if arena_bytes > budget_bytes:
                break
            room_bytes = _footprint.live_bytes(budget_bytes - arena_bytes, self._device)
            fit = functools.cache(functools.partial(self._fitted, room_bytes, tile_bytes))
            times_s = functools.partial(self._times_s, fit)
            time_s, legs = self._shortest(arena_bytes, times_s, operator.add)
            if time_s < best_s:
                best_s, best = time_s, self._schedule(legs, fit)
        return best

    def _schedule(self, legs: list[_Leg], fit: Callable[[Sweep], tuple[float, int]]) -> Schedule:
        rows = {sweep: fit(sweep)[1] for leg in legs for sweep in leg.sweeps}
        live_bytes = max(self._live[sweep].at(count) for sweep, count in rows.items())
        arena_bytes = max(leg.arena_bytes for leg in legs)
        sweeps = tuple(sweep._replace(rows=count) for sweep, count in rows.items())
        strip_bytes = max(
            self._row_bytes(sweep) * min(sweep.rows, self._height * self._layers[sweep.base].scale)
            for sweep in sweeps
            if self._layers[sweep.end].attention is None
        )
        return Schedule(
            sweeps,
            arena_bytes,
            max(leg.host_bytes for leg in legs),
            arena_bytes + _footprint.reserved_bytes(live_bytes, self._device),
            max(1, math.isqrt(strip_bytes // widest_pixel_bytes(self._layers))),
        )

    def _shortest(
        self,
        arena_bytes: int,
        costs: Callable[[_Leg], list[float]],
        join: Callable[[float, float], float],
    ) -> tuple[float, list[_Leg]]:
        paths: dict[_Stop, tuple[float, list[_Leg]]] = {(0, True): (0.0, [])}
        for leg in self._legs:  # by their starts, so each start's path is final
            if leg.arena_bytes <= arena_bytes and leg.start in paths:
                total, legs = paths[leg.start]
                total = functools.reduce(join, costs(leg), total)
                if total < paths.get(leg.stop, (math.inf,))[0]:
                    paths[leg.stop] = total, [*legs, leg]
        return paths.get((len(self._layers) - 1, True), (math.inf, []))

    def _all_legs(self, spills: bool) -> Iterator[_Leg]:
        layers, last = self._layers, len(self._layers) - 1
        for base in (index for index in range(last) if not layers[index].opens):
            for outside in (False, True) if spills and base else (not base,):
                measures: list[Sweep] = []
                for end in range(base + 1, last + 1):
                    if layers[end].attention is not None:
                        if end == base + 1 and not outside:
                            yield self._attention_leg(end)
                        break
                    if not layers[end].opens:
                        yield from self._legs_between((base, outside), end, measures, spills)
                    if end < last and layers[end + 1].norm is not None:
                        measures = [*measures, Sweep(base, end)]

    def _legs_between(
        self, start: _Stop, end: int, measures: list[Sweep], spills: bool
    ) -> Iterator[_Leg]:
        base, outside = start
        held_bytes, new_bytes = self._kept_bytes(base) * bool(base), self._kept_bytes(end)
        arena_bytes, host_bytes = (0, held_bytes) if outside else (held_bytes, 0)
        # With circular padding, the bottom margin reads the top rows again.
        may_overwrite = not self._layers[-1].wraps
        in_place = may_overwrite and bool(base) and self._is_like(base, end)

        def leg(into: str, outside: bool, arena_bytes: int, host_bytes: int) -> _Leg:
            sweeps = *measures, Sweep(base, end, into)
            return _Leg(start, (end, outside), sweeps, arena_bytes, host_bytes)

        if end == len(self._layers) - 1:
            yield leg("image", True, arena_bytes, host_bytes)
            return
        if in_place:
            yield leg("base", outside, arena_bytes, host_bytes)
        if outside or not in_place:
            yield leg("arena", False, arena_bytes + new_bytes, host_bytes)
        if spills and not (outside and in_place):
            yield leg("host", True, arena_bytes, host_bytes + new_bytes)
        if may_overwrite and self._layers[end].closes and self._is_like(end - 1, end):
            into = "base" if in_place and not outside else "middle"
            sweeps = *measures[:-1], Sweep(base, end - 1, "arena"), Sweep(base, end, into, True)
            yield _Leg(start, (end, False), sweeps, arena_bytes + new_bytes, host_bytes)

    def _attention_leg(self, end: int) -> _Leg:
        keys = attention.padded(self._height * self._width)
        arena_bytes = self._kept_bytes(end) + in_arena(keys * self._layers[end].pixel_bytes)
        return _Leg((end - 1, False), (end, False), (Sweep(end - 1, end, "base"),), arena_bytes, 0)

    def _fitted(self, room_bytes: float, tile_bytes: int, sweep: Sweep) -> tuple[float, int]:
        """The time that a sweep takes with the tallest strips that fit, and their rows."""
        layers, live, rates = self._layers, self._live[sweep], self._rates
        if live.at(1) > room_bytes:
            return math.inf, 0
        most_rows = max(1, int(min((room_bytes - live.fixed_bytes) / live.row_bytes, 2**62)))
        if layers[sweep.end].attention is not None:
            count = self._height * self._width
            queries = min(most_rows, attention.chunk_queries(1, count, self._device))
            reading_s = 2 * self._kept_bytes(sweep.end) / rates.bytes_per_s
            return count / queries * (2 * rates.call_s + reading_s), queries

        chain, base_scale = layers[sweep.base + 1 : sweep.end + 1], layers[sweep.base].scale
        most_rows = min(most_rows, max(1, tile_bytes // self._row_bytes(sweep)))
        *_, lag = lags(layers, sweep.base, sweep.end)
        height, width = extent(layers, sweep, self._shape)
        all_rows = height * base_scale + -(-lag * base_scale // chain[-1].scale)
        strips = -(-all_rows // most_rows)
        time_s = self._kept_bytes(sweep.end) * 2 * (sweep.into != "") / rates.bytes_per_s
        for index, layer in enumerate(chain, sweep.base + 1):
            if layer.conv is not None and not (sweep.has_middle and index == sweep.end - 1):
                rows = height * layer.scale + 4 * strips * layer.upsample
                products = rows * width * layer.scale * layer.conv.weight.numel()
                time_s += 2 * products * (4 / 9 if layer.upsample else 1) / rates.flops_per_s
                time_s += strips * (rates.call_s + layer.conv.weight.nbytes / rates.bytes_per_s)
        return time_s, -(-all_rows // strips)

    def _times_s(self, fit: Callable[[Sweep], tuple[float, int]], leg: _Leg) -> list[float]:
        return [*(fit(sweep)[0] for sweep in leg.sweeps), self._transfers_s(leg)]

    def _transfers_s(self, leg: _Leg) -> float:
        if not leg.host_bytes:
            return 0.0
        (base, reads), (end, writes) = leg.start, leg.stop
        moved_bytes = reads * len(leg.sweeps) * self._kept_bytes(base)
        return (moved_bytes + writes * self._kept_bytes(end)) / self._rates.host_bytes_per_s

    def _row_bytes(self, sweep: Sweep) -> int:
        """The largest strip that one row of the base becomes."""
        chain = self._layers[sweep.base : sweep.end + 1]
        return max(layer.row_bytes(self._width) * layer.scale for layer in chain) // chain[0].scale

    def _kept_bytes(self, index: int) -> int:
        layer = self._layers[index]
        return in_arena(self._height * layer.scale * layer.row_bytes(self._width))

    def _is_like(self, one: int, other: int) -> bool:
        a, b = self._layers[one], self._layers[other]
        return (a.scale, a.channels, a.dtype) == (b.scale, b.channels, b.dtype)


def one_pixel_bytes(layers: Layers) -> int:
    """An arena that holds any schedule's two activations, for a 1×1 latent."""
    return 2 * in_arena(max(attention.padded(x.scale**2) * x.pixel_bytes for x in layers))


def widest_pixel_bytes(layers: Layers) -> int:
    return max(layer.pixel_bytes for layer in layers if layer.scale == layers[-1].scale)


def _rates(device: torch.device, dtype: torch.dtype) -> _Rates:
    if device.type != "cuda":
        per_thread = 4e10 if devices.cpu_has_arithmetic(dtype) else 2e9
        return _Rates(per_thread * torch.get_num_threads(), 5e9, 2e-4)
    units = devices.multiprocessors(device)
    return _Rates(units * 4e12 / dtype.itemsize, units * 1.5e10, 1e-4)
