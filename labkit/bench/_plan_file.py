"""An optimization plan: phases, the techniques that each switches on, and targets, in TOML."""

import graphlib
import math
import operator
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from labkit import _text
from labkit._errors import InputError

STATISTICS = ("mean", "median", "max", "std")

_MAX_BYTES = 2**16
_MAX_LINES = 64  # each is a variant to time
_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?(?:e-?\d{1,2})?)\s*(%?)"
_COMPARISONS = {
    "above": operator.gt, ">": operator.gt, "at least": operator.ge, ">=": operator.ge,
    "under": operator.lt, "<": operator.lt, "at most": operator.le, "<=": operator.le,
}  # fmt: skip


class Technique(NamedTuple):
    about: str
    needs: frozenset[str]  # and all that those need
    variant: str | None


class Phase(NamedTuple):
    name: str
    techniques: tuple[str, ...]
    variant: str | None
    time_saved: float | None  # of the phase before
    skip: str
    case: str  # how its own case differs from the suite's first, if it has one


class Bound(NamedTuple):
    text: str
    comparison: str
    limit: float

    def holds(self, value: float) -> bool:
        return _COMPARISONS[self.comparison](value, self.limit)


class Plan(NamedTuple):
    path: Path
    title: str
    suite: str | None
    baseline: str | None
    beside: str | None
    candidate: str | None
    techniques: dict[str, Technique]
    phases: tuple[Phase, ...]
    after: str  # the phase that the overall targets are for
    lower_by: dict[str, float]  # by statistic
    bounds: dict[str, Bound]  # by figure


def read_plan(path: Path) -> Plan:
    with _text.reading(path, _MAX_BYTES) as text:
        try:
            return _plan(path, _Table(tomllib.loads(text.stream.read()), "the plan"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"it is not valid TOML: {error}") from None
        except RecursionError:
            raise InputError("it is nested too deeply") from None


class _Table:
    """Hands out its values by type, and then knows which nobody asked for."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{where} must be a table, not {_text.quoted(values)}")
        self.rest, self.where = dict(values), where
        self._asked: list[str] = []

    def take(self, key: str, kind: Any, what: str, default: Any = None) -> Any:
        self._asked.append(key)
        value = self.rest.pop(key, default)
        if value is not None and (not isinstance(value, kind) or isinstance(value, bool)):
            raise InputError(f"{key} in {self.where} must be {what}, not {_text.quoted(value)}")
        return value

    def text(self, key: str, default: str | None = None) -> Any:
        value = self.take(key, str | int, "text", default)
        return None if value is None else str(value).replace("\xa0", " ").strip()

    def names(self, key: str) -> tuple[str, ...]:
        names = self.take(key, list, 'a list such as ["a", "b"]', [])
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{key} in {self.where} must hold names in quotes")
        return tuple(dict.fromkeys(name.strip() for name in names))

    def share(self, key: str) -> float | None:
        value = self.take(key, str | int | float, 'a share such as "25%"')
        if value is None:
            return None
        match = re.fullmatch(_NUMBER, str(value).strip())
        share = _number(match) if match else math.nan
        if not 0 <= share < 1:
            raise InputError(
                f'{key} in {self.where} must be a share under 100%, such as "25%" or 0.25, '
                f"not {_text.quoted(value)}"
            )
        return share

    def close(self) -> None:
        if self.rest:
            key = _text.quoted(next(iter(self.rest)))
            raise InputError(
                f"{self.where} has no setting {key}; it takes {', '.join(self._asked)}"
            )


def _plan(path: Path, top: _Table) -> Plan:
    title = top.text("title", path.stem)
    names = [top.text(key) for key in ("suite", "baseline", "beside", "candidate")]
    described = top.take("techniques", dict, "a table", {})
    listed = top.take("phase", list, "a list of [[phase]] tables", [])
    overall = _Table(top.take("overall", dict, "a table", {}), "[overall]")
    top.close()
    if len(described) + len(listed) > _MAX_LINES:
        raise InputError(f"it has more than {_MAX_LINES} phases and techniques")
    phases = tuple(_phase(values, number) for number, values in enumerate(listed, 1))
    measured = [phase.name for phase in phases if not (phase.skip or phase.case)]
    if not measured:
        raise InputError("it has no [[phase]] to measure on the suite's cases")
    if len({phase.name for phase in phases}) < len(phases):
        raise InputError("two phases have the same name")
    after = overall.text("after", measured[-1])
    if after not in measured:
        raise InputError(f"after in [overall] must be one of {', '.join(measured)}, not {after!r}")
    shares = {name: overall.share(name) for name in STATISTICS}
    lower_by = {name: share for name, share in shares.items() if share is not None}
    bounds = {name: _bound(name, value) for name, value in overall.rest.items()}
    techniques = _techniques(described, phases)
    suite, baseline, beside, candidate = names
    return Plan(
        path, title, suite, baseline, beside, candidate, techniques, phases, after, lower_by, bounds
    )


def _phase(values: object, number: int) -> Phase:
    table = _Table(values, f"phase {number}")
    phase = Phase(
        table.text("name", f"Phase {number}"),
        table.names("techniques"),
        table.text("variant"),
        table.share("time_saved"),
        table.text("skip", ""),
        table.text("case", ""),
    )
    table.close()
    if not (phase.techniques or phase.variant or phase.skip):
        raise InputError(f"phase {number} needs techniques or a variant")
    return phase


def _techniques(described: dict[str, Any], phases: tuple[Phase, ...]) -> dict[str, Technique]:
    used = [name for phase in phases if not phase.skip for name in phase.techniques]
    techniques = {}
    for name in dict.fromkeys([*described, *used]):
        table = _Table(described.get(name, {}), f"the technique {_text.quoted(name)}")
        needs = frozenset(table.names("needs"))
        techniques[name] = Technique(table.text("about", ""), needs, table.text("variant"))
        table.close()
        if len(techniques) > _MAX_LINES:
            raise InputError(f"it has more than {_MAX_LINES} phases and techniques")
    try:
        graph = {name: technique.needs for name, technique in techniques.items()}
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"techniques need each other: {' → '.join(error.args[1])}") from None
    for name in order:
        if name not in techniques:
            raise InputError(f"a technique needs {_text.quoted(name)}, which is no technique")
        needs = techniques[name].needs
        needs = needs.union(*(techniques[other].needs for other in needs))
        techniques[name] = techniques[name]._replace(needs=needs)
    return techniques


def _bound(name: str, value: object) -> Bound:
    text = " ".join(str(value).lower().split())
    for comparison in filter(text.startswith, _COMPARISONS):
        if match := re.fullmatch(_NUMBER, text.removeprefix(comparison).strip()):
            return Bound(text, comparison, _number(match))
    raise InputError(
        f'{name} in [overall] must be like "above 90%", "under 5%", "at least 40" or "at most 2", '
        f"not {_text.quoted(value)}"
    )


def _number(match: re.Match[str]) -> float:
    return float(match[1]) / (100 if match[2] else 1)
