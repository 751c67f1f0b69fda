"""`labkit run`: progress on standard error, and then the rows as a table or as JSON."""

import contextlib
import functools
import gc
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from labkit.bench.commits.alternation import TIME_SHARE, Alternation
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.version import Versions
from labkit.bench.fleet import ray_cluster
from labkit.bench.fleet.dispatch import Fleet
from labkit.bench.runner import Run, table
from labkit.bench.suite import Suite
from labkit.bench.sweep import Here, Outline, Sweep, Workers, select_cases
from labkit.cli.console import say, stdout_to_stderr
from labkit.cli.handlers.against import Against, stored_gate, threshold_percent
from labkit.cli.handlers.commits.against import AgainstCommit
from labkit.cli.handlers.commits.fill import commits_in, fill
from labkit.cli.handlers.commits.versions import start, versions_of
from labkit.cli.handlers.compare import print_summary
from labkit.cli.handlers.history import history
from labkit.cli.handlers.result_table import print_rows
from labkit.errors import Failure, InputError
from labkit.results import formatting, result_rows
from labkit.results.cases import Case, case_id
from labkit.results.compare.comparison import compare
from labkit.results.compare.gate import Gate
from labkit.results.result_rows import Row
from labkit.results.store import run_index
from labkit.results.store.store import Store
from labkit.suites import lookup


@dataclass(kw_only=True)
class Options:
    ids: list[str]
    variants: list[str]
    parameters: dict[str, str]
    store: Path | None
    quick: bool
    profile: bool
    as_json: bool
    as_markdown: bool
    isolate: bool
    timeout_s: float | None
    against: str | None
    threshold_percent: float | None
    commits: str | None
    build: str | None
    ray: str | None
    resume: bool | None


def run_suite(name: str, options: Options) -> None:
    store = Store(options.store)
    commit = _commit_to_compare(name, options.against, store)
    _refuse_conflicts(options, commit)
    if options.commits is not None:
        _fill_history(name, options.commits, store, options)
        return
    percent = threshold_percent(options.threshold_percent)
    against: Against | None = None
    with stdout_to_stderr(), contextlib.ExitStack() as stack:

        def announce(text: str, number: int) -> None:
            # A line for each case, and no animation: that would run while the case is timed.
            say(f"[{number}/{len(cases)}] {text}" if number <= len(cases) else f"Again: {text}")

        def announce_next(case: Case) -> None:
            announce(case_id(case), sweep.finished + 1)

        store._append([])  # fail now, not after a cluster has started or a commit was built
        workers: Workers
        if commit is not None and options.against is not None:
            versions = stack.enter_context(_versions(name, options))
            gate = Gate([], percent, alternated=True)
            new = versions.start(None, TIME_SHARE)
            select_cases(new.outline, options.ids)
            old = start(versions, commit, options.against, TIME_SHARE)
            workers = Alternation(old, new, gate, announce_next)
            against = AgainstCommit(options.against, gate, commit)
        elif options.ray is not None:
            workers = stack.enter_context(_fleet(name, options.ray, options))
        else:
            run = stack.enter_context(Run(_recipe(name, options)(), store))
            workers = Here(run, announce_next)
            gc.freeze()  # or the collections around each case would walk every library imported
            stack.callback(gc.unfreeze)  # or Triton's bindings report leaks on exit
        cases = select_cases(workers.outline, options.ids)
        if commit is None and (baseline := options.against) is not None:
            against = Against(baseline, stored_gate(store, baseline, percent, workers, cases))

        resume = options.ray is not None if options.resume is None else options.resume
        sweep = Sweep(store, workers, cases, resume=resume)
        if sweep.finished:
            say(f"Resuming, with {sweep.finished} of {len(cases)} cases already recorded.")
        elif sweep.why_afresh:
            say(f"Starting afresh: since the last run, {sweep.why_afresh}.")
        for rows in sweep.measure():
            if options.ray is not None:
                where = f"{rows[0]['device']} ({rows[0]['environment']['worker']})"
                announce(f"{rows[0]['case']} on {where}", sweep.finished)
        if against is not None:
            against.confirm(sweep)
        for rows in sweep.measured if options.profile else []:
            say(f"Profiling {rows[0]['case']}")
            for failure in run.profile(rows):
                say(failure)
        say(f"Recorded in {store.path} as run {sweep.id[: run_index.SHOWN_CHARS]}")
        by_device: dict[str, list[Row]] = {}
        for row in itertools.chain(*sweep.measured):
            by_device.setdefault(row["device"], []).append(row)
        tables = [workers.extended(table(rows)) for rows in by_device.values()]

    rows = [row for each in tables for row in each.to_dict("records")]
    if options.as_json:
        _print_json([row | against.fields(row) for row in rows] if against else rows)
    else:
        for results in [] if options.as_markdown else tables:
            _print_device(results, workers.outline)
        if against is not None:
            against.print()
    regressed = 0 if against is None else against.regressions()
    _require_success(rows, {f"regressed against {options.against}": regressed})
    if against is not None:
        against.require_a_comparison()  # only now, so that what was measured is shown


