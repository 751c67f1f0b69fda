"""`labkit run`: progress on standard error, and then the rows as a table or as JSON."""

import contextlib
import functools
import gc
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from labkit.bench.fleet import ray_cluster
from labkit.bench.fleet.dispatch import Fleet
from labkit.bench.runner import Run, table
from labkit.bench.sweep import Here, Outline, Sweep, Workers
from labkit.cli.console import say
from labkit.cli.handlers.against import Against
from labkit.cli.handlers.compare import print_summary
from labkit.cli.handlers.result_table import print_rows
from labkit.errors import Failure, InputError
from labkit.results import formatting, result_rows
from labkit.results.cases import Case, case_id
from labkit.results.compare.comparison import compare
from labkit.results.result_rows import Row
from labkit.results.store import run_index
from labkit.results.store.store import Store
from labkit.suites import lookup


@dataclass(kw_only=True)
class Options:
    ids: list[str]
    store: Path | None
    quick: bool
    profile: bool
    as_json: bool
    isolate: bool
    timeout_s: float | None
    against: str | None
    threshold_percent: float | None
    ray: str | None
    resume: bool | None


def run_suite(name: str, options: Options) -> None:
    if options.profile and options.ray is not None:
        raise InputError("--profile works on one machine only: leave out --ray")
    if options.threshold_percent is not None and options.against is None:
        raise InputError("--threshold needs --against")
    store, against = Store(options.store), None
    with _stdout_to_stderr(), contextlib.ExitStack() as stack:
        if options.ray is None:
            suite = lookup.find(
                name, quick=options.quick, isolate=options.isolate, timeout_s=options.timeout_s
            )
            run = stack.enter_context(Run(suite, store))
            workers: Workers = Here(run, lambda case: announce(case_id(case), sweep.finished + 1))
            gc.freeze()  # or the collections around each case would walk every library imported
        else:
            store._append([])  # fail now, not after the cluster has started
            workers = stack.enter_context(_fleet(name, options.ray, options))
        cases = _select(workers.outline, options.ids)
        if options.against is not None:
            against = Against(store, options.against, options.threshold_percent, workers, cases)

        def announce(text: str, number: int) -> None:
            # A line for each case, and no animation: that would run while the case is timed.
            say(f"[{number}/{len(cases)}] {text}" if number <= len(cases) else f"Again: {text}")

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

    if options.as_json:
        rows = [row for each in tables for row in each.to_dict("records")]
        summaries = [
            {key: row[key] for key in row if key not in result_rows.SAMPLES} for row in rows
        ]
        if against is not None:
            summaries = [summary | against.fields(summary) for summary in summaries]
        print(json.dumps(result_rows.without_nan(summaries), indent=1))
    else:
        for results in tables:
            _print_device(results, workers.outline)
        if against is not None:
            against.print()
    failed = sum(row["status"] in result_rows.FAILED for rows in sweep.measured for row in rows)
    regressed = 0 if against is None else against.regressions()
    counts = {"wrong or failed": failed, f"regressed against {options.against}": regressed}
    if found := [
        f"{formatting.plural(count, 'result')} {what}" for what, count in counts.items() if count
    ]:
        raise Failure(", and ".join(found))
    if against is not None:
        against.require_a_comparison()  # only now, so that what was measured is shown


@contextlib.contextmanager
def _fleet(name: str, address: str, options: Options) -> Iterator[Fleet]:
    folder = home = None
    if lookup.is_file(name):
        path, here = Path(name).resolve(), Path.cwd().resolve()
        home = path.parent
        folder = here if path.is_relative_to(here) else path.parent
        name = str(path if address == ray_cluster.LOCAL else path.relative_to(folder))
    isolation = {"isolate": options.isolate, "timeout_s": options.timeout_s}
    recipe = functools.partial(lookup.find, name, quick=options.quick, **isolation)  # type: ignore[arg-type]
    with ray_cluster.connected(address, folder) as ray:
        yield Fleet(ray, recipe, home, say)


def _print_device(results: pd.DataFrame, outline: Outline) -> None:
    print_rows([row for row in results.to_dict("records") if row["status"] != "skipped"])
    others = [name for name in outline.code_hashes if name != outline.baseline]
    for name in others if results["case"].nunique() > 1 else []:
        if (comparison := compare(results, outline.baseline, name)).worst_case:
            print_summary(comparison, [])


def _select(outline: Outline, ids: list[str]) -> list[Case]:
    known = {case_id(case): case for case in outline.cases}
    for wanted in ids:
        if wanted not in known:
            raise InputError(f"{outline.name} has no case {wanted!r}; it has {'  '.join(known)}")
    return [known[wanted] for wanted in dict.fromkeys(ids or known)]


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What a suite prints, from Python or from C, must not end up inside the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
