"""An optimization plan: phases, the techniques that each switches on, and targets, in TOML."""

import graphlib
import math
import operator
import re
from pathlib import Path
from typing import Any, NamedTuple

from labkit import text_files, toml_file
from labkit.errors import InputError
from labkit.toml_file import Table

STATISTICS = ("mean", "median", "max", "std")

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
    switch_off: tuple[str, ...]  # in its ablation, if the plan names those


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
    ablation: bool  # whether each phase is also judged by switching it off in the finished work
    alone_case: str  # the one case that techniques are timed alone on, if not on all

    @property
    def finished(self) -> set[str]:
        """The techniques that are on after the last phase."""
        return {name for phase in self.phases if not phase.skip for name in phase.techniques}

    def switched_off(self, phase: Phase) -> set[str]:
        """In its ablation. What the other phases need stays on, or it would get their credit."""
        own = set(phase.techniques)
        needed = own.intersection(
            name for other in self.finished - own for name in self.techniques[other].needs
        )
        return set(phase.switch_off) or own - needed


def read_plan(path: Path) -> Plan:
    with toml_file.reading(path, "the plan") as top:
        return _plan(path, top)


def _plan(path: Path, top: Table) -> Plan:
    title = top.text("title", path.stem)
    names = [top.text(key) for key in ("suite", "baseline", "beside", "candidate")]
    ablation = top.take("ablation", bool, "true or false", False)
    alone_case = top.text("alone_case", "")
    described = top.take("techniques", dict, "a table", {})
    listed = top.take("phase", list, "a list of [[phase]] tables", [])
    overall = Table(top.take("overall", dict, "a table", {}), "[overall]")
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
    shares = {name: _share(overall, name) for name in STATISTICS}
    lower_by = {name: share for name, share in shares.items() if share is not None}
    bounds = {name: _bound(name, value) for name, value in overall.rest.items()}
    techniques = _techniques(described, phases)
    suite, baseline, beside, candidate = names
    plan = Plan(
        path, title, suite, baseline, beside, candidate, techniques, phases, after, lower_by,
        bounds, ablation, alone_case,
    )  # fmt: skip
    for phase in phases:
        if phase.switch_off and not ablation:
            raise InputError(f"switch_off in {phase.name} needs ablation = true at the top")
        if unknown := [name for name in phase.switch_off if name not in plan.finished]:
            raise InputError(
                f"{phase.name} switches off {text_files.quoted(unknown[0])}, which no phase has"
            )
    return plan


def _phase(values: object, number: int) -> Phase:
    table = Table(values, f"phase {number}")
    phase = Phase(
        table.text("name", f"Phase {number}"),
        table.names("techniques"),
        table.text("variant"),
        _share(table, "time_saved"),
        table.text("skip", ""),
        table.text("case", ""),
        table.names("switch_off"),
    )
    table.close()
    if not (phase.techniques or phase.variant or phase.skip):
        raise InputError(f"phase {number} needs techniques or a variant")
    return phase


def _techniques(described: dict[str, Any], phases: tuple[Phase, ...]) -> dict[str, Technique]:
    used = [name for phase in phases if not phase.skip for name in phase.techniques]
    techniques = {}
    for name in dict.fromkeys([*described, *used]):
        table = Table(described.get(name, {}), f"the technique {text_files.quoted(name)}")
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
            raise InputError(f"a technique needs {text_files.quoted(name)}, which is no technique")
        needs = techniques[name].needs
        needs = needs.union(*(techniques[other].needs for other in needs))
        techniques[name] = techniques[name]._replace(needs=needs)
    return techniques


def _share(table: Table, key: str) -> float | None:
    value = table.take(key, str | int | float, 'a share such as "25%"')
    if value is None:
        return None
    match = re.fullmatch(_NUMBER, str(value).strip())
    share = _number(match) if match else math.nan
    if not 0 <= share < 1:
        raise InputError(
            f'{key} in {table.where} must be a share under 100%, such as "25%" or 0.25, '
            f"not {text_files.quoted(value)}"
        )
    return share


def _bound(name: str, value: object) -> Bound:
    text = " ".join(str(value).lower().split())
    for comparison in filter(text.startswith, _COMPARISONS):
        if match := re.fullmatch(_NUMBER, text.removeprefix(comparison).strip()):
            return Bound(text, comparison, _number(match))
    raise InputError(
        f'{name} in [overall] must be like "above 90%", "under 5%", "at least 40" or "at most 2", '
        f"not {text_files.quoted(value)}"
    )


def _number(match: re.Match[str]) -> float:
    return float(match[1]) / (100 if match[2] else 1)
