"""The JSON reports of Google Benchmark, pytest-benchmark and nvbench, as rows of a store."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.results import result_rows
from labkit.results.cases import Case, case_id, checked
from labkit.results.result_rows import Row
from labkit.results.store import run_index
from labkit.results.store.database import is_store
from labkit.timing.intervals import interval

_MAX_BYTES = 2**28
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_NVBENCH_MEAN = "nvbench gave no median, so this is its mean."


class _Report(NamedTuple):
    tool: str
    suite: str
    date: str | None
    environment: Row
    results: list[tuple[str, Case, Row]]  # a device, a case, and what was measured


def rows(path: Path, suite: str | None, device: str | None, commit: str | None) -> list[Row]:
    for name, value in (("suite", suite), ("device", device), ("commit", commit)):
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise InputError(f"{name} is a string that is not empty, not {value!r}")
    if is_store(path):
        raise InputError(f"{path} is a store, which `labkit history merge` adds")
    with text_files.reading(path, _MAX_BYTES) as (stream, _, _):
        try:
            document = json.load(stream)
            # By content, so that a file which was saved again, or on another machine, is known.
            digest = run_index.derived_id(json.dumps(document, sort_keys=True))
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON: {error}") from None
        try:
            report = _read(document)
            measured_at = _in_utc(report.date, path)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            what = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
            raise InputError(f"it is not a whole report: {what}") from None
        if not report.results:
            raise InputError("it holds no benchmarks")
        if device is not None and len(names := {each[0] for each in report.results}) > 1:
            raise InputError(f"it ran on {' and '.join(sorted(names))}, which one name would mix")

    environment = {"device_type": "cpu", "driver": None, "commit": None, "dirty": None}
    environment |= report.environment | ({} if commit is None else {"commit": commit})
    found, seen = [], Counter[tuple[str, str]]()
    for where, case, fields in report.results:
        seen[where, case_id(case)] += 1  # two cards of one kind are two measurements
        row_id = run_index.derived_id(digest, where, case_id(case), str(seen[where, case_id(case)]))
        found.append(
            result_rows.blank()
            | {"id": row_id, "measurement": row_id, "measured_at": measured_at}
            | {"run": f"{digest}-{run_index.derived_id(where)[: run_index.SHOWN_CHARS]}"}
            | {"suite": suite or report.suite or report.tool, "case": case_id(case), "params": case}
            | {"variant": report.tool, "baseline": report.tool, "status": "ok", "metric": "wall"}
            | {"device": device or where, "note": f"Imported from {report.tool}."}
            | {"environment": environment | {"device": device or where}}
            | fields
        )
    return found


def _read(document: Any) -> _Report:
    readers = {"context": _google, "machine_info": _pytest, "devices": _nvbench}
    if isinstance(document, dict) and "benchmarks" in document:
        for key, reader in readers.items():
            if key in document:
                return reader(document)
    raise InputError("it is no report of Google Benchmark, pytest-benchmark or nvbench")


def _google(document: Row) -> _Report:
    context, groups = document["context"], dict[str, list[Row]]()
    for entry in document["benchmarks"]:
        # A fitted complexity has no time, and a coefficient of variation is not one.
        if entry.get("aggregate_name") in (None, "median", "mean", "stddev"):
            groups.setdefault(str(entry.get("run_name") or entry["name"]), []).append(entry)
    device = f"{context.get('host_name') or 'unknown'} ({context.get('num_cpus', '?')} CPUs)"
    environment = {
        "versions": _known(benchmark=context.get("library_version")),
        "build": context.get("library_build_type"),
    }
    results = [(device, {"name": name}, _repetitions(group)) for name, group in groups.items()]
    suite = _program(context.get("executable"))
    return _Report("Google Benchmark", suite, context.get("date"), environment, results)


def _repetitions(entries: list[Row]) -> Row:
    for entry in entries:
        if entry.get("error_occurred"):
            return {"status": "error", "reason": str(entry.get("error_message", ""))}
        if entry.get("skipped"):
            return {"status": "skipped", "reason": str(entry.get("skip_message", ""))}
    times_s: dict[str, list[float]] = {}
    for entry in entries:
        if (unit := entry.get("time_unit", "ns")) not in _UNITS_S:
            raise InputError(f"{text_files.quoted(unit)} is not a unit of time")
        time_s = _time(entry["real_time"]) * _UNITS_S[unit]
        times_s.setdefault(entry.get("aggregate_name") or "runs", []).append(time_s)
    if "runs" in times_s:
        return _sampled(times_s["runs"], independent=True)
    median_s = (times_s.get("median") or times_s["mean"])[0]
    mean_s, std_s = (times_s.get(name, [math.nan])[0] for name in ("mean", "stddev"))
    count = int(entries[0].get("repetitions", 0))
    return {"median_s": median_s, "mean_s": mean_s, "std_s": std_s, "n": count}


def _pytest(document: Row) -> _Report:
    machine, commit = document["machine_info"], document.get("commit_info") or {}
    cpu = machine.get("cpu") if isinstance(machine.get("cpu"), dict) else {}
    device = str(cpu.get("brand_raw") or cpu.get("brand") or machine.get("node") or "unknown")
    is_commit = re.fullmatch(r"[0-9a-f]{7,64}", str(commit.get("id")))  # or "unversioned"
    environment = {
        "versions": _known(python=machine.get("python_version")),
        "system": " ".join(str(machine[key]) for key in ("system", "release") if key in machine),
        **({"commit": commit["id"], "dirty": bool(commit.get("dirty"))} if is_commit else {}),
    }
    results = []
    for entry in document["benchmarks"]:
        stats = entry["stats"]
        data, rounds = stats.get("data") or [], int(stats["rounds"])
        # People shorten the list, and then it is no fair sample.
        is_whole = len(data) == rounds > 0 and all(type(each) in (int, float) for each in data)
        fields = _sampled(list(map(_time, data)), independent=False) if is_whole else {}
        fields |= {f"{key}_s": _time(stats[key]) for key in ("median", "mean", "min", "max")}
        fields |= {"std_s": _time(stats["stddev"]), "n": rounds}
        fields["calls_per_sample"] = int(stats.get("iterations", 1))
        results.append((device, {"name": str(entry.get("fullname") or entry["name"])}, fields))
    suite = str(commit.get("project") or "")
    return _Report("pytest-benchmark", suite, document.get("datetime"), environment, results)


def _nvbench(document: Row) -> _Report:
    devices = {each["id"]: str(each["name"]) for each in document["devices"] or []}
    meta, results = document.get("meta") or {}, []
    for benchmark in document["benchmarks"]:
        for state in benchmark["states"] or []:
            axes = {str(axis["name"]): _typed(axis) for axis in state.get("axis_values") or []}
            case = checked({"benchmark": str(benchmark["name"]), **axes})
            results.append((devices.get(state.get("device"), "CPU"), case, _state(state)))
    version = meta.get("version", {}).get("nvbench", {}).get("string")
    environment = {"device_type": "cuda", "versions": _known(nvbench=version)}
    return _Report("nvbench", _program((meta.get("argv") or [""])[0]), None, environment, results)


def _state(state: Row) -> Row:
    if state.get("is_skipped"):
        return {"status": "skipped", "reason": str(state.get("skip_reason", ""))}
    values = dict(_summaries(state))
    for kind, clock in (("cold", "gpu"), ("batch", "gpu"), ("cpu_only", "cpu")):
        prefix = f"nv/{kind}/time/{clock}"
        if values.get(f"{prefix}/mean") is None:
            continue
        tags = {f"{key}_s": f"{prefix}/{key}" for key in ("mean", "median", "min", "max")}
        tags |= {"std_s": f"{prefix}/stdev/absolute", "wall_s": f"nv/{kind}/time/cpu/mean"}
        times = {name: _time(values[tag]) for name, tag in tags.items() if values.get(tag)}
        return {
            "median_s": _time(values[f"{prefix}/mean"]),
            **times,
            "n": int(values.get(f"nv/{kind}/sample_size") or 0),
            "metric": "device" if clock == "gpu" else "wall",
            "cache": "cold" if kind == "cold" else "warm",
            "warnings": [] if "median_s" in times else [_NVBENCH_MEAN],
        }
    return {"status": "error", "reason": "nvbench gave no time"}


def _summaries(state: Row) -> Iterator[tuple[str, Any]]:
    for summary in state.get("summaries") or []:
        for datum in summary.get("data") or []:
            if datum["name"] == "value":
                yield summary["tag"], datum["value"]


def _typed(axis: Row) -> object:
    """nvbench writes numbers as strings, since JSON's cannot hold every int64."""
    kinds: dict[str, type] = {"int64": int, "float64": float}
    return kinds.get(axis["type"], str)(axis["value"])


