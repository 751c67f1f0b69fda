"""`labkit flame`: a trace's top frames, and its flame graph as a file."""

import json
import os
from pathlib import Path

from labkit import units
from labkit.cli.console import new_table, open_console, say
from labkit.errors import InputError, shortened
from labkit.profiles.profile import Profile, check_ending
from labkit.profiles.read import read_profile

_TOP_FRAMES = 15
_MAX_NAME_CHARS = 90


def flame(path: Path, output: Path | None, weight: str | None, *, as_json: bool) -> None:
    if output is not None:
        check_ending(output.suffix)
        if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            raise InputError(f"writing {output} would overwrite the trace itself")
    profile = read_profile(path)
    if weight is not None:
        profile = profile.by(weight)
    if output is not None:
        profile.save(output)
    if as_json:
        frames = [{"name": n, "self": own, "total": total} for n, own, total in profile._frames()]
        facts = ("unit", "weight", "weights", "total", "warnings")
        print(json.dumps({**{name: getattr(profile, name) for name in facts}, "frames": frames}))
    else:
        _print(profile, path.name)
    if output is not None:
        say(f"Wrote {output}", err=True)


def _print(profile: Profile, title: str) -> None:
    def amount(value: float) -> str:
        if profile.unit == "us" and value:
            return units.seconds(value / 1e6)
        return units.size(value) if profile.unit == "bytes" else f"{value:,}"

    console, grid = open_console(), new_table(["frame"], ["self", "share", "total"])
    whole = profile.total
    for name, own, total in profile._frames(_TOP_FRAMES):
        short = shortened(name, _MAX_NAME_CHARS)
        grid.add_row(short, amount(own), units.percent(own / (whole or 1)), amount(total))
    what = f"of {profile.weight} time" if profile.unit == "us" else profile.weight
    what = "allocated" if profile.unit == "bytes" else what
    console.print(f"{title} · {amount(whole)} {what}", style="bold", soft_wrap=True)
    console.print(grid)
    for warning in profile.warnings:
        console.print(warning, style="yellow", soft_wrap=True)
