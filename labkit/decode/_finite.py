"""An image with NaN or infinity in it comes out black. Mend it if possible, and name the cause."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from labkit.decode._precision import Precision

_MAX_NAMED_ITEMS = 8

_Retry = Callable[[Tensor, Tensor], str]


def mend(image: Tensor, latent: Tensor, precision: Precision, retry: _Retry | None) -> list[str]:
    """Gives the warnings. `retry` decodes one item into its image wider, and says in what."""
    if _is_finite(image):
        return []
    causes: dict[str, list[int]] = {}
    for item, (part, into) in enumerate(zip(latent.split(1), image.split(1), strict=True)):
        if not _is_finite(into):
            causes.setdefault(_mend_item(into, part, precision, retry), []).append(item)
    return [f"{cause} ({_named(items)})" for cause, items in causes.items()]


def overflowed(image: Tensor, latent: Tensor, precision: Precision) -> bool:
    """Whether a wider precision could mend any item."""
    if precision.dtype != torch.float16 or _is_finite(image):
        return False
    pairs = zip(image, latent, strict=True)
    return any(not _is_finite(into) and _is_finite(part) for into, part in pairs)


def _mend_item(image: Tensor, latent: Tensor, precision: Precision, retry: _Retry | None) -> str:
    if not _is_finite(latent):
        return "the input latent holds NaN or infinity, so its image does too"
    done = []
    if precision.dtype == torch.float16 and retry is not None:
        done.append(f"fp16 overflowed, so labkit decoded again in {retry(latent, image)}")
    if image.dtype == torch.float16 and math.inf in map(abs, _extremes(image)):
        image.clamp_(torch.finfo(image.dtype).min, torch.finfo(image.dtype).max)
        done.append("pixels beyond the range of fp16 were clamped to it")
    if not _is_finite(image):
        return (
            "the image holds NaN or infinity, though the latent does not: check the VAE's weights"
        )
    return "; ".join(done)


def _is_finite(x: Tensor) -> bool:
    return all(map(math.isfinite, _extremes(x)))


def _extremes(x: Tensor) -> list[float]:
    """Unlike `isfinite`, this needs no tensor as large as `x`. Any NaN shows in both."""
    return torch.stack(x.aminmax()).tolist()


def _named(items: list[int]) -> str:
    more = f" and {len(items) - _MAX_NAMED_ITEMS} more" * (len(items) > _MAX_NAMED_ITEMS)
    return f"item{'s' * (len(items) > 1)} {', '.join(map(str, items[:_MAX_NAMED_ITEMS]))}{more}"
