"""`labkit flame`: a trace's top frames, idle time and peak memory, and its views as a file."""

import json
import os
from pathlib import Path

from labkit import units
from labkit.cli.console import new_table, open_console, say
from labkit.errors import InputError, shortened
from labkit.profiles.formats.read import read_profile
from labkit.profiles.profile import Profile, check_ending

_TOP_FRAMES = 15
_MAX_NAME_CHARS = 90


def flame(path: Path, output: Path | None, weight: str | None, *, as_json: bool) -> None:
    if output is not None:
        check_ending(output)
        if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            raise InputError(f"writing {output} would overwrite the trace itself")
    profile = read_profile(path)
    if weight is not None:
        profile = profile.by(weight)
    if output is not None:
        profile.save(output)
    if as_json:
        frames = [{"name": n, "self": own, "total": total} for n, own, total in profile._frames()]
        facts = _named(profile, "unit", "weight", "weights", "total", "warnings")
        print(json.dumps(facts | _over_time(profile) | {"frames": frames}))
    else:
        _print(profile, path.name)
    if output is not None:
        say(f"Wrote {output}", err=True)


def _named(source: object, *names: str) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}


def _over_time(profile: Profile) -> dict[str, object]:
    facts: dict[str, object] = {}
    if timeline := profile._timeline:
        facts["timeline"] = _named(timeline, "duration_us", "busy_us", "idle_us")
    if memory := profile._memory:
        facts["memory"] = {
            device: _named(memory.on(device), "peak_bytes", "peak_us", "before_bytes")
            for device in memory.devices
        }
    return facts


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
    if parts := [view._summary() for view in (profile._timeline, profile._memory) if view]:
        console.print(f"Over time, {', and '.join(parts)}.", soft_wrap=True)
    for warning in profile.warnings:
        console.print(warning, style="yellow", soft_wrap=True)
