"""`labkit run --commits A..B`: a run for each commit, oldest first."""

import contextlib
import itertools
import uuid
from collections.abc import Iterator

from labkit.bench.commits.checkout import DoesNotRun
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.version import Version, Versions
from labkit.bench.sweep import select_cases
from labkit.cli.console import say
from labkit.errors import InputError
from labkit.results.cases import case_id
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
    reasons = []
    for number, commit in enumerate(commits, 1):
        say(f"[{number}/{len(commits)}] {versions.repository.title(commit)}")
        # One run alone is a blip to the history, so a step at either end needs a second.
        runs = 2 if number in (1, len(commits)) else 1
        try:
            with contextlib.closing(versions.start(commit)) as version:
                recorded += itertools.chain(*_runs(version, commit, store, ids, runs, resume))
        except DoesNotRun as reason:
            say(f"Skipped, since it does not run: {reason}")
            reasons.append(reason)
        versions.discard(commit)
    if len(reasons) == len(commits):
        raise InputError(f"none of these commits runs. The last: {reasons[-1]}")
    return recorded


def _runs(
    version: Version, commit: str, store: Store, ids: list[str], count: int, resume: bool
) -> Iterator[list[Row]]:
    outline = version.outline
    cases = select_cases(outline, ids)
    if resume:
        done = run_index.cases_at(store, outline.name, outline.device, commit)
        if not (cases := [case for case in cases if case_id(case) not in done]):
            say("It is recorded already.")
    for _ in range(count):
        waiting: list[list[Row]] = []  # until something has shown that the commit runs
        has_run, run = False, uuid.uuid4().hex
        for case in cases:
            rows = version.rows(case, run)
            has_run = has_run or any(row["status"] != "error" for row in rows)
            waiting.append(rows)
            while has_run and waiting:
                store._record(waiting[0])
                yield waiting.pop(0)
        if waiting:
            raise DoesNotRun(waiting[0][0]["reason"])
        version.close()
