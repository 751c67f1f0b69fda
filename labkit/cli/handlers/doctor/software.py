"""Whether the packages and the store that labkit needs are there."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

import labkit
from labkit import text_files
from labkit.cli.handlers.doctor.finding import Finding
from labkit.errors import InputError
from labkit.results.formatting import plural
from labkit.vae.calls import is_torch_new_enough

_VAE = "diffusers", "safetensors", "xxhash", "pillow", "av"
_NOTEBOOKS = "jupyterlab", "ipykernel", "ipywidgets", "plotly", "papermill", "nbconvert"


def versions() -> Finding:
    found = f"labkit {labkit.__version__}, Python {platform.python_version()}"
    found += f", PyTorch {torch.__version__}."
    if is_torch_new_enough():
        return Finding("Versions", "ok", found)
    found += " With a PyTorch this old, diffusers or ComfyUI does every decode."
    return Finding("Versions", "broken", found, "Run: pip install --upgrade torch")


def findings(store: Path | None) -> list[Finding]:
    return [
        _packages("VAE packages", _VAE, "Loading a VAE, and reading or writing its files,"),
        _packages("Notebooks", _NOTEBOOKS, "Using the notebooks and their reports"),
        _store(store),
    ]


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _packages(check: str, names: Sequence[str], use: str) -> Finding:
    found = {name: installed_version(name) for name in names}
    if missing := [name for name, version in found.items() if version is None]:
        text = f"{use} needs packages that are not installed."
        return Finding(check, "broken", text, f"Run: pip install {' '.join(missing)}")
    return Finding(check, "ok", ", ".join(f"{name} {found[name]}" for name in names) + ".")


def _store(path: Path | None) -> Finding:
    advice = "Name another file with --store, or in LABKIT_STORE."
    try:
        store = labkit.Store(path)
        runs = len(store.runs())
        text_files.check_writable(store.path.parent)  # SQLite keeps a journal beside the file
    except InputError as error:
        return Finding("Store", "broken", f"Results cannot be recorded: {error}.", advice)
    if not os.path.exists(store.path):
        return Finding("Store", "ok", f"The first result will be recorded in {store.path}.")
    if not os.access(store.path, os.W_OK):
        return Finding("Store", "broken", f"labkit cannot write {store.path}.", advice)
    return Finding("Store", "ok", f"{store.path} holds {plural(runs, 'run')}.")
