"""`labkit bisect`: the commit that made a suite slower."""

import contextlib
import json
import math

from labkit import units
from labkit.bench.commits.alternation import TIME_SHARE, alternate
from labkit.bench.commits.checkout import DoesNotRun
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.search import Search, Step, find_culprit
from labkit.bench.commits.version import Version, Versions
from labkit.bench.sweep import select_cases
from labkit.cli.console import say, stdout_to_stderr
from labkit.cli.handlers.commits.versions import start
from labkit.errors import Failure, InputError
from labkit.results import formatting
from labkit.results.cases import Case, case_id
from labkit.results.compare.gate import Change, Gate
from labkit.results.result_rows import Row

_MOST_LISTED = 10
_LEAST_SHARE = 0.7  # of the whole slowdown; under it, other commits have a part too


def bisect(
    versions: Versions, good_ref: str, bad_ref: str, ids: list[str], percent: float, as_json: bool
) -> None:
    repository = versions.repository
    good, bad = map(repository.commit, (good_ref, bad_ref))
    if good == bad or not repository.is_ancestor(good, bad):
        raise InputError(f"{good_ref} is not an ancestor of {bad_ref}: the good commit goes first")
    with stdout_to_stderr(), versions:
        reference = start(versions, good, good_ref, TIME_SHARE)
        with contextlib.closing(start(versions, bad, bad_ref, TIME_SHARE)) as last:
            cases = select_cases(last.outline, ids)
            worst = _most_slowed(reference, last, cases, versions.variants)
        say(f"Following {worst.subject}: {worst.words}")
        # One process for the good commit throughout, so that all times have the same unit.
        versions.variants = [worst.row["variant"]]
        search = Search(lambda commit: _time(versions, reference, commit, worst.row), percent / 100)
        search.tell(good, 1.0)
        search.tell(bad, 1 + worst.share)
        step = find_culprit(search, repository, good, bad)

    is_found = step is not None and step.is_certain and len(step.suspects) == 1
    whole = search.change(good, bad)
    if as_json:
        commit = step.suspects[0] if step and is_found else None
        facts = {
            "commit": commit,
            "subject": commit and repository.subject(commit),
            "suspects": step.suspects if step else [],
            "change": step and step.change,
            "whole_change": whole,
            **{name: worst.row[name] for name in ("case", "variant", "device")},
            "skipped": search.skipped,
        }
        print(json.dumps(facts, indent=1))
    elif step is not None:
        _print(step, repository, worst, whole, is_found)
    if step is None:
        raise Failure(f"{bad_ref} is not over {percent:g}% slower than {good_ref}")
    if not is_found:
        cause = "commits that do not run hide" if step.is_certain else "the noise hides"
        raise Failure(f"{cause} which commit it is")


def _most_slowed(good: Version, bad: Version, cases: list[Case], variants: list[str]) -> Change:
    compared, reasons = [], []
    for number, case in enumerate(cases, 1):
        say(f"[{number}/{len(cases)}] {case_id(case)}")
        for change, reason in _changes(good, bad, case):
            if not variants or change.row["variant"] in variants:
                reasons.append(reason)
                compared += [] if reason else [change]
    if not compared:
        raise InputError(f"no result of the two commits can be compared: {reasons[0]}")
    return max(compared, key=lambda change: change.share)


def _time(versions: Versions, reference: Version, commit: str, like: Row) -> float | None:
    """As a multiple of the reference's, with which it alternates."""
    title = versions.repository.title(commit)
    try:
        with contextlib.closing(versions.start(commit, TIME_SHARE)) as version:
            changes = _changes(reference, version, like["params"])
        change, reason = next(each for each in changes if each[0].row["variant"] == like["variant"])
    except DoesNotRun as error:
        reason = str(error)
    if reason:
        say(f"{title}: skipped, since {reason}")
        return None
    say(f"{title}: {units.seconds(change.row['median_s'])} ({units.change(change.share)})")
    return 1 + change.share


def _changes(old: Version, new: Version, case: Case) -> list[tuple[Change, str]]:
    """Each variant's, and why it cannot be compared."""
    before, after = alternate(old, new, case)
    gate = Gate(before)
    return [(change, _why_apart(change, gate)) for change in map(gate.judge, after)]


def _why_apart(change: Change, gate: Gate) -> str:
    row = change.row
    if not row["n"]:
        return f"{row['variant']} is {row['status']}: {row['reason']}".removesuffix(": ")
    if math.isnan(change.earlier_s):
        absent = gate.earlier_failure(row) or f"there is no {row['variant']}"
        return change.unlike or f"at the good commit, {absent}"
    return ""


def _print(step: Step, repository: Repository, worst: Change, whole: float, is_found: bool) -> None:
    count = len(step.suspects)
    which = "is" if is_found else "is probably" if count == 1 else f"is one of these {count}"
    say(f"The first slow commit {which}:")
    for commit in step.suspects[-_MOST_LISTED:]:
        say(f"  {repository.title(commit)}")
    say(f"It made {worst.subject} {units.times(1 + step.change)} slower.")
    if math.log1p(step.change) < _LEAST_SHARE * math.log1p(whole):
        say(f"The whole range is {units.times(1 + whole)} slower, so other commits have a part.")
    say(
        formatting.conditions(
            worst.row | {"environment": worst.row["environment"] | {"commit": None}}
        )
    )
