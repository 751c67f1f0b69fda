"""A schedule's TOML file: notebooks, their parameters, and their times."""

import datetime
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from labkit import package_data, text_files, toml_file
from labkit.errors import InputError
from labkit.reports.when import Recurrence
from labkit.toml_file import Table

_MAX_REPORTS = 100
_MAX_NAME_CHARS, _SLUG_CHARS = 100, 40
_UNITS_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|min|m|h|)(?:ec(?:ond)?|ute|our)?s?")
# cron and systemd start with an almost empty environment. These decide what runs, where, and
# into which store.
_CARRIED = (
    "LABKIT_STORE", "LABKIT_SOLVERS", "XDG_DATA_HOME", "PYTHONPATH",
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
)  # fmt: skip


class Report(NamedTuple):
    name: str
    notebook: str  # a shipped name or an absolute path
    parameters: dict[str, Any]
    when: Recurrence | None
    timeout_s: float
    device: str | None

    @property
    def slug(self) -> str:
        """For files and units. Names that differ only in what it drops get different ones."""
        plain = re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")[:_SLUG_CHARS]
        return plain if plain == self.name else f"{plain}-{digest(self.name)[:6]}".lstrip("-")


class Schedule(NamedTuple):
    path: Path
    title: str
    output: Path
    store: Path | None
    env: dict[str, str]
    reports: list[Report]

    def timed(self) -> list[tuple[Report, Recurrence]]:
        found = [(report, report.when) for report in self.reports if report.when is not None]
        if not found:
            raise InputError(f'no report in {self.path} has a time: add when = "02:30"')
        return found

    def command(self, report: Report) -> list[str]:
        """That runs one report, from any folder and with any PATH."""
        carried = [f"{name}={_carried(name)}" for name in _CARRIED if name in os.environ]
        run = [sys.executable, "-P", "-m", "labkit", "schedule", "run", str(self.path)]
        prefix = ["/usr/bin/env", *carried] if carried else []
        return [*prefix, *run, f"--only={report.name}"]


def read_schedule(path: Path) -> Schedule:
    """Paths in it are relative to its folder."""
    with toml_file.reading(path, "the schedule") as top:
        path = path.resolve()
        title, output, store = (
            top.text("title") or path.stem,
            top.text("output", "reports"),
            top.text("store"),
        )
        variables = Table(top.take("env", dict, "a table", {}), "[env]")
        listed = top.take("report", list | dict, "a list of [[report]] tables", [])
        top.close()
        listed = [listed] if isinstance(listed, dict) else listed
        if not 0 < len(listed) <= _MAX_REPORTS:
            raise InputError(f"it needs from 1 to {_MAX_REPORTS} [[report]] tables")
        reports = [
            _report(Table(each, f"report {at}"), path.parent) for at, each in enumerate(listed, 1)
        ]
        names = [report.name for report in reports]
        if twice := [name for at, name in enumerate(names) if name in names[:at]]:
            raise InputError(
                f"two reports are called {text_files.quoted(twice[0])}: give each a name"
            )
        env = {name: variables.text(name) for name in list(variables.rest)}
        if wrong := [
            name for name, value in env.items() if not name.isidentifier() or "\0" in value
        ]:
            raise InputError(f"{text_files.quoted(wrong[0])} in [env] cannot be a variable")
        folder = path.parent
        return Schedule(
            path, title, _within(folder, output), store and _within(folder, store), env, reports
        )


def digest(text: object) -> str:
    return hashlib.sha256(os.fsencode(str(text))).hexdigest()[:12]


def _report(table: Table, folder: Path) -> Report:
    notebook, name = table.text("notebook"), table.text("name")
    when = table.take("when", str | datetime.time, 'a time in quotes, such as "02:30"')
    timeout = table.take("timeout", str | int | float, 'a time such as "30m"', "2h")
    device = table.text("device")
    parameters = table.take("parameters", dict, "a table", {})
    table.close()
    if not notebook:
        raise InputError(f"{table.where} needs a notebook")
    name = name or Path(notebook).stem
    if not name.isprintable() or not 0 < len(name) <= _MAX_NAME_CHARS:
        raise InputError(
            f"the name of {table.where} is one line of up to {_MAX_NAME_CHARS} characters"
        )
    match = _DURATION.fullmatch(str(timeout).strip().lower())
    if not match or not float(match[1]):
        raise InputError(
            f'timeout in {table.where} must be like "30m" or "2h", not {text_files.quoted(timeout)}'
        )
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,3})?", device := device.lower()):
        raise InputError(f'device in {table.where} must be "cpu" or like "cuda:1", not {device!r}')
    try:
        parameters = json.loads(json.dumps(parameters, default=str))  # a date becomes text
        when = None if when is None else Recurrence(str(when))
    except InputError as error:
        raise InputError(f"{table.where}: {error}") from None
    notebook = notebook if notebook in package_data.notebooks() else str(_within(folder, notebook))
    return Report(name, notebook, parameters, when, float(match[1]) * _UNITS_S[match[2]], device)


def _within(folder: Path, text: str) -> Path:
    if not text.isprintable():
        raise InputError(f"the path {text_files.quoted(text)} holds a control character")
    return folder / text_files.as_path(text)


def _carried(name: str) -> str:
    value = os.environ[name]
    if name.endswith("_DEVICES") or not value:
        return value
    paths = value.split(os.pathsep) if name == "PYTHONPATH" else [value]
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
