"""A schedule as systemd user units: a service and a timer for each report."""

from labkit.errors import InputError
from labkit.reports.schedule import Schedule, digest


def units(schedule: Schedule) -> dict[str, str]:
    """By file name."""
    found = {}
    for report, when in schedule.timed():
        name = f"labkit-{report.slug}-{digest(schedule.path)[:6]}"
        # A backslash at the end of a line would join the next one to it.
        about = f"[Unit]\nDescription=labkit report {report.name.replace('%', '%%')} (scheduled)\n"
        program, *arguments = schedule.command(report)
        command = " ".join(
            [_word(program), *(_word(each).replace("$", "$$") for each in arguments)]
        )
        found[f"{name}.service"] = f"{about}\n[Service]\nType=oneshot\nExecStart={command}\n"
        times = "".join(f"OnCalendar={calendar}\n" for calendar in when.calendars())
        found[f"{name}.timer"] = f"{about}\n[Timer]\n{times}\n[Install]\nWantedBy=timers.target\n"
    return found


def _word(text: str) -> str:
    if not text.isprintable():
        raise InputError(f"a unit cannot hold the control character in {text!r}")
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%"))
