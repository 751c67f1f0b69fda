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
    """A faster `vae.encode(pixels).latent_dist`, for images and video.

    The VAE is never changed, and any change that you make to it shows in the next call. A VAE or a
    call that labkit cannot reproduce goes to `vae.encode`, with one warning, and
    `stats()["fallback"]` gives the reason.

    Args:
        vae: A diffusers VAE, which stays on its device. It may also be a single file of weights, a
            diffusers folder or a Hugging Face Hub id, which is loaded in fp32, onto the GPU if
            there is one.
        precision: The number format to compute in. It does not change the dtype of the result.
            "auto" follows the VAE's dtype, or autocast's where that is on; on a GPU it runs fp32
            VAEs and some bf16 VAEs mostly in fp16. "fp32", "tf32", "bf16" and "fp16" force that
            format. "mixed" is fp16, with fp32 in the layers where rounding does most harm.
            "fp16-accumulate" is fp16 that also sums convolutions in fp16 on GeForce cards, where
            that is faster.
        memory_budget: The most device memory that a call may use beyond the weights and its result,
            in bytes or as text such as "2GiB". A smaller budget takes longer, and gives the same
            result within rounding. None means up to 90% of the free memory.
        graphs: Whether to capture small calls as CUDA graphs and replay them, which saves launch
            time. Pass False to free the graphs' memory between calls, or if other threads use the
            same GPU at the same time.
        chunk: How many latent frames a video VAE processes at a time. None leaves the choice to the
            memory budget, or to `tune`.
        config: For a single file that is not a published VAE, the diffusers settings that the
            shapes of its weights do not reveal. It is a dict, the path of a config.json, a
            diffusers folder or a Hub id. None infers the settings from the file.

    Example:
        >>> encoder = labkit.Encoder(pipe.vae)
        >>> latent = encoder(pixels).sample()
    """

    _DIRECTION = ENCODE

    def __call__(self, pixels: Tensor) -> Any:
        """Encode an image or a video.

        Args:
            pixels: A floating-point tensor with values from −1 to 1, on any device. Its shape is
                `[batch, channels, height, width]`, or `[batch, channels, frames, height, width]`
                for a video.

        Returns:
            The latent distribution, as diffusers' own class, with its `mode()` and `sample()`
            methods. DC-AE and TAESD have no distribution, and return the latent tensor itself. The
            pipeline's scale and shift are not applied.

        Raises:
            ValueError: If the pixels have a shape that the VAE does not take, or if the memory
                budget is too small. The message then names the minimum budget.
        """
        return self._call(pixels, {})

    def stream(
        self, pixels: Tensor | Iterable[Tensor], *, progress: bool | Report = False
    ) -> Generator[Any, None, None]:
        """Encode in pieces, so that a long video need not fit in memory at once.

        To cancel, close the generator, or raise an exception from the `progress` function.

        Args:
            pixels: A tensor, as for a call, or an iterable of a video's consecutive parts. Each
                part has the shape `[batch, channels, frames, height, width]`, with any number of
                frames. The parts are read only as they are needed, and are copied, so you may reuse
                your buffer.
            progress: True draws a progress bar. A function is called with the number of frames done
                and their total, which is None for an iterable.

        Yields:
            Pieces of the result, each of the type that a call returns. Concatenate their latents
            along the frames (dimension 2), or along the batch if the pixels have no frames.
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
        """Find the fastest way to encode pixels of this shape on this device, and remember it.

        This does for encoding what `Decoder.tune` does for decoding.

        Args:
            pixels: Pixels with the shape, including the batch size, that you will encode.
            mode: "hybrid" keeps earlier tuning, and tries only the algorithms that compile nothing
                for a new size. "find" times every algorithm again.
            workspace_limit: The most temporary memory that one convolution may use, in bytes or as
                text such as "64MiB". None means no limit.
            progress: Whether to draw progress bars.

        Returns:
            A DataFrame with a row for each shape of convolution, and the columns that
            `Decoder.tune` returns.

        Raises:
            ValueError: If labkit leaves this encode to the VAE, so that there is nothing to tune,
                or if the memory budget or `workspace_limit` is too small.
        """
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
