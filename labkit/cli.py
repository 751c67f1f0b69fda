"""The `labkit` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from labkit._errors import Failure, InputError, one_line
from labkit._terminal import _history_commands, _schedule_commands
from labkit._terminal._console import say

__all__: list[str] = []

_app = typer.Typer(
    help="A Jupyter performance lab for PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
_app.add_typer(_history_commands.app, name="history")
_app.add_typer(_schedule_commands.app, name="schedule")


@_app.command("lab", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def _lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("--dir", help="Where the working copy lives.")] = Path(
        "labkit-notebooks"
    ),
) -> None:
    """Open JupyterLab on a working copy of the notebooks. Other options go to JupyterLab."""
    from labkit.ui._launch import launch

    launch(folder, context.args)


@_app.command("run")
def _run(
    suite: Annotated[
        str,
        typer.Argument(
            help="chunks, conv, decode, interpolate, matmul, memory, techniques, tiling, video, "
            "or a .py file."
        ),
    ],
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case. May be repeated.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few, small cases.")] = False,
    store: Annotated[Path | None, typer.Option(help="The SQLite file to record in.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Store profiles too.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="A variant that crashes or hangs costs only its row.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When isolated, what counts as a hang.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="BASELINE", help="A pin, a run's id or a store. A regression exits 1."
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="The least regression. By default 5.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread the cases over a Ray cluster, or `local`."),
    ] = None,
    resume: Annotated[
        bool | None, typer.Option(help="Finish this run if it was interrupted. On with --ray.")
    ] = None,
) -> None:
    """Measure a suite and record it. A wrong or failed result exits 1."""
    from labkit._terminal._run import Options, run_suite

    options = Options(
        ids=case or [], store=store, quick=quick, profile=profile, as_json=json, isolate=isolate,
        timeout_s=timeout, against=against, threshold_percent=threshold, ray=ray, resume=resume,
    )  # fmt: skip
    run_suite(suite, options)


@_app.command("report")
def _report(
    notebook: Annotated[
        str, typer.Argument(help="A shipped notebook's name, an .ipynb, or a suite's .py file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", metavar="NAME VALUE", help="A notebook parameter. May be repeated."),
    ] = None,
) -> None:
    """Run a notebook headless, and write one page that works offline."""
    from labkit.reports._report import report

    pairs = (pair.partition("=") for pair in parameter or [])
    parameters = {name: value for name, _, value in pairs}
    failure = report(notebook, parameters, output)
    if failure is not None:
        raise Failure(f"a cell failed: {failure} (see {output})")
    say(f"Wrote {output}")


@_app.command("compare")
def _compare(
    file: Annotated[Path, typer.Argument(help="Times or rates as CSV, xlsx or JSON, or a store.")],
    baseline: Annotated[str, typer.Option(metavar="NAME", help="A column, or a variant's name.")],
    candidate: Annotated[str, typer.Option(metavar="NAME", help="Likewise.")],
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="PARAMETER", help="Split by this too. May be repeated."),
    ] = None,
    suite: Annotated[str | None, typer.Option(help="Of a store, only this suite.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A long table's times or rates.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help=". or ,")] = None,
    better: Annotated[
        str | None, typer.Option(metavar="WHICH", help="lower for times, or higher for rates.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="It tells cases apart. May be repeated."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="It does not tell cases apart. May be repeated."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
    elements: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Each case's size: a count or a shape.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .md or a .csv file to write.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as Markdown.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Judge a table of timings: a fair summary, and what to doubt in it."""
    from labkit._terminal._compare import compare_file

    compare_file(
        file, baseline, candidate, suite=suite, by=by or [], output=output,
        as_json=json, as_markdown=markdown, time=time, decimal=decimal, elements=elements,
        better=better, parameters=parameter or [], ignore=ignore or [], sheet=sheet,
    )  # fmt: skip


@_app.command("flame")
def _flame(
    file: Annotated[
        Path, typer.Argument(help="A PyTorch, Chrome or speedscope file, or folded stacks.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file to write: .html, .json (speedscope), .folded."),
    ] = None,
    by: Annotated[str | None, typer.Option(help="Weigh by device, host or bytes.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every frame as JSON.")] = False,
) -> None:
    """Show a trace's top frames, and write its flame graph."""
    from labkit._terminal._flame import flame

    flame(file, output, by, as_json=json)


@_app.command("replay")
def _replay(
    file: Annotated[
        str, typer.Argument(help="A minimalloc CSV, a GPGMM capture, or a shipped trace's name.")
    ],
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few rounds.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Replay an allocation trace against the pool's policies and PyTorch's allocator."""
    from labkit._terminal._replay import replay

    replay(file, device, quick=quick, as_json=json)


@_app.command("decode")
def _decode(
    latent: Annotated[Path, typer.Argument(help="A .latent, .safetensors, .npy or .pt file.")],
    vae: Annotated[
        str,
        typer.Option(help="A VAE's file or a full checkpoint, a diffusers folder, or a hub id."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .png or an .mp4. Several are numbered.")
    ],
    scaling: Annotated[
        str | None,
        typer.Option(
            help="What the latent was saved with: none, the VAE's config, or that of sd, sdxl, "
            "sd3, flux or wan."
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WIDTHxHEIGHT", help="A packed latent's picture.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="For a VAE's single file: a config.json, folder or hub id.")
    ] = None,
    precision: Annotated[str, typer.Option(help="auto is fp32. bf16 is faster on a GPU.")] = "auto",
    memory_budget: Annotated[str | None, typer.Option(help="Such as 2GiB.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
    fps: Annotated[float | None, typer.Option(help="By default 16, or 24 for Wan 2.2 5B.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Decode a saved latent to pictures or a video."""
    from labkit._terminal._decode import decode

    decode(
        latent, vae, output, scaling=scaling, size=size, config=config,
        precision=precision, memory_budget=memory_budget, device=device, fps=fps, force=force,
    )  # fmt: skip


@_app.command("comfyui")
def _comfyui(path: Annotated[Path, typer.Argument(help="ComfyUI's folder.")]) -> None:
    """Install labkit's decode nodes into ComfyUI."""
    from labkit.hosts.comfyui._install import REQUIREMENTS, install

    say(f"Wrote {install(path)}. Restart ComfyUI, and search its nodes for labkit.")
    say(f"If ComfyUI has a Python of its own, run there: pip install {' '.join(REQUIREMENTS)}")


def _main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ or →
    try:
        arguments = _join_parameters(sys.argv[1:]) or ["--help"]
        sys.exit(_app(arguments, prog_name="labkit", standalone_mode=False))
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
    if arguments[:1] != ["report"]:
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
