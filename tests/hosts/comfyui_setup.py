"""Imports a real ComfyUI. As a script, it starts the server in the current folder."""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

# ComfyUI imports these for other models, and PyPI has none to match a CPU build of torch.
_UNUSED = {
    "torchvision": ("ops", "transforms", "transforms.functional"),
    "torchaudio": ("functional", "transforms"),
}


def prepare(folder):
    import transformers.modeling_utils  # noqa: F401  (it looks for them once, and must find none)

    for package, modules in _UNUSED.items():
        try:
            importlib.import_module(package)
        except (ImportError, OSError, RuntimeError):
            for name in (package, *(f"{package}.{module}" for module in modules)):
                sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    sys.path.insert(0, str(folder))


def load(folder, *flags):
    """ComfyUI's `nodes`, as under these command-line flags."""
    prepare(folder)
    import comfy.options

    comfy.options.enable_args_parsing()
    arguments, sys.argv = sys.argv, ["main.py", *flags]
    try:
        return importlib.import_module("nodes")
    finally:
        sys.argv = arguments


if __name__ == "__main__":
    prepare(".")
    runpy.run_path("main.py", run_name="__main__")
