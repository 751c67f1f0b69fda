"""The entry point: registers the commands, and turns errors into exit statuses."""

import io
import sys
from typing import NoReturn

import typer

from labkit.cli import (
    bisect,
    comfyui,
    compare,
    decode,
    encode,
    flame,
    history,
    lab,
    replay,
    report,
    run,
    schedule,
)
from labkit.cli.console import say
from labkit.errors import Failure, InputError, one_line

app = typer.Typer(
    help="A Jupyter performance lab for PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("lab", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    lab.command
)
app.command("run")(run.command)
app.command("bisect")(bisect.command)
app.command("report")(report.command)
app.command("compare")(compare.command)
app.command("flame")(flame.command)
app.command("replay")(replay.command)
app.command("decode")(decode.command)
app.command("encode")(encode.command)
app.command("comfyui")(comfyui.command)
app.add_typer(history.app, name="history")
app.add_typer(schedule.app, name="schedule")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ or →
    try:
        arguments = _join_parameters(sys.argv[1:]) or ["--help"]
        sys.exit(app(arguments, prog_name="labkit", standalone_mode=False))
    except InputError as error:
        _fail(one_line(error), 2)
    except Failure as failure:
        _fail(str(failure), 1)
    except ModuleNotFoundError as error:
        _fail(f"this command needs {error.name}, which is not installed", 2)
    except Exception as error:
        # Usage errors. Their base class is click's or typer's own, depending on typer's version.
        if hasattr(error, "format_message"):
            _fail(error.format_message(), 2)
        raise


def _join_parameters(arguments: list[str]) -> list[str]:
    """papermill's `-p NAME VALUE` as `-p NAME=VALUE`: typer cannot repeat a two-valued option."""
    if arguments[:1] not in (["report"], ["run"]):
        return arguments
    joined, rest = [], iter(arguments)
    for argument in rest:
        joined.append(argument)
        if argument == "-p":
            name, value = next(rest, ""), next(rest, None)
            if not name.isidentifier() or value is None or value in ("-p", "-o", "--output"):
                raise InputError("-p takes a name and a value, such as: -p quick True")
            joined.append(f"{name}={value}")
    return joined


def _fail(message: str, status: int) -> NoReturn:
    say(f"labkit: {' '.join(message.split())}", err=True)
    sys.exit(status)