def _commit_to_compare(name: str, against: str | None, store: Store) -> str | None:
    """A pin, a run or a store of that name comes first."""
    if against is None or run_index.is_baseline(store, against):
        return None
    repository = Repository.around(Path(name))
    return repository.find(against) if repository else None


def _refuse_conflicts(options: Options, commit: str | None) -> None:
    if options.profile and options.ray is not None:
        raise InputError("--profile works on one machine only: leave out --ray")
    if options.threshold_percent is not None and options.against is None:
        raise InputError("--threshold needs --against")
    if options.as_markdown and (commit is None or options.as_json):
        raise InputError("--markdown needs --against with a git commit, and no --json")
    if options.commits is not None and options.against is not None:
        raise InputError("give --commits or --against, not both")
    if options.commits is None and commit is None:
        if options.build is not None:
            raise InputError("--build needs --commits, or --against with a git commit")
        return
    others = {
        "--ray": options.ray is not None,
        "--profile": options.profile,
        "-p": options.parameters,
        "--resume": options.resume and commit,
    }
    if flag := next((flag for flag, is_given in others.items() if is_given), None):
        other = "--against with a git commit" if commit else "--commits"
        raise InputError(f"{flag} does not work with {other}")


def _fill_history(name: str, span: str, store: Store, options: Options) -> None:
    versions = _versions(name, options)
    commits = commits_in(versions.repository, span)
    store._append([])
    with stdout_to_stderr(), versions:
        rows = fill(versions, commits, store, options.ids, resume=bool(options.resume))
        say(f"Recorded in {store.path}")
    if options.as_json:
        _print_json(table(rows).to_dict("records"))
    elif rows:
        history(store, rows[-1]["suite"], options.ids, rows[-1]["device"], None, "commit")
    _require_success(rows, {})


def _require_success(rows: list[Row], other_counts: dict[str, int]) -> None:
    failed = sum(row["status"] in result_rows.FAILED for row in rows)
    counts = {"wrong or failed": failed} | other_counts
    if found := [
        f"{formatting.plural(count, 'result')} {what}" for what, count in counts.items() if count
    ]:
        raise Failure(", and ".join(found))


def _recipe(name: str, options: Options) -> Callable[[], Suite]:
    return functools.partial(
        lookup.find,
        name,
        quick=options.quick,
        variants=options.variants,
        parameters=options.parameters,
        isolate=options.isolate,
        timeout_s=options.timeout_s,
    )


def _versions(name: str, options: Options) -> Versions:
    return versions_of(
        name,
        quick=options.quick,
        variants=options.variants,
        build=options.build,
        timeout_s=options.timeout_s,
    )


@contextlib.contextmanager
def _fleet(name: str, address: str, options: Options) -> Iterator[Fleet]:
    folder = home = None
    if lookup.is_file(name):
        path, here = Path(name).resolve(), Path.cwd().resolve()
        home = path.parent
        folder = here if path.is_relative_to(here) else path.parent
        name = str(path if address == ray_cluster.LOCAL else path.relative_to(folder))
    with ray_cluster.connected(address, folder) as ray:
        yield Fleet(ray, _recipe(name, options), home, say)


def _print_json(rows: list[Row]) -> None:
    summaries = [{key: row[key] for key in row if key not in result_rows.SAMPLES} for row in rows]
    print(json.dumps(result_rows.without_nan(summaries), indent=1))


def _print_device(results: pd.DataFrame, outline: Outline) -> None:
    print_rows([row for row in results.to_dict("records") if row["status"] != "skipped"])
    others = [name for name in outline.code_hashes if name != outline.baseline]
    # One case's row says all that a summary would, unless there is a model's gain to estimate.
    for name in others if results["case"].nunique() > 1 or "calls" in results else []:
        if (comparison := compare(results, outline.baseline, name)).worst_case:
            print_summary(comparison, [])
