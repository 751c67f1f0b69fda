"""`labkit lab`: JupyterLab on a working copy of the notebooks."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from labkit import package_data
from labkit.errors import InputError

_FIRST = "start-here.ipynb"


def launch(folder: Path, jupyter_options: list[str]) -> NoReturn:
    if importlib.util.find_spec("jupyterlab") is None:
        raise InputError("this command needs jupyterlab, which is not installed")
    folder = folder.expanduser().resolve()
    is_new = not os.path.lexists(folder / _FIRST)
    copy_notebooks(folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    if not any(option.startswith(("--ip", "--ServerApp.ip")) for option in jupyter_options):
        command.append("--ip=127.0.0.1")  # whatever a configuration file says
    if is_new and not any("default_url" in option for option in jupyter_options):
        command.append(f"--LabApp.default_url=/lab/tree/{_FIRST}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in jupyter_options:
        command.append("--allow-root")  # GPU containers seldom have another user
    if store := os.environ.get("LABKIT_STORE"):  # kernels start in the notebooks' folder
        os.environ["LABKIT_STORE"] = str(Path(store).expanduser().absolute())
    sys.stderr.flush()
    if sys.platform == "win32":  # whose exec neither quotes its arguments nor waits
        signal.signal(signal.SIGINT, lambda *_: None)  # JupyterLab gets Ctrl-C too, and asks
        sys.exit(subprocess.call([*command, *jupyter_options]))
    os.execv(sys.executable, [*command, *jupyter_options])


def copy_notebooks(folder: Path) -> None:
    """Only those that are missing: a copy that is there holds the user's edits."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in package_data.notebooks().values():
            if not os.path.lexists(folder / source.name):
                shutil.copyfile(source, folder / source.name)
    except OSError as error:
        raise InputError(f"cannot put the notebooks in {folder}: {error.strerror}") from error
