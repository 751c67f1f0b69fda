"""A schedule's lines in the user's crontab. Every other line stays as it is, byte for byte."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from labkit.errors import InputError
from labkit.reports import locks
from labkit.reports.schedule import Schedule, digest

_MAX_COMMAND_BYTES = 990  # Debian's cron cuts a longer one short
_ABOUT = re.compile(r"# labkit:([0-9a-f]{12}) (\[.*\])")
_JOB = re.compile(r"[^#\s].* # labkit:([0-9a-f]{12})")


class Entry(NamedTuple):
    file: str
    report: str
    cron: str


def install(schedule: Schedule) -> None:
    """In place of the same file's earlier lines."""
    mark, lines = f"# labkit:{digest(schedule.path)}", []
    for report, when in schedule.timed():
        folder, log = _word(str(schedule.output)), _word(str(schedule.output / "schedule.log"))
        run = " ".join(map(_word, schedule.command(report)))
        command = f"mkdir -p {folder} && {run} >> {log} 2>&1 {mark}"
        if len(os.fsencode(command)) > _MAX_COMMAND_BYTES:
            raise InputError(
                f"the command of {report.name!r} is too long for cron: use shorter paths"
            )
        lines += [
            f"{mark} {json.dumps([str(schedule.path), report.name])}",
            f"{when.cron} {command}",
        ]
    _change(lambda old: _without(old, schedule.path) + lines)


def remove(path: Path) -> int:
    """The file need not exist any more. Gives the number of reports removed."""
    path = path.resolve()
    removed = sum(entry.file == str(path) for entry in entries())
    _change(lambda old: _without(old, path))
    return removed


def entries() -> list[Entry]:
    lines, found = _read(), []
    for above, line in itertools.pairwise(lines):
        if (about := _ABOUT.fullmatch(above)) and _JOB.fullmatch(line):
            with contextlib.suppress(ValueError):  # the comment was edited
                file, report = map(str, json.loads(about[2]))
                time = line.split()[: 1 if line.startswith("@") else 5]
                found.append(Entry(file, report, " ".join(time)))
    return found


def is_daemon_running() -> bool:
    import psutil

    names = (process.info["name"] for process in psutil.process_iter(["name"]))
    return any(name in ("cron", "crond", "launchd") for name in names)


def _word(text: str) -> str:
    """For the shell, through cron: there % ends the command, and crons differ on backslashes."""
    if "\n" in text or "\r" in text:
        raise InputError(f"a crontab cannot hold the line break in {text!r}")
    special = {"%": r"\%", "\\": "\"$(printf '\\134')\""}
    return "".join(
        special.get(part) or shlex.quote(part) for part in re.split(r"([%\\])", text) if part
    )


def _without(lines: list[str], path: Path) -> list[str]:
    def owner(line: str) -> str | None:
        match = _ABOUT.fullmatch(line) or _JOB.fullmatch(line)
        return match[1] if match else None

    return [line for line in lines if owner(line) != digest(path)]


def _change(change: Callable[[list[str]], list[str]]) -> None:
    with locks.held(locks.shared_path(f"crontab-{os.getuid()}")):
        old = _read()
        if (new := change(old)) != old:
            done = _crontab("-", text="".join(f"{line}\n" for line in new))
            if done.returncode:
                raise InputError(f"crontab refused the change: {os.fsdecode(done.stderr)}")


def _read() -> list[str]:
    done = _crontab("-l")
    if not done.returncode:
        return os.fsdecode(done.stdout).split("\n")[: -1 if done.stdout[-1:] in b"\n" else None]
    # Any other failure must not pass for an empty crontab, which would then be written back.
    if re.search(b"no crontab for|No such file", done.stderr):
        return []
    raise InputError(f"cannot read your crontab: {os.fsdecode(done.stderr)}")


def _crontab(argument: str, text: str = "") -> subprocess.CompletedProcess[bytes]:
    if shutil.which("crontab") is None:
        raise InputError("there is no crontab command: install cron, or use `schedule systemd`")
    env = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(
        ["crontab", argument], input=os.fsencode(text), capture_output=True, env=env
    )
