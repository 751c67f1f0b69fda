"""`labkit.Encoder`."""

from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from labkit.errors import InputError
from labkit.vae import inputs
from labkit.vae.coder import Coder
from labkit.vae.direction import ENCODE
from labkit.vae.run.video_stream import Report

if TYPE_CHECKING:
    import pandas as pd


class Encoder(Coder):
    """A faster `vae.encode(pixels).latent_dist`. Its arguments are those of `Decoder`.

    The latents are the same in any `memory_budget`, and `chunk` counts latent frames.
    """

    _DIRECTION = ENCODE

    def __call__(self, pixels: Tensor) -> Any:
        """Encode pixels from −1 to 1. Gives diffusers' distribution, with `mode` and `sample`.

        DC-AE and TAESD have none, and give the latent itself.
        """
        return self._call(pixels, {})

    def stream(
        self, pixels: Tensor | Iterable[Tensor], *, progress: bool | Report = False
    ) -> Generator[Any, None, None]:
        """The same in pieces, as `Decoder.stream`. Each piece is what a call would give.

        In place of a clip it takes an iterable of the clip's parts, each [batch, colours, frames,
        height, width] with any number of frames. It reads them as it goes, and keeps only the last.
        """
        if isinstance(pixels, Tensor) or not isinstance(pixels, Iterable):
            return self._stream(pixels, {}, progress)
        parts = _alike(pixels)
        if (first := next(parts, None)) is None:
            raise InputError("the clip has no frames")
        return self._stream(first, {}, progress, parts)

    def tune(
        self,
        pixels: Tensor,
        *,
        mode: str = "hybrid",
        workspace_limit: int | str | None = None,
        progress: bool = True,
    ) -> "pd.DataFrame":
        """As `Decoder.tune`, for pixels of this size."""
        return self._tune(pixels, {}, mode, workspace_limit, progress)


def _alike(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Those that have frames."""
    frame = None
    for part in parts:
        inputs.check_kind(part, ENCODE)
        shape = list(part.shape)
        if part.ndim != 5:
            raise InputError(
                f"a clip's part is [batch, colours, frames, height, width], not {shape}"
            )
        frame = frame or shape
        if shape[:2] + shape[3:] != frame[:2] + frame[3:]:
            raise InputError(
                f"a clip's parts may differ only in frames, but {shape} follows {frame}"
            )
        if shape[2]:
            yield part
