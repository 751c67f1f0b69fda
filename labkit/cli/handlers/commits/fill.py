"""`labkit run --commits A..B`: a run for each commit."""

import contextlib
import uuid
from collections.abc import Iterator

from labkit.bench.commits.checkout import DoesNotRun
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.version import Version, Versions
from labkit.bench.sweep import select_cases
from labkit.cli.console import say
from labkit.errors import InputError
from labkit.results.cases import Case, case_id
from labkit.results.result_rows import Row
from labkit.results.store import run_index
from labkit.results.store.store import Store


def commits_in(repository: Repository, text: str) -> list[str]:
    first, dots, last = text.strip().partition("..")
    if not dots or not first or last.startswith("."):
        raise InputError(f"--commits takes a range such as main~20..main, not {text!r}")
    commits = repository.line(repository.commit(first), repository.commit(last or "HEAD"))
    if not commits:
        raise InputError(f"there is no commit in {text}: the older one goes first")
    return commits


def fill(
    versions: Versions, commits: list[str], store: Store, ids: list[str], *, resume: bool
) -> list[Row]:
    recorded: list[Row] = []
    cases: dict[str, list[Case]] = {}  # by commit; none where there is nothing to measure
    reasons: dict[str, DoesNotRun] = {}
    order = _order(commits)
    for number, commit in enumerate(order, 1):
        if commit not in reasons and cases.get(commit, True):
            say(f"[{number}/{len(order)}] {versions.repository.title(commit)}")
            try:
                with contextlib.closing(versions.start(commit)) as version:
                    if commit not in cases:
                        cases[commit] = _cases(version, commit, ids, store if resume else None)
                    recorded += _run(version, cases[commit], store)
            except DoesNotRun as reason:
                say(f"Skipped, since it does not run: {reason}")
                reasons[commit] = reason
        if commit not in order[number:]:
            versions.discard(commit)
    if not recorded and len(reasons) == len(commits):
        raise InputError(f"none of these commits runs. The last: {reasons[commits[-1]]}")
    return recorded


def _order(commits: list[str]) -> list[str]:
    """One run alone is a blip to the history, so a step at either end needs a second run there.

    The two are far apart, or one burst of noise would cover both and look like a step.
    """
    first, last, middle = commits[0], commits[-1], len(commits) // 2
    return [last, *commits[:middle], first, *commits[middle:]] if middle else commits


def _cases(version: Version, commit: str, ids: list[str], resumed: Store | None) -> list[Case]:
    outline = version.outline
    done = run_index.cases_at(resumed, outline.name, outline.device, commit) if resumed else set()
    if not (cases := [case for case in select_cases(outline, ids) if case_id(case) not in done]):
        say("It is recorded already.")
    return cases


def _run(version: Version, cases: list[Case], store: Store) -> Iterator[Row]:
    waiting: list[list[Row]] = []  # until something has shown that the commit runs
    has_run, run = False, uuid.uuid4().hex
    for case in cases:
        waiting.append(version.rows(case, run))
        has_run = has_run or any(row["status"] != "error" for row in waiting[-1])
        while has_run and waiting:
            store._record(waiting[0])
            yield from waiting.pop(0)
    if waiting:
        raise DoesNotRun(waiting[0][0]["reason"])
