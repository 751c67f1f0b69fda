"""Where the files of labkit and of other libraries are, such as its notebooks and data."""

import functools
import os
import site
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries them inside the package. In a checkout they lie beside it.
_ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent

RECORDED = _ROOT / "data" / "recorded"
DEMO_VAE = _ROOT / "data" / "demo-vae"
PHOTOGRAPH = _ROOT / "data" / "rocket.jpg"


def notebooks() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "notebooks").glob("*.ipynb"))}


def plans() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "data" / "plans").glob("*.toml"))}


def traces() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "data" / "traces").glob("*.csv"))}


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether it belongs to labkit, to an installed package or to Python, and so not to a user."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    homes = [os.path.realpath(folder) for folder in [str(_PACKAGE), *folders]]
    return any(map(Path(path).resolve().is_relative_to, homes))
