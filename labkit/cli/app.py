"""The entry point: registers the commands, and turns errors into exit statuses."""

import io
import sys
from typing import Annotated, NoReturn

import typer

import labkit
from labkit import notices
from labkit.cli import (
    bisect,
    comfyui,
    compare,
    decode,
    doctor,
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

_START, _MEASURE, _ANALYSE, _VAE = "Get started", "Measure", "Read results", "Use the VAE"

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]}, pretty_exceptions_enable=False
)
app.command(
    "lab",
    rich_help_panel=_START,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(lab.command)
app.command("doctor", rich_help_panel=_START)(doctor.command)
app.command("run", rich_help_panel=_MEASURE)(run.command)
app.command("bisect", rich_help_panel=_MEASURE)(bisect.command)
app.command("report", rich_help_panel=_MEASURE)(report.command)
app.command("replay", rich_help_panel=_MEASURE)(replay.command)
app.add_typer(schedule.app, name="schedule", rich_help_panel=_MEASURE)
app.command("compare", rich_help_panel=_ANALYSE)(compare.command)
app.command("flame", rich_help_panel=_ANALYSE)(flame.command)
app.add_typer(history.app, name="history", rich_help_panel=_ANALYSE)
app.command("decode", rich_help_panel=_VAE)(decode.command)
app.command("encode", rich_help_panel=_VAE)(encode.command)
app.command("comfyui", rich_help_panel=_VAE)(comfyui.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"labkit {labkit.__version__}")
        raise typer.Exit


@app.callback()
def _labkit(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """A Jupyter performance lab for PyTorch, and a fast VAE for images and video.

    \b
    Examples:
      labkit lab                 # open the notebooks
      labkit run decode --quick  # time labkit's VAE against diffusers
      labkit run -h              # explain a command
    """


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ or →
    try:
        arguments = _join_parameters(sys.argv[1:]) or ["--help"]
        with notices.sent_to(notices.show):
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
    notices.show(" ".join(message.split()))
    sys.exit(status)
