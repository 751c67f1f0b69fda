"""`labkit.Decoder`: a diffusers VAE's decode, on the engine or else by the VAE itself."""

import math
import operator
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from labkit import devices, units
from labkit.decode import _host, _latents
from labkit.decode._calls import check_call
from labkit.decode._engine import Engine, plain_mode
from labkit.decode._lower import for_call, own_tile
from labkit.decode._runner import Runner
from labkit.decode._steps import Lowered, Steps
from labkit.decode._stock import Unsupported
from labkit.decode._streaming import ClipStream, Report, reporting
from labkit.errors import InputError, require_choice, switch
from labkit.vae.files.models import Config, load_vae

if TYPE_CHECKING:
    import pandas as pd


class Decoder:
    """A faster `vae.decode(latent).sample`.

    `vae` is a diffusers module, a file of weights, a diffusers folder or a hub id. It is never
    changed, and changes made to it show in the next call.

    `precision` is "auto" (the VAE's dtype, or autocast's where that is on), "fp32", "tf32", "bf16",
    "fp16", "mixed" or "fp16-accumulate". `memory_budget` is bytes, or text such as "2GiB": the most
    that a call may add beyond weights and its image. By default it is what the device has free. The
    image is the same in any budget. `graphs=False` turns CUDA graph replay off. `chunk` is the
    latent frames that a video VAE takes at a time; by default the budget or tuning decides.
    `config` says what a single file's shapes cannot: a dict, a config.json, a folder or a hub id.
    """

    def __init__(
        self,
        vae: nn.Module | str | os.PathLike[str],
        precision: str = "auto",
        memory_budget: int | float | str | None = None,
        *,
        graphs: bool = True,
        chunk: int | None = None,
        config: Config | None = None,
    ) -> None:
        self._runner = Runner()
        self._runner.configure(precision, memory_budget, graphs=graphs, chunk=chunk)
        if isinstance(vae, str | os.PathLike):
            vae = load_vae(vae, config=config).to(devices.resolve(None))
        elif config is not None:
            raise InputError("config is for a VAE's single file; a module has its own")
        if not isinstance(vae, nn.Module) or not callable(getattr(vae, "decode", None)):
            raise InputError(
                f"vae must be a module with a decode method, a file, a folder or a hub id, "
                f"not {type(vae).__name__}"
            )
        self._vae: Any = vae

    def __call__(self, latent: Tensor) -> Tensor:
        """Decode a latent whose scale and shift have been undone, as `vae.decode` expects."""
        _latents.check_kind(latent)
        return self._runner.attempt(
            lambda: self._decode(latent), lambda: _host.decode(self._vae, latent)
        )

    def stream(
        self, latent: Tensor, *, progress: bool | Report = False
    ) -> Generator[Tensor, None, None]:
        """The same decode in pieces, each as soon as it is ready. Join them along the frames' axis,
        or for a latent without frames along the batch.

        `progress=True` draws a bar, and a function is called with the frames done and their total.
        To cancel, close the generator, or raise from that function.
        """
        _latents.check_kind(latent)
        progress = progress if callable(progress) else switch("progress", progress)
        with self._runner.lock:
            try:
                steps, engine = self._current(latent)
                # The caller may overwrite the latent while the pieces are still being made.
                has_budget = self._runner.setting.budget_bytes is not None
                kept = latent.detach().to("cpu" if has_budget else latent.device, copy=True)
                if not engine.identity.takes_clips:
                    return self._stream_calls(kept, engine.batch(kept), progress)
                return self._stream_clip(self._runner.clip(steps, engine, kept), kept, progress)
            except Exception as error:
                self._runner.reason_for(error)  # each call below gives its own
            count = _host.frames_at_once(self._vae, latent)
            return self._stream_calls(latent.clone(), count, progress)

    def tune(
        self,
        latent: Tensor,
        *,
        mode: str = "hybrid",
        workspace_limit: int | str | None = None,
        progress: bool = True,
    ) -> "pd.DataFrame":
        """Time the tiles, batches or chunks that fit this latent's decode, then the solvers on
        each of its convolutions, and remember the fastest.

        "hybrid" keeps what was tuned before, and tries only solvers that compile nothing for a new
        size. "find" times them all afresh. `workspace_limit` is bytes, or text such as "64MiB".
        Gives a row for each shape of convolution, and in `attrs["plans"]` one for each plan timed.
        """
        # Here, since a program that only decodes should not wait for pandas and SciPy to load.
        from labkit.decode._tune import tune
        from labkit.ops.conv.find import MODES
        from labkit.timing.timer import QUIET

        _latents.check_kind(latent)
        require_choice("mode", mode, MODES)
        progress, limit_bytes = switch("progress", progress), math.inf
        if workspace_limit is not None:
            limit_bytes = units.parse_size("workspace_limit", workspace_limit)
        with QUIET, self._runner.lock:  # in the order of a Lab that times this decoder
            try:
                _, engine = self._current(latent.detach())
            except Unsupported as reason:
                raise InputError(f"there is nothing to tune, since {reason}") from None
            self._runner.drop_engines()  # their plans and graphs belong to the old choices
            with plain_mode(engine.identity.device), engine.switched():
                database = self._runner.setting.database
                return tune(engine, latent.detach(), database, mode, limit_bytes, progress)

    def stats(self) -> dict[str, Any]:
        """`calls` and their `time`, the last `plan` and `kernels` or `fallback`, `peak_bytes`,
        `retries`, any `graph_error`, and the hit rates of the `caches` and the `pool`.
        """
        return self._runner.stats()

    def _stream_calls(
        self, latent: Tensor, count: int, progress: bool | Report
    ) -> Generator[Tensor, None, None]:
        """For frames that do not depend on each other, or a VAE that is not known to."""
        axis = 2 if latent.ndim == 5 else 0
        with reporting(progress) as report:
            for index, part in enumerate(latent.split(count, axis)):
                ready = [self(part)]
                more = latent.shape[axis] - index * count - part.shape[axis]
                done = index * count + ready[0].shape[axis]
                report(done, done + more)
                yield ready.pop()  # so that only the caller holds it

    def _stream_clip(
        self, clip: ClipStream, latent: Tensor, progress: bool | Report
    ) -> Generator[Tensor, None, None]:
        """If the engine fails midway, the host gives the frames that are left."""
        with reporting(progress) as report:
            try:
                return (yield from clip.frames(report))
            except Exception as error:
                if clip.is_with_caller:  # who may cancel by raising
                    raise
                reason = self._runner.reason_for(error)

            def refuse() -> Tensor:
                raise Unsupported(reason)

            whole = self._runner.attempt(refuse, lambda: _host.decode(self._vae, latent))
            report(whole.shape[2], whole.shape[2])
            yield whole[:, :, clip.frames_given :].clone()

    def _decode(self, latent: Tensor) -> Tensor:
        self._check_tiling(latent)
        return self._runner.decode(self._lower, latent)

    def _current(self, latent: Tensor) -> tuple[Steps, Engine]:
        check_call(latent)
        self._check_tiling(latent)
        try:
            return self._runner.current(self._lower, latent)
        finally:
            self._runner.leave()

    def _lower(self) -> Lowered:
        return for_call(self._vae, vars(self._vae).get("decode"))

    def _check_tiling(self, latent: Tensor) -> None:
        # Whoever sets a budget asks for labkit's tiles instead.
        tile = own_tile(self._vae) if self._runner.setting.budget_bytes is None else None
        if tile and any(map(operator.gt, latent.shape[-2:], tile)):
            raise Unsupported("the VAE's own tiling is on")
