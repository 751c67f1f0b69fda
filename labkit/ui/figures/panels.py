"""Which cases belong on one line, in a plot against one of their parameters."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from labkit.results.cases import Case, case_id

# How another parameter goes along a line: it stays, it keeps its ratio to the plotted one, as the
# sides of a square matrix do, or it keeps their product, as a batch of a fixed number of tokens.
_STAYS, _RATIO, _PRODUCT = range(3)
_MOST_TIED = 4  # parameters that are tried in each of those ways


class Panel(NamedTuple):
    title: str  # what its cases share, where others differ
    cases: list[Case]  # in the order of the axis
    is_joined: bool = True


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def value_label(value: object) -> str:
    return value if isinstance(value, str) else case_id({"_": value}).removeprefix("_=")


def varying(cases: Sequence[Case]) -> list[str]:
    names = dict.fromkeys(name for case in cases for name in case)
    return [name for name in names if len({repr(case.get(name)) for case in cases}) > 1]


def panels(cases: Sequence[Case], x: str) -> list[Panel]:
    """As few lines as there can be. The cases that share a line with no other come last."""
    cases = [case for case in cases if x in case]
    if all(is_number(case[x]) for case in cases):
        cases.sort(key=lambda case: case[x])
    fewest = max(Counter(repr(case[x]) for case in cases).values(), default=0)
    best: dict[tuple[str, ...], list[Case]] = {}
    for ways in _ways(cases, x):
        lines: dict[tuple[str, ...], list[Case]] = {}
        for case in cases:
            shared = tuple(_kept(case, name, way, x) for name, way in ways.items())
            lines.setdefault(shared, []).append(case)
        has_no_step_in_place = all(
            len({repr(c[x]) for c in on}) == len(on) for on in lines.values()
        )
        if not best or (has_no_step_in_place and len(lines) < len(best)):
            best = lines
        if len(best) <= fewest:
            break
    found = [Panel(", ".join(filter(None, key)), on) for key, on in best.items() if len(on) > 1]
    if alone := [on[0] for on in best.values() if len(on) == 1]:
        found.append(Panel("other cases" if found else "", alone, is_joined=False))
    return found


def longest_line(every: Sequence[Panel]) -> int:
    return max(len(panel.cases) if panel.is_joined else 1 for panel in every)


def best_axis(cases: Sequence[Case]) -> str | None:
    """The parameter with the longest line, and a number before any other."""
    names = varying(cases) or list(cases[0] if cases else ())
    numbers = [name for name in names if all(is_number(case.get(name, 0)) for case in cases)]
    return max(numbers or names, key=lambda name: longest_line(panels(cases, name)), default=None)


def _ways(cases: Sequence[Case], x: str) -> Iterator[dict[str, int]]:
    """First with every other parameter staying."""

    def is_size(name: str) -> bool:
        return all(is_number(case.get(name)) and case[name] > 0 for case in cases)

    others = [name for name in varying(cases) if name != x]
    tied = list(filter(is_size, others))[:_MOST_TIED] if is_size(x) else []
    for ways in itertools.product((_STAYS, _RATIO, _PRODUCT), repeat=len(tied)):
        yield dict.fromkeys(others, _STAYS) | dict(zip(tied, ways, strict=True))


def _kept(case: Case, name: str, way: int, x: str) -> str:
    """In words, such as "dtype=bf16" or "n=4·m"."""
    if way == _STAYS:
        return case_id({name: case[name]}) if name in case else ""
    if way == _PRODUCT:
        return f"{name}={case[name] * case[x]:.9g}/{x}"
    if case[name] < case[x]:
        return f"{name}={x}/{case[x] / case[name]:.9g}"
    return f"{name}={x}" if case[name] == case[x] else f"{name}={case[name] / case[x]:.9g}·{x}"