def _sampled(samples_s: list[float], *, independent: bool) -> Row:
    """Samples taken back to back are one round, which gives no interval."""
    count, median_s = len(samples_s), statistics.median(samples_s)
    low_s, high_s = interval(median_s, samples_s if independent and min(samples_s) > 0 else [])
    return {
        "median_s": median_s,
        "low_s": low_s,
        "high_s": high_s,
        "mean_s": statistics.fmean(samples_s),
        "min_s": min(samples_s),
        "max_s": max(samples_s),
        "std_s": statistics.stdev(samples_s) if count > 1 else math.nan,
        "n": count,
        "samples_s": samples_s,
        "wall_samples_s": samples_s,
        "clocks": [math.nan] * count,
        "flags": [""] * count,
        "rounds": list(range(count)) if independent else [0] * count,
    }


def _time(value: Any) -> float:
    if isinstance(value, bool) or not 0 <= float(value) < math.inf:
        raise InputError(f"{text_files.quoted(value)} is not a time")
    return float(value)


def _in_utc(date: str | None, path: Path) -> str:
    """A date without a zone is taken for UTC. A report without a date is as old as its file."""
    if not date:
        moment = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    else:
        moment = datetime.fromisoformat(date)
    moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return moment.isoformat(timespec="milliseconds")


def _program(path: object) -> str:
    return re.split(r"[/\\]", str(path or ""))[-1]


def _known(**versions: object) -> dict[str, str]:
    return {name: str(version) for name, version in versions.items() if version}
