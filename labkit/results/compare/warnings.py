"""The ways in which a headline misleads. Each gives its warnings in words, and names the cases."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from labkit import units
from labkit.errors import shortened
from labkit.results.compare.case_size import RANGES, TYPICAL_ELEMENTS
from labkit.results.compare.summary import JudgedCase, by_device, geomean, summarize, with_ratio
from labkit.results.compare.verdict import LEAST_CHANGE, MAD_TO_DEVIATION, has_check_off
from labkit.results.formatting import share_of
from labkit.results.result_rows import Row

_MOST_NAMED, _LONGEST_NAME, _LONGEST_LIST = 4, 120, 220
_MOST_OUTLIERS = 3
# An outlier stands this many robust deviations from the median and this far from the next case,
# and matters if it moves the headline by this much.
_OUTLIER_DEVIATIONS, _OUTLIER_GAP, _OUTLIER_PULL = 3, 2, 1.05
# A headline claims something from this ratio on. A trend with size is believed if the cases span
# this factor in size, and the speed-up moves by this factor over them.
_CLAIM, _TREND_SPAN, _TREND_CHANGE = 1.1, 4, 1.25
_DTYPE_GAP = 2
_DTYPE_NAMES = ("dtype", "precision", "type", "datatype", "data type", "data_type")
_CLOCK_GAP, _CPU_CLOCK_GAP = 1.03, 1.10  # as the timer flags a sample
_FLOOR_SHARE = 0.9  # a floor comes from measured ceilings, which are not exact
_FASTEST_BYTES_PER_S = 20e12  # above any GPU's L2 cache


def find_warnings(cases: Sequence[JudgedCase], baseline: str, candidate: str) -> list[str]:
    found = list(_left_out(cases))
    timed, devices = with_ratio(cases), by_device(cases)
    for device, group in devices.items():
        prefix = f"{device}: " if len(devices) > 1 else ""
        for check in (_outliers, _small_carry_it, _empty_ranges, _dtypes):
            found += [prefix + text for text in check(group)]
    if handed := [case for case in cases if case.pair.new.get("delegated") is True]:
        found.append(
            f"In {share_of(len(handed), len(cases), 'case')} {candidate} calls {baseline}'s own "
            f"code, which counts as measured: {_with_speedups(handed)}."
        )
    if trusted := [case for case in timed if has_check_off(case.pair.new)]:
        found.append(
            f"With check=False, nothing shows that {candidate} is right: {_named(trusted)}."
        )
    sides = {baseline: "old", candidate: "new"}
    return [*found, *_devices(cases, sides), *_clocks(timed, sides), *_below_floor(timed, sides)]


def empty_ranges(cases: Sequence[JudgedCase]) -> list[str]:
    """None are known to be empty while a case's size is unknown."""
    present = {case.range for case in cases}
    return [] if "" in present else [name for name in RANGES if name not in present]


def _left_out(cases: Sequence[JudgedCase]) -> Iterator[str]:
    by_reason = _grouped(cases, lambda case: case.row["reason"])
    for reason, group in list(by_reason.items())[: _MOST_NAMED + 1]:
        count = share_of(len(group), len(cases), "case")
        yield f"Left out {count}, since {reason}: {_named(group)}."
    if rest := [case for group in list(by_reason.values())[_MOST_NAMED + 1 :] for case in group]:
        yield f"Left out {len(rest)} more for other reasons: {_named(rest)}."


