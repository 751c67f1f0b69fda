"""Where the notebooks and data that come with labkit are."""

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
