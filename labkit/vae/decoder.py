"""`labkit.Decoder`."""

from collections.abc import Generator
from typing import TYPE_CHECKING

from torch import Tensor

from labkit.errors import InputError, switch
from labkit.vae import inputs
from labkit.vae.coder import Coder, Options
from labkit.vae.direction import DECODE
from labkit.vae.families import diffusers_vae
from labkit.vae.run.video_stream import Report

if TYPE_CHECKING:
    import pandas as pd

Timestep = Tensor | float | None


class Decoder(Coder):
    """A faster `vae.decode(latent).sample`, for images and video.

    The VAE is never changed, and any change that you make to it shows in the next call. A VAE or a
    call that labkit cannot reproduce goes to `vae.decode`, with one warning, and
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
        >>> decoder = labkit.Decoder(pipe.vae, memory_budget="2GiB")
        >>> image = decoder(latent)
    """

    _DIRECTION = DECODE

    def __call__(
        self, latent: Tensor, *, temb: Timestep = None, causal: bool | None = None
    ) -> Tensor:
        """Decode a latent into an image or a video.

        Args:
            latent: A floating-point tensor of shape `[batch, channels, height, width]`, or
                `[batch, channels, frames, height, width]` for a video. As for `vae.decode`, the
                pipeline's scale and shift must already have been undone. It may be on any device.
            temb: The timestep, for an LTX VAE that takes one. It is a number, or a tensor with a
                value for each item of the batch. Leave it as None for other VAEs.
            causal: For LTX-2, True keeps the decoder from looking at later frames. None means the
                VAE's own setting.

        Returns:
            A new tensor of pixels from about −1 to 1, with the shape and dtype that
            `vae.decode(latent).sample` would have.

        Raises:
            ValueError: If the latent has the wrong shape, or if the memory budget is too small. The
                message then names the minimum budget.
        """
        return self._call(latent, self._options(latent, temb, causal))

    def stream(
        self,
        latent: Tensor,
        *,
        progress: bool | Report = False,
        temb: Timestep = None,
        causal: bool | None = None,
    ) -> Generator[Tensor, None, None]:
        """Decode a latent in pieces, so that a long video need not fit in memory at once.

        To cancel, close the generator, or raise an exception from the `progress` function.

        Args:
            latent: The latent, as for a call. It is copied, so you may overwrite it afterwards.
            progress: True draws a progress bar. A function is called with the number of frames done
                and their total.
            temb: The timestep, for an LTX VAE that takes one. It is a number, or a tensor with a
                value for each item of the batch. Leave it as None for other VAEs.
            causal: For LTX-2, True keeps the decoder from looking at later frames. None means the
                VAE's own setting.

        Yields:
            Tensors of pixels, each as soon as it is ready. To get the whole result, concatenate
            them along the frames (dimension 2), or along the batch if the latent has no frames.

        Raises:
            ValueError: If the latent has the wrong shape, or if the memory budget is too small.
                This happens at once, before the first piece is asked for.
        """
        return self._stream(latent, self._options(latent, temb, causal), progress)

    def tune(
        self,
        latent: Tensor,
        *,
        mode: str = "hybrid",
        workspace_limit: int | str | None = None,
        progress: bool = True,
        temb: Timestep = None,
        causal: bool | None = None,
    ) -> "pd.DataFrame":
        """Find the fastest way to decode latents of this shape on this device, and remember it.

        Tuning is optional. It first times the tile sizes, batch sizes or chunk lengths that fit in
        memory, and then the algorithms (*solvers*) for each convolution. The winners are kept in
        `solvers.sqlite` in your cache folder, or in the file that the environment variable
        `LABKIT_SOLVERS` names, so later decoders use them too.

        Args:
            latent: A latent with the shape, including the batch size, that you will decode.
            mode: "hybrid" keeps earlier tuning, and tries only the algorithms that compile nothing
                for a new size. "find" times every algorithm again.
            workspace_limit: The most temporary memory that one convolution may use, in bytes or as
                text such as "64MiB". None means no limit.
            progress: Whether to draw progress bars.
            temb: The timestep, for an LTX VAE that takes one. It is a number, or a tensor with a
                value for each item of the batch. Leave it as None for other VAEs.
            causal: For LTX-2, True keeps the decoder from looking at later frames. None means the
                VAE's own setting.

        Returns:
            A DataFrame with a row for each `shape` of convolution.

            - `calls` is how often one decode runs that convolution.
            - `solver`, `time_s` and `workspace_bytes` describe the chosen algorithm. The time is in
              seconds, and is NaN if the choice came from earlier tuning.
            - `before` and `before_s` describe the algorithm that would have run otherwise.
            - `rejected` has the algorithms that were ruled out, with the reasons.

            Its `attrs["plans"]` lists each tile size, batch size or chunk length that was timed.

        Raises:
            ValueError: If labkit leaves this decode to the VAE, so that there is nothing to tune,
                or if the memory budget or `workspace_limit` is too small.
        """
        options = self._options(latent, temb, causal)
        return self._tune(latent, options, mode, workspace_limit, progress)

    def _options(self, latent: Tensor, temb: Timestep, causal: bool | None) -> Options:
        options: dict[str, object] = {}
        if temb is not None:
            inputs.check_kind(latent, DECODE)
            options["temb"] = inputs.timestep(temb, latent)
        if causal is not None:
            options["causal"] = switch("causal", causal)
        if options and (known := diffusers_vae.interface(self._vae)):
            for name in options.keys() - known.decode:
                raise InputError(f"{type(self._vae).__name__}'s decode takes no {name}")
        return options
