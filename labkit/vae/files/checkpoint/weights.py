"""Builds a class of diffusers without weights, compares it with a file's, and fills it."""

import inspect
from typing import Any

import torch

from labkit import text_files
from labkit.vae.files.checkpoint.locate import BATCH_COUNT
from labkit.vae.files.checkpoint.shapes import UNKNOWN, USE_FOLDER, Entries, Settings

ENCODING = ("encoder.", "quant_conv.")
# diffusers passes a config's values on unchecked, so a bad one may raise any of these.
BAD_SETTINGS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError,
    ValueError,
)  # fmt: skip


def without_weights(kind: str, settings: Settings) -> Any:
    import diffusers

    build = getattr(diffusers, kind)
    takes = inspect.signature(build.__init__).parameters
    for name, parameter in takes.items():
        # Text such as "false" would count as true, and no shape shows some of these switches.
        if isinstance(parameter.default, bool) and isinstance(settings.get(name), str):
            raise TypeError(f"{name} is true or false, without quotes")
    with torch.device("meta"):
        return build(**{name: value for name, value in settings.items() if name in takes})


def drop_encoder(vae: Any) -> Any:
    """For a VAE that came without those weights, where random ones would pass for them."""
    vae.encoder = None
    if hasattr(vae, "quant_conv"):
        vae.quant_conv = None
    return vae


def mismatch(vae: Any, entries: Entries, *, of_encoder: bool) -> str | None:
    shapes = _shapes(vae)
    wanted, given = (
        [name for name in names if name.startswith(ENCODING) == of_encoder]
        for names in (shapes, entries)
    )
    # Leaving a tensor out, such as a codebook or SVD's layers in time, would give another picture.
    if extra := [name for name in given if name not in shapes]:
        return f"{UNKNOWN}, or is quantized: it has {text_files.quoted(extra[0])}; {USE_FOLDER}"
    if missing := [name for name in wanted if name not in entries]:
        return f"it lacks {len(missing)} of the VAE's weights, such as {missing[0]}"
    for name in wanted:
        # The originals' attention has 1×1 convolutions for diffusers' linear layers.
        if (shape := entries[name].shape) not in (shapes[name], (*shapes[name], 1, 1)):
            return f"{name} is {list(shape)}, but the other weights call for {list(shapes[name])}"
    return None


def filled(vae: Any, entries: Entries) -> Any:
    weights = {name: entries[name].floats(name).view(shape) for name, shape in _shapes(vae).items()}
    counts = {name: torch.tensor(0) for name in vae.state_dict() if name not in weights}
    vae.load_state_dict(weights | counts, assign=True)
    return vae.eval().requires_grad_(False)


def _shapes(vae: Any) -> dict[str, tuple[int, ...]]:
    weights = vae.state_dict().items()
    return {name: tuple(empty.shape) for name, empty in weights if not name.endswith(BATCH_COUNT)}
