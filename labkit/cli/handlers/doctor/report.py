"""Runs the checks, and prints what they found."""

import json
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from labkit.cli.console import open_console
from labkit.cli.handlers.doctor import device, software
from labkit.errors import Failure, printable

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


def doctor(device_name: str | None, store: Path | None, *, as_json: bool) -> None:
    findings = [software.versions(), *device.findings(device_name), *software.findings(store)]
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=1))
    else:
        grid = Table.grid(Column(), Column(), Column(overflow="fold"), padding=(0, 2))
        for check, status, found, advice in findings:
            text = Text(printable(found))
            if advice:
                text.append(f"\n{printable(advice)}", "bold")
            grid.add_row(check, Text(status, _COLOURS[status]), text)
        open_console().print(grid)
    if broken := [finding.check for finding in findings if finding.status == "broken"]:
        raise Failure(f"these checks failed: {', '.join(broken)}")
