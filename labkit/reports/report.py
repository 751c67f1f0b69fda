"""`labkit report`: run a notebook through papermill, and write it as one page."""

import json
import logging
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from labkit import package_data, text_files
from labkit.errors import InputError, one_line
from labkit.reports.notebook_page import is_page, page

_MAX_NOTEBOOK_BYTES = 2**28
_MAX_SOCKET_FOLDER_BYTES = 80  # a socket's whole path has about 100
_LAST_WORDS_BYTES = 300
_OF_A_SUITE = (
    "quick = False\nstore = None",
    "import labkit\nlab = labkit.Lab({!r}, store=store, quick=quick)\nlab",
    "lab.history()",
)


def report(name: str, parameters: dict[str, str], output: Path) -> str | None:
    """Returns why a cell failed, if one did. The page is written then too, and shows where."""
    return execute(
        name, {key: text_files.typed(value) for key, value in parameters.items()}, output
    )


def default_output(name: str) -> Path:
    """In the working directory. The user did not choose it, so it may replace only a report."""
    title = _find(name).stem
    output = Path(f"{title}.html")
    if os.path.lexists(output) and not is_page(output, title):
        raise InputError(f"{output} exists and is not a report of labkit's; name a file with -o")
    return output


def load_notebook(name: str, parameters: Collection[str]) -> Any:
    """The notebook, if it can be read and takes these."""
    path = _find(name)
    notebook = _prepared(path)
    if parameters:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(notebook, source := Path(scratch, "in.ipynb"))
            declared = papermill.inspect_notebook(str(source))
        if unknown := [name for name in parameters if name not in declared]:
            takes = ", ".join(declared) or "none (no cell is tagged 'parameters')"
            raise InputError(f"{path.name} has no parameter {unknown[0]!r}; it takes {takes}")
    return notebook


def _prepared(path: Path) -> Any:
    notebook = _of_a_suite(path) if path.suffix.lower() == ".py" else _read(path)
    kernel = notebook.metadata.get("kernelspec", {}).get("name")
    if kernel not in KernelSpecManager().find_kernel_specs():  # saved on another machine
        kernel = NATIVE_KERNEL_NAME
    notebook.metadata["kernelspec"] = {"name": kernel, "display_name": kernel, "language": "python"}
    logging.getLogger("papermill").setLevel(logging.ERROR)
    return notebook


def _of_a_suite(path: Path) -> Any:
    cells = [nbformat.v4.new_code_cell(source.format(str(path))) for source in _OF_A_SUITE]
    cells[0].metadata["tags"] = ["parameters"]
    name = "".join(char if char.isalnum() else f"&#{ord(char)};" for char in path.stem)
    cells.insert(0, nbformat.v4.new_markdown_cell(f"# {name}"))
    cells.insert(-1, nbformat.v4.new_markdown_cell("## History"))
    return nbformat.v4.new_notebook(cells=cells)


def execute(
    name: str, parameters: dict[str, Any], output: Path, kept: Path | None = None
) -> str | None:
    """As `report`. The executed notebook is saved as `kept`, cell by cell."""
    notebook, failure = load_notebook(name, parameters), None
    _check_output(output)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        source, executed = Path(scratch, "in.ipynb"), kept or Path(scratch, "out.ipynb")
        nbformat.write(notebook, source)
        try:
            papermill.execute_notebook(
                _unformatted(source),
                _unformatted(executed),
                parameters,
                request_save_on_cell_execute=kept is not None,
                autosave_cell_every=0,  # saving would disturb a cell that measures
                progress_bar=os.isatty(2),
                config=_kernel_config(scratch),
                kernel_manager_class=_logging_to(log),
            )
        except papermill.PapermillExecutionError as error:
            failure = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            failure = f"the kernel died{_last_words(log)}"
        finished = nbformat.read(executed, as_version=4) if executed.exists() else notebook
    text_files.write(output, [page(finished, Path(name).stem, failure)])
    return failure


def _unformatted(path: Path) -> str:
    """papermill fills parameters into a path's braces."""
    return str(path).replace("{", "{{").replace("}", "}}")


def _kernel_config(scratch: str) -> Config:
    """Socket files in a private folder, where possible: any local user can listen in on TCP."""
    if os.name != "posix" or len(os.fsencode(scratch)) > _MAX_SOCKET_FOLDER_BYTES:
        return Config()
    return Config({"KernelManager": {"transport": "ipc", "ip": f"{scratch}/kernel"}})


def _logging_to(log: BinaryIO) -> type[AsyncKernelManager]:
    """A kernel's own log is not ours to print: it complains of the very signal that stops it."""

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options, stdout=log, stderr=log)

    return Manager


def _last_words(log: BinaryIO) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return f" after printing: {lines[-1]}" if lines else ""


def _find(name: str) -> Path:
    shipped = package_data.notebooks()
    path = shipped.get(name) or Path(name)
    if not os.path.isfile(path):
        raise InputError(f"there is no notebook {name!r}: give {', '.join(shipped)} or a path")
    return path


def _read(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_NOTEBOOK_BYTES:
            raise ValueError(f"it is larger than {_MAX_NOTEBOOK_BYTES >> 20} MiB")
        # From bytes, json detects UTF-16 and byte order marks, which Windows tools write.
        text = json.dumps(json.loads(path.read_bytes()))
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # after a failure, old outputs would pass for new ones
                cell.update(outputs=[], execution_count=None)
        notebook = nbformat.validator.normalize(notebook, strip_invalid_metadata=True)[1]
        nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:  # nbformat raises whatever a malformed file happens to cause
        raise InputError(f"cannot read {path} as a notebook: {one_line(error)}") from error
    return notebook


def _check_output(output: Path) -> None:
    """Before the run, which may take long."""
    if output.suffix.lower() not in (".html", ".htm") or os.path.isdir(output):
        raise InputError(f"the report is an .html file, and {output} is not one")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
