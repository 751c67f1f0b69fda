"""`labkit comfyui`: puts a small loader for the nodes into ComfyUI's `custom_nodes`."""

import os
from pathlib import Path

import labkit
from labkit import text_files
from labkit.errors import InputError

# Not "labkit": some versions of ComfyUI import a node's folder under its bare name.
_FOLDER = "labkit_nodes"
_MARK = "# Written by `labkit comfyui`."
_LOADER = """\
{mark} Delete this folder to remove the nodes.
import importlib.util
import sys

# Where ComfyUI's Python has no labkit of its own. Only this package is taken from there.
if "labkit" not in sys.modules and not getattr(importlib.util.find_spec("labkit"), "origin", None):
    spec = importlib.util.spec_from_file_location("labkit", {source!a})
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules["labkit"] = module

from labkit.hosts.comfyui._nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
"""
REQUIREMENTS = ("platformdirs", "xxhash")  # all that the nodes need and ComfyUI does not


def install(path: Path) -> Path:
    """Gives the nodes' folder."""
    folder = _custom_nodes(text_files.as_path(path)) / _FOLDER
    loader = folder / "__init__.py"
    if os.path.lexists(folder) and not _is_ours(folder, loader):
        raise InputError(f"{folder} exists and is not labkit's; move it away first")
    text_files.write(loader, [_LOADER.format(mark=_MARK, source=os.path.abspath(labkit.__file__))])
    text_files.write(folder / "requirements.txt", (f"{name}\n" for name in REQUIREMENTS))
    return folder


def _custom_nodes(path: Path) -> Path:
    if not os.path.isdir(path):
        raise InputError(f"there is no folder {path}")
    if path.resolve().name == "custom_nodes":
        return path
    for root in (path, path / "ComfyUI"):  # the second is in the portable build
        if os.path.isdir(root / "custom_nodes") or os.path.isfile(root / "comfy" / "sd.py"):
            return root / "custom_nodes"
    raise InputError(f"{path} is not ComfyUI's folder: it has no custom_nodes")


def _is_ours(folder: Path, loader: Path) -> bool:
    try:
        return not os.listdir(folder) or loader.read_bytes().startswith(_MARK.encode())
    except OSError:
        return False