def _outliers(cases: Sequence[JudgedCase]) -> Iterator[str]:
    logs = [math.log(case.speedup) for case in cases]
    middle = statistics.median(logs)
    deviation = MAD_TO_DEVIATION * statistics.median(abs(log - middle) for log in logs)
    for sign in (1, -1):
        ordered = sorted(cases, key=lambda case: -sign * case.speedup)
        for count in range(min(_MOST_OUTLIERS, (len(cases) + 1) // 4), 0, -1):
            far, rest = ordered[:count], ordered[count:]
            if (
                (far[-1].speedup / rest[0].speedup) ** sign >= _OUTLIER_GAP
                and sign * (math.log(far[-1].speedup) - middle) > _OUTLIER_DEVIATIONS * deviation
                and (geomean(cases) / geomean(rest)) ** sign >= _OUTLIER_PULL
            ):
                what = "One outlier moves" if count == 1 else f"{count} outliers move"
                yield (
                    f"{what} the headline: without {_with_speedups(far)}, the geometric mean is "
                    f"{units.times(geomean(rest))}, not {units.times(geomean(cases))}."
                )
                break


def _small_carry_it(cases: Sequence[JudgedCase]) -> Iterator[str]:
    by_range = _grouped(cases, lambda case: case.range)
    present = [name for name in RANGES if name in by_range]
    if len(present) > 1:
        large = by_range[present[-1]]
        winning = [name for name in present if geomean(by_range[name]) > LEAST_CHANGE]
        if winning and geomean(large) < 1 / LEAST_CHANGE:
            losers = sorted((case for case in large if case.speedup < 1), key=lambda c: c.speedup)
            yield (
                f"Tiny cases carry the headline while large ones lose: those {winning[0]} elements "
                f"gain {units.times(geomean(by_range[winning[0]]))}, but those {present[-1]} run "
                f"at {units.times(geomean(large))}: {_with_speedups(losers)}."
            )
            return
    whole = summarize(cases)
    if whole.geomean > LEAST_CHANGE and whole.total_ratio < 1 / LEAST_CHANGE:
        losers = [case for case in cases if case.speedup < 1]
        losers.sort(key=lambda case: case.row["baseline_s"] - case.row["candidate_s"])
        yield (
            "Tiny cases carry the headline while large ones lose: in total time the speed-up is "
            f"{units.times(whole.total_ratio)}, because of {_with_speedups(losers)}."
        )


def _empty_ranges(cases: Sequence[JudgedCase]) -> Iterator[str]:
    """No suite covers every size. That misleads only if another size may reverse the headline."""
    empty, headline = empty_ranges(cases), geomean(cases)
    is_unclear = geomean(cases, "speedup_low") <= 1 <= geomean(cases, "speedup_high")
    if not empty or is_unclear or 1 / _CLAIM < headline < _CLAIM:
        return
    ends = [pick(cases, key=lambda case: case.size.elements) for pick in (min, max)]
    if empty == list(RANGES[1:]) and headline > 1:
        yield (
            f"No cases are in the size range {' or '.join(empty)}, and a gain on tiny cases may be "
            f"only overhead. The largest is {_named(ends[1:])}."
        )
        return
    sizes = [math.log(case.size.elements) for case in cases]
    if (span := max(sizes) - min(sizes)) < math.log(_TREND_SPAN):
        return
    slope, start = statistics.linear_regression(sizes, [math.log(case.speedup) for case in cases])
    reversed_in = [
        name
        for name in empty
        if not min(sizes) < (size := math.log(TYPICAL_ELEMENTS[name])) < max(sizes)
        and (start + slope * size) * math.log(headline) < 0
    ]
    if reversed_in and abs(slope) * span >= math.log(_TREND_CHANGE):
        yield (
            f"No cases are in the size range {' or '.join(reversed_in)}, where the trend with size "
            f"would reverse the headline: {_with_speedups(ends)}."
        )


def _dtypes(cases: Sequence[JudgedCase]) -> Iterator[str]:
    def dtype(case: JudgedCase) -> str:
        params = {key.lower(): value for key, value in case.pair.params.items()}
        return next((str(params[name]) for name in _DTYPE_NAMES if name in params), "")

    gains = {name: geomean(group) for name, group in _grouped(cases, dtype).items()}
    if gains and max(gains.values()) >= _DTYPE_GAP * min(gains.values()):
        high, low = (pick(gains, key=gains.__getitem__) for pick in (max, min))
        best = sorted((case for case in cases if dtype(case) == high), key=lambda c: -c.speedup)
        yield (
            f"One dtype's gain is far from another's: {units.times(gains[high])} in {high}, but "
            f"{units.times(gains[low])} in {low}. The baseline may only be weak in {high}: "
            f"{_with_speedups(best)}."
        )


def _devices(cases: Sequence[JudgedCase], sides: dict[str, str]) -> Iterator[str]:
    seen: dict[tuple[object, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for case in cases:
        for name, side in sides.items():
            if device := getattr(case.pair, side).get("device"):
                seen[case.pair.keys.get("suite"), case.pair.name][name].add(str(device))

    def apart(case: JudgedCase) -> str:
        devices = seen[case.pair.keys.get("suite"), case.pair.name]
        if len(devices) < 2 or set.intersection(*devices.values()):
            return ""
        return " and ".join(f"{name} on {', '.join(sorted(devices[name]))}" for name in sides)

    for text, group in list(_grouped(cases, apart).items())[:_MOST_NAMED]:
        yield f"The two sides ran on different devices, {text}: {_named(group)}."
    if len(mixed := by_device(cases)) > 1:
        gains = [
            f"{units.times(geomean(group))} on {device} ({_named(group, most=1)})"
            for device, group in list(mixed.items())[:_MOST_NAMED]
        ]
        yield f"Cases ran on different devices, which are not averaged: {'; '.join(gains)}."


def _clocks(cases: Sequence[JudgedCase], sides: dict[str, str]) -> Iterator[str]:
    def clock(row: Row) -> float:
        clocks = row.get("clocks")
        known = list(filter(units.known, clocks)) if isinstance(clocks, list) else []
        return statistics.median(known) if known else math.nan

    def differs(case: JudgedCase) -> bool:
        old, new = clock(case.pair.old), clock(case.pair.new)
        gap = _CLOCK_GAP if case.pair.old.get("clock_unit") == "MHz" else _CPU_CLOCK_GAP
        return old > gap * new or new > gap * old

    if group := list(filter(differs, cases)):
        rows = {name: getattr(group[0].pair, side) for name, side in sides.items()}
        first = " and ".join(
            f"{name} at {units.digits(clock(row))} {row.get('clock_unit', '')}".strip()
            for name, row in rows.items()
        )
        yield f"The two sides ran at different clocks, first {first}: {_named(group)}."
    metrics = {"device", "wall"}
    if group := [
        c for c in cases if {c.pair.old.get("metric"), c.pair.new.get("metric")} == metrics
    ]:
        yield f"The two sides used different clocks, device time and wall time: {_named(group)}."


def _below_floor(cases: Sequence[JudgedCase], sides: dict[str, str]) -> Iterator[str]:
    def floor_s(case: JudgedCase, row: Row) -> float:
        if units.known(row.get("floor_s")):
            return _FLOOR_SHARE * row["floor_s"]
        # Whatever the device and the dtype, each element is a byte that has to move.
        least_bytes = row.get("bytes", case.size.elements if case.size.counted else 0)
        return least_bytes / _FASTEST_BYTES_PER_S if row.get("has_unit", True) else 0

    for name, side in sides.items():
        rows = [(case, getattr(case.pair, side)) for case in cases]
        if group := [case for case, row in rows if row["median_s"] < floor_s(case, row)]:
            yield (
                f"A time of {name} is below the physical floor, so work may have been skipped, "
                f"served from a cache or not waited for: {_named(group)}."
            )


def _grouped(
    cases: Sequence[JudgedCase], key: Callable[[JudgedCase], str]
) -> dict[str, list[JudgedCase]]:
    """Those whose key is empty are in no group."""
    groups = defaultdict(list)
    for case in cases:
        if name := key(case):
            groups[name].append(case)
    return groups


def _with_speedups(cases: Sequence[JudgedCase]) -> str:
    return _named(cases, lambda case: f" ({units.times(case.speedup)})")


def _named(
    cases: Sequence[JudgedCase],
    more: Callable[[JudgedCase], str] = lambda _: "",
    most: int = _MOST_NAMED,
) -> str:
    names = list(dict.fromkeys(shortened(c.pair.name, _LONGEST_NAME) + more(c) for c in cases))
    most = min(most, 2) if sum(map(len, names[:most])) > _LONGEST_LIST else most
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if names[most:] else "")
