"""Gives each job to a worker, here or on a Ray cluster, and writes and reports what comes back."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from labkit import devices, text_files
from labkit.bench.fleet import ray_cluster
from labkit.bench.fleet.worker_pool import WorkerPool
from labkit.cli.console import say
from labkit.cli.handlers.encode import jobs, origin
from labkit.cli.handlers.encode.jobs import Job
from labkit.cli.handlers.encode.worker import Options, Outcome, Task, Worker
from labkit.cli.handlers.media_files import Outputs
from labkit.errors import Failure, InputError
from labkit.results.formatting import plural
from labkit.vae.files import latent_writer

_MOST_ENDINGS = 5

_Results = Iterator[tuple[Task, Outcome]]


def encode(source: Path, output: Path, options: Options, address: str | None) -> None:
    source, output = text_files.as_path(source), text_files.as_path(output)
    if address is not None:  # a worker has another working directory
        source, output = source.absolute(), output.absolute()
        paths = {
            "vae": _absolute(options.vae),
            "config": options.config and _absolute(options.config),
        }
        options = dataclasses.replace(options, **paths)  # type: ignore[arg-type]
    if os.path.isdir(source):
        _encode_folder(source, output, options, address)
    else:
        _encode_file(jobs.of_file(source, output), options, address)


def _encode_file(job: Job, options: Options, address: str | None) -> None:
    if os.path.exists(job.target) and origin.read_origin(job.target) is None:
        for given in (job.source, text_files.as_path(options.vae)):
            if Path(os.path.realpath(job.target)).is_relative_to(os.path.realpath(given)):
                raise InputError(f"the output would replace {job.target}, which is an input")
    with _results([job], job.source, options, address) as results:
        ((_, outcome),) = results
    if outcome.failure:
        raise InputError(outcome.failure)
    for note in outcome.notes:
        _tell(f"labkit: {job.source}: {note}")
    _tell(f"Wrote {job.target}" if outcome.content else f"{job.target} is up to date", err=False)


def _encode_folder(source: Path, output: Path, options: Options, address: str | None) -> None:
    listing, counts = jobs.of_folder(source, output), Counter[str]()
    total = len(listing.jobs)
    with (
        _results(listing.jobs, source, options, address) as results,
        tqdm(results, total=total, unit=" files", leave=False, disable=None) as counted,
    ):
        for number, (task, outcome) in enumerate(counted, 1):
            counts["failed" if outcome.failure else "written" if outcome.content else "kept"] += 1
            if outcome.failure:
                _tell(f"[{number}/{total}] labkit: {outcome.failure}")
            elif outcome.content:
                notes = f": {'; '.join(outcome.notes)}" if outcome.notes else ""
                _tell(f"[{number}/{total}] {task.job.source.relative_to(source)}{notes}")
    for line in listing.unreadable:
        _tell(f"labkit: {line}")
    if others := listing.other_endings:
        endings = ", ".join(end or "no ending" for end, _ in others.most_common(_MOST_ENDINGS))
        _tell(f"Passed over {plural(others.total(), 'other file')} ({endings}).")
    kept = f", and kept {counts['kept']:,} up to date" if counts["kept"] else ""
    _tell(f"Wrote {plural(counts['written'], 'latent')} in {output}{kept}", err=False)
    failures = {"file": counts["failed"], "folder": len(listing.unreadable)}
    if failed := [plural(count, noun) for noun, count in failures.items() if count]:
        raise Failure(f"{' and '.join(failed)} could not be encoded")


@contextlib.contextmanager
def _results(
    todo: list[Job], source: Path, options: Options, address: str | None
) -> Iterator[_Results]:
    """Each is on the disk before it is given."""
    text_files.check_writable(todo[0].target.parent)  # now, and not after each of a thousand files
    build, tasks = functools.partial(Worker, options, source), map(_task, todo)
    with contextlib.ExitStack() as stack:
        if address is None:
            worker = build()
            warning, results = worker.summary, _here(worker, tasks)
        else:
            pool = WorkerPool(
                stack.enter_context(ray_cluster.connected(address, None)), build, _tell
            )
            warning, results = pool.summary, pool.map(tasks, lambda task: str(task.job.source))
        if warning:
            _tell(f"labkit: {warning}")
        yield ((task, _stored(task, outcome, options.force)) for task, outcome in results)


def _here(worker: Worker, tasks: Iterator[Task]) -> _Results:
    for task in tasks:
        yield task, worker.do(task)
        if fault := devices.fault(worker.device):
            raise Failure(f"the device no longer works ({fault}); run this again to resume")


def _task(job: Job) -> Task:
    earlier = origin.read_origin(job.target)
    is_other = earlier is None and os.path.lexists(job.target)
    return Task(job, is_other and not origin.is_damaged_latent(job.target), earlier)


def _stored(task: Task, outcome: Outcome, force: bool) -> Outcome:
    target = task.job.target
    if outcome.content:
        is_own = origin.read_origin(target) or origin.is_damaged_latent(target)
        outputs = Outputs(target, is_many=False, overwrites=force or bool(is_own))
        try:
            with outputs.writing():
                latent_writer.write(outputs.new(), outcome.content)
        except InputError as error:
            outcome = outcome._replace(content=None, failure=str(error))
    if outcome.failure and outcome.is_stale:  # or it would pass for the source's latent
        with contextlib.suppress(OSError):
            target.unlink()
            return outcome._replace(failure=f"{outcome.failure}. Its outdated latent is deleted")
    return outcome


def _absolute(name: str) -> str:
    """A hub id stays as it is."""
    path = text_files.as_path(name)
    return str(path.absolute()) if os.path.exists(path) else name


def _tell(line: str, *, err: bool = True) -> None:
    """Above the progress bars. A file's name may hold a line break."""
    with tqdm.external_write_mode():
        say(line.replace("\n", "\\n"), err=err)
