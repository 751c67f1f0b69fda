"""`labkit schedule`. Each command imports what it needs, so that `--help` is quick."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from labkit import text_files
from labkit.cli.console import say
from labkit.errors import Failure, InputError

if TYPE_CHECKING:
    from labkit.reports.schedule import Schedule

app = typer.Typer()

_File = Annotated[Path, typer.Argument(help="The schedule's TOML file.")]


@app.callback(invoke_without_command=True)
def _schedule(context: typer.Context) -> None:
    """Make reports at set times, with an index of their trends.

    A schedule is a TOML file that lists notebooks and their times.

    \b
    Example:
      labkit schedule install nightly.toml
    """
    if context.invoked_subcommand is None:
        raise InputError("schedule needs a command: install, list, remove, run or systemd")


@app.command("install")
def _install(file: _File) -> None:
    """Add a schedule to your crontab, or update it there.

    \b
    Example:
      labkit schedule install nightly.toml
    """
    from labkit.reports import crontab

    schedule = _checked(file)
    crontab.install(schedule)
    for report, when in schedule.timed():
        say(f"{report.name}: {when.cron}, next at {when.next():%Y-%m-%d %H:%M}")
    say(f"The index will be {schedule.output / 'index.html'}")
    if not crontab.is_daemon_running():
        say("warning: no cron daemon is running, so nothing will start yet.", err=True)


@app.command("list")
def _list(json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the reports in your crontab.

    \b
    Example:
      labkit schedule list
    """
    from json import dumps

    from labkit.cli.console import new_table, open_console
    from labkit.reports import crontab
    from labkit.reports.when import Recurrence

    rows = [entry._asdict() | {"next": ""} for entry in crontab.entries()]
    grid = new_table(("report", "cron", "next", "file"), ())
    for row in rows:
        with contextlib.suppress(InputError):  # it was edited into something that only cron reads
            row["next"] = f"{Recurrence(row['cron']).next():%Y-%m-%d %H:%M}"
        file = row["file"] if Path(row["file"]).exists() else f"{row['file']} (missing)"
        grid.add_row(row["report"], row["cron"], row["next"], file)
    if json:
        print(dumps(rows, indent=1))
    else:
        open_console().print(grid if rows else "No reports are scheduled.")


@app.command("remove")
def _remove(file: _File) -> None:
    """Remove a schedule from your crontab. Its reports are kept.

    \b
    Example:
      labkit schedule remove nightly.toml
    """
    from labkit.reports import crontab

    if not (count := crontab.remove(file)):
        raise InputError(f"{file} has no reports in your crontab; `schedule list` shows which do")
    say(f"Removed {count} reports." if count > 1 else "Removed 1 report.")


@app.command("systemd")
def _systemd(
    file: _File,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Write the units into this folder."),
    ] = None,
) -> None:
    """Print a systemd service and timer for each report.

    \b
    Example:
      labkit schedule systemd nightly.toml -o ~/.config/systemd/user
    """
    from labkit.reports.systemd import units

    found = units(_checked(file))
    for name, text in found.items():
        if output is None:
            say(f"# ~/.config/systemd/user/{name}\n{text}")
        else:
            text_files.write(output / name, [text])
    timers = " ".join(name for name in found if name.endswith(".timer"))
    say(f"# Start with: systemctl --user enable --now {timers}")


@app.command("run")
def _run(
    file: _File,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this report. May be repeated."),
    ] = None,
) -> None:
    """Run a schedule's reports now, as cron would.

    If a report fails, the others still run, and the exit status is 1.

    \b
    Example:
      labkit schedule run nightly.toml --only decode
    """
    from labkit.processes import exiting_on_sigterm
    from labkit.reports.jobs import run_report
    from labkit.reports.schedule import read_schedule

    schedule = read_schedule(file)
    reports = {report.name: report for report in schedule.reports}
    if unknown := [name for name in only or [] if name not in reports]:
        raise InputError(f"{file} has no report {unknown[0]!r}; it has {', '.join(reports)}")
    with exiting_on_sigterm():  # or the index would go on saying "running"
        records = [
            run_report(schedule, reports[name], say) for name in dict.fromkeys(only or reports)
        ]
    say(f"Updated {schedule.output / 'index.html'}")
    if failed := [
        f"{each.report} {each.status}" for each in records if each.status not in ("ok", "skipped")
    ]:
        raise Failure(", ".join(failed))


def _checked(file: Path) -> "Schedule":
    """Now, and not in the middle of the night."""
    from labkit.reports.report import load_notebook
    from labkit.reports.schedule import read_schedule

    schedule = read_schedule(file)
    for report in schedule.reports:
        load_notebook(report.notebook, report.parameters)
    return schedule
