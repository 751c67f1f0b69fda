"""One scheduled run of a report: wait for its device, execute it, and see what regressed."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from labkit import processes, text_files
from labkit.errors import InputError, one_line, shortened
from labkit.reports import locks
from labkit.reports.index_page import write_index
from labkit.reports.run_records import LOG, NOTEBOOK, PAGE, Record, new_record, records
from labkit.reports.schedule import Report, Schedule
from labkit.results import formatting, result_rows
from labkit.results.compare.gate import Gate
from labkit.results.store import run_index
from labkit.results.store.store import Store

_MAX_REASON_CHARS = 500
_FAILURE = "failure.txt"


def run_report(schedule: Schedule, report: Report, say: Callable[[str], None]) -> Record:
    """Whatever goes wrong with the report itself is in the record, and not raised."""
    record = new_record(schedule.output, report.name, report.slug)

    def publish(status: str, reason: str = "") -> None:
        record.status, record.reason = status, shortened(reason, _MAX_REASON_CHARS)
        words = ": ".join(filter(None, (report.name, status, record.reason)))
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {words}"
        with contextlib.suppress(OSError):  # on a full disk, the status matters more
            _log(record, line)
        record.save()
        write_index(schedule)
        say(line)

    # The index tells a live run from a killed one by the lock on its log.
    with (
        locks.held(record.folder / LOG),
        locks.held(schedule.output / f".{report.slug}.lock", wait=False) as is_alone,
    ):
        if not is_alone:  # or a slow report's runs would pile up without end
            publish("skipped", "its last run had not finished")
            return record
        outcome = "interrupted", ""
        try:
            publish("waiting")
            outcome = _run(schedule, report, record, lambda: publish("running"))
        except (InputError, OSError) as error:
            outcome = "failed", one_line(error)
        finally:
            publish(*outcome)
    return record


def _run(
    schedule: Schedule, report: Report, record: Record, started: Callable[[], None]
) -> tuple[str, str]:
    tag, env = uuid.uuid4().hex, {**os.environ, **schedule.env}
    given = report.parameters.get("store")
    own = (
        schedule.path.parent / text_files.as_path(given)
        if given and isinstance(given, str)
        else None
    )
    store = Store(own or schedule.store or env.get("LABKIT_STORE"))
    # So that `!labkit` in a cell, and the compiler that Triton calls, are this environment's.
    path = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    env |= {"PATH": path, "LABKIT_STORE": str(store.path), result_rows.SCHEDULED: tag}
    job = json.dumps([report.notebook, report.parameters])
    with locks.device(report.device, env) as visible, open(record.folder / LOG, "ab") as log:
        started()
        start_s = time.monotonic()
        streams = {"stdout": log, "stderr": log, "cwd": schedule.path.parent}
        process = processes.start(__name__, job, record.folder, env=env | visible, **streams)
        try:
            outcome = _outcome(process.wait(report.timeout_s), record.folder)
        except subprocess.TimeoutExpired:
            outcome = "timed out", f"it was stopped after {report.timeout_s:g} s"
        finally:
            processes.kill(process)
            record.took_s = time.monotonic() - start_s
    if outcome[0] == "timed out":
        _log(record, _unfinished_cell(record.folder / NOTEBOOK))
    judged = _judge(record, store, tag, schedule.output)
    return judged if outcome[0] == "ok" else outcome


def _log(record: Record, text: str) -> None:
    with open(record.folder / LOG, "a", encoding="utf-8", errors="backslashreplace") as log:
        print(text, file=log)


def _unfinished_cell(notebook: Path) -> str:
    """papermill saves the notebook as each cell starts, and may have been killed while it did."""
    with contextlib.suppress(OSError, ValueError):
        for cell in json.loads(notebook.read_bytes())["cells"]:
            if cell["metadata"].get("papermill", {}).get("status") == "running":
                return f"This cell was still running:\n{''.join(cell['source'])}"
    return "No cell is known to have been running."


def _outcome(status: int, folder: Path) -> tuple[str, str]:
    if (failure := folder / _FAILURE).exists():
        return "failed", failure.read_text("utf-8")
    return ("failed", f"it {processes.ending(status)}; see its log") if status else ("ok", "")


def _judge(record: Record, store: Store, tag: str, output: Path) -> tuple[str, str]:
    """Gives the status that its results earn. Those of a run that was cut short are judged too."""
    tagged = "SELECT id FROM runs WHERE json_extract(environment, '$.scheduled') = ?"
    record.runs = sorted({row["id"][: run_index.ID_CHARS] for row in store._query(tagged, [tag])})
    record.store = str(store.path)
    # The last complete run, and any since, so that one cut short hides no regression.
    earlier: list[str] = []
    for other in records(output):
        if other.report == record.report and other.folder != record.folder:
            earlier = other.runs + earlier
            if other.status == "ok":
                break
    gate = Gate(run_index.results_of(store, *earlier))
    rows = [row for row in run_index.results_of(store, *record.runs) if row["status"] != "skipped"]
    changes = [gate.judge(row) for row in rows]
    record.suites = list(dict.fromkeys(row["suite"] for row in rows))
    record.results = len(rows)
    record.failing = sum(row["status"] not in result_rows.TIMED for row in rows)
    record.compared = sum(change.earlier_s > 0 for change in changes)
    record.regressions = [
        [f"{change.row['suite']}: {change.subject}", change.row["device"], change.words]
        for change in sorted(changes, key=lambda each: -each.share if each.share > 0 else -1e300)
        if change.regressed and change.earlier_s > 0
    ]
    failed = [
        each for each in changes if each.regressed and each.row["status"] not in result_rows.TIMED
    ]
    unlike = [each.unlike for each in changes if each.unlike]
    if failed:
        first = f"{failed[0].subject}: {failed[0].words}"
        count = formatting.share_of(len(failed), len(rows), "result")
        return "failed", f"{count} went wrong or failed, such as {first}"
    return "ok", f"not compared with its last run: {unlike[0]}" if unlike else ""


def main(job: str, folder: str) -> None:
    """In a process of its own, which a timeout can kill."""
    from labkit.reports.report import execute

    try:
        notebook, parameters = json.loads(job)
        failure = execute(notebook, parameters, Path(folder, PAGE), Path(folder, NOTEBOOK))
    except InputError as error:
        failure = one_line(error)
    if failure is not None:
        text_files.write(Path(folder, _FAILURE), [failure])
