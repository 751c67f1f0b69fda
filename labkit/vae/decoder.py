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
    """A faster `vae.decode(latent).sample`.

    `vae` is a diffusers module, a file of weights, a diffusers folder or a hub id. It is never
    changed, and changes made to it show in the next call.

    `precision` is "auto" (the VAE's dtype, or autocast's where that is on), "fp32", "tf32", "bf16",
    "fp16", "mixed" or "fp16-accumulate". For an fp32 VAE, "auto" is "mixed" on a GPU where PyTorch
    allows tf32 convolutions.

    `memory_budget` is bytes, or text such as "2GiB": the most that a call may add beyond weights
    and its image. By default it is what the device has free. The image is the same in any budget.
    `graphs=False` turns CUDA graph replay off. `chunk` is the latent frames that a video VAE takes
    at a time; by default the budget or tuning decides.
    `config` says what a single file's shapes cannot: a dict, a config.json, a folder or a hub id.
    """

    _DIRECTION = DECODE

    def __call__(
        self, latent: Tensor, *, temb: Timestep = None, causal: bool | None = None
    ) -> Tensor:
        """Decode a latent whose scale and shift have been undone, as `vae.decode` expects.

        `temb` is the timestep, for an LTX VAE that takes one. `causal=True` keeps LTX-2's decoder
        from looking at later frames.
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
        """The same decode in pieces, each as soon as it is ready. Join them along the frames' axis,
        or for a latent without frames along the batch.

        `progress=True` draws a bar, and a function is called with the frames done and their total.
        To cancel, close the generator, or raise from that function.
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
        """Time the tiles, batches or chunks that fit this latent's decode, then the solvers on
        each of its convolutions, and remember the fastest.

        "hybrid" keeps what was tuned before, and tries only solvers that compile nothing for a new
        size. "find" times them all afresh. `workspace_limit` is bytes, or text such as "64MiB".
        Gives a row for each shape of convolution, and in `attrs["plans"]` one for each plan timed.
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
