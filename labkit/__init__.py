"""A Jupyter performance lab for PyTorch, and a fast VAE.

To measure code, start with `measure` and `profile`. A `Suite` compares several implementations over
many shapes, and a `Lab` shows a suite in a notebook. To speed up a diffusers pipeline, call
`accelerate`, or use `Decoder` and `Encoder` directly.
"""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from labkit import suites
    from labkit.bench.suite import Suite
    from labkit.bench.variants.variant import Variant
    from labkit.hosts._accelerate import accelerate
    from labkit.memory.pool import Pool
    from labkit.ops.interpolate.functional import interpolate
    from labkit.profiles.capture import profile
    from labkit.profiles.formats.read import read_profile
    from labkit.results.compare.comparison import compare
    from labkit.results.store.store import Store
    from labkit.timing.timer import measure
    from labkit.ui.lab.lab import Lab
    from labkit.vae.decoder import Decoder
    from labkit.vae.encoder import Encoder

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "Encoder",
    "Lab",
    "Pool",
    "Store",
    "Suite",
    "Variant",
    "accelerate",
    "compare",
    "interpolate",
    "measure",
    "profile",
    "read_profile",
    "suites",
]

# Loaded on first use: torch takes seconds to import, and `labkit --help` should not.
_HOMES = {
    "Decoder": "vae.decoder",
    "Encoder": "vae.encoder",
    "Lab": "ui.lab.lab",
    "Pool": "memory.pool",
    "Store": "results.store.store",
    "Suite": "bench.suite",
    "Variant": "bench.variants.variant",
    "accelerate": "hosts._accelerate",
    "compare": "results.compare.comparison",
    "interpolate": "ops.interpolate.functional",
    "measure": "timing.timer",
    "profile": "profiles.capture",
    "read_profile": "profiles.formats.read",
}


def __getattr__(name: str) -> object:
    if name == "suites":
        return _import_module("labkit.suites")
    if name in _HOMES:
        # Kept, since looking it up again would add a fifth to a small `interpolate` call.
        globals()[name] = getattr(_import_module(f"labkit.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'labkit' has no attribute {name!r}")


def load_ipython_extension(shell: object) -> None:
    """`%load_ext labkit` calls this, to add `%%labkit`."""
    _import_module("labkit.ui.magic").register(shell)


# In IPython, `import labkit` is enough. The magic is still loaded only when it is first used.
_shell = getattr(_sys.modules.get("IPython"), "get_ipython", lambda: None)()
if _shell is not None and hasattr(_shell.magics_manager, "register_lazy"):
    _shell.magics_manager.register_lazy("labkit", "labkit")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
