"""A result with NaN or infinity in it is a black image. Mend it if possible, and name the cause."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from labkit.vae.direction import Direction
from labkit.vae.precision import Precision

_MAX_NAMED_ITEMS = 8

_Retry = Callable[[int], Precision]


def mend(
    result: Tensor,
    parts: Sequence[Tensor],
    precision: Precision,
    words: Direction,
    retry: _Retry | None,
) -> list[str]:
    """Gives warnings. `parts` are of the input. `retry` runs an item wider, and says in what."""
    if _is_finite(result):
        return []
    causes: dict[str, list[int]] = {}
    for item, into in enumerate(result):
        if _is_finite(into):
            continue
        if not all(_is_finite(part[item]) for part in parts):
            cause = f"the input {words.input} holds NaN or infinity, so its {words.result} does too"
        else:
            done, retries = [], precision.dtype == torch.float16
            if retries and retry is not None and is_news(precision, wider := retry(item)):
                done.append(f"fp16 overflowed, so labkit {words.past_tense} again in {wider.name}")
            cause = _clamped(into, done, words)
        causes.setdefault(cause, []).append(item)
    return [f"{cause} ({_named(items)})" for cause, items in causes.items() if cause]


def is_news(precision: Precision, wider: Precision) -> bool:
    """Whether a retry is worth a warning. One that gives a VAE its own precision is not."""
    return wider != precision.stands_for


def overflowed(result: Tensor, parts: Sequence[Tensor], precision: Precision) -> bool:
    """Whether a wider precision could mend any item."""
    if precision.dtype != torch.float16 or _is_finite(result):
        return False
    return any(
        not _is_finite(into) and all(_is_finite(part[item]) for part in parts)
        for item, into in enumerate(result)
    )


def _clamped(result: Tensor, done: list[str], words: Direction) -> str:
    if result.dtype == torch.float16 and math.inf in map(abs, _extremes(result)):
        result.clamp_(torch.finfo(result.dtype).min, torch.finfo(result.dtype).max)
        done.append("values beyond the range of fp16 were clamped to it")
    if _is_finite(result):
        return "; ".join(done)
    return (
        f"the {words.result} holds NaN or infinity, though the {words.input} does not: "
        "check the VAE's weights"
    )


def _is_finite(x: Tensor) -> bool:
    return all(map(math.isfinite, _extremes(x)))


def _extremes(x: Tensor) -> list[float]:
    """Unlike `isfinite`, this needs no tensor as large as `x`. Any NaN shows in both."""
    return torch.stack(x.aminmax()).tolist()


def _named(items: list[int]) -> str:
    named = ", ".join(map(str, items[:_MAX_NAMED_ITEMS]))
    if len(items) > _MAX_NAMED_ITEMS:
        named += f" and {len(items) - _MAX_NAMED_ITEMS} more"
    return f"items {named}" if len(items) > 1 else f"item {named}"
