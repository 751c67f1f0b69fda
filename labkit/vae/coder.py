"""What `Decoder` and `Encoder` share: one half of a diffusers VAE, on the engine or by itself."""

import functools
import math
import operator
import os
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from labkit import devices, units
from labkit.errors import InputError, require_choice, switch
from labkit.vae import inputs
from labkit.vae.calls import check_call
from labkit.vae.direction import Direction
from labkit.vae.families import diffusers_vae
from labkit.vae.families.lookup import Lowered
from labkit.vae.families.stock import Unsupported
from labkit.vae.files.models import Config, load_vae
from labkit.vae.graph.network import Graph
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.engine import Engine, plain_mode
from labkit.vae.run.video_stream import ClipStream, Report, reporting
from labkit.vae.runner import Runner

if TYPE_CHECKING:
    import pandas as pd

Options = Mapping[str, Any]  # further arguments of the VAE's own method
_NO_OPTIONS: Options = {}


class Coder:
    _DIRECTION: Direction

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
        method, network = self._DIRECTION[:2]
        self._runner = Runner(self._DIRECTION)
        self._runner.configure(precision, memory_budget, graphs=graphs, chunk=chunk)
        if isinstance(vae, str | os.PathLike):
            vae = load_vae(vae, config=config).to(devices.resolve(None))
        elif config is not None:
            raise InputError("config is for a VAE's single file; a module has its own")
        if not isinstance(vae, nn.Module) or not callable(getattr(vae, method, None)):
            raise InputError(
                f"vae must be a module with the method {method}, a file, a folder or a hub id, "
                f"not {type(vae).__name__}"
            )
        if getattr(vae, network, vae) is None:
            raise InputError(f"this VAE came without the weights of its {network}")
        self._vae: Any = vae

    def __repr__(self) -> str:
        return f"<labkit.{self._DIRECTION.network.title()} of {type(self._vae).__name__}>"

    def stats(self) -> dict[str, Any]:
        """Return statistics about the calls so far.

        Returns:
            A dict with these keys.

            - `calls` is the number of calls that returned a result.
            - `fallback` is None, or the reason why the VAE's own method ran the last call.
            - `time` describes the last 1,000 calls. It has `mean_s`, `median_s`, `min_s`, `max_s`
              and `std_s` in seconds, and the number that were `fast` (under 0.1 seconds), `medium`
              and `slow` (1 second or more).
            - `plan` says how the last call ran. It has the `precision`, the `batch` that ran at a
              time, the `tile` size in pixels (None for whole frames), the `chunk` length in latent
              frames (None for images), the planned memory `size_bytes`, the `spilled_bytes` that
              went to host memory, and `why` this plan was chosen.
            - `kernels` names the kernels of the last call, which are "hopper", "portable" or
              "torch". Both it and `plan` are None before the first call and after a fallback.
            - `graph_error` is None, or the reason why capturing a CUDA graph failed.
            - `peak_bytes` is the largest `size_bytes` so far. It is a planned upper bound, and not
              a measurement.
            - `retries` counts the retries after an fp16 `overflow` and after running
              `out_of_memory`.
            - `caches` has the hit rates of the cached `weights`, `plans` and `graphs`, and the
              overall `hit_rate`. Each is None before its first lookup.
            - `pool` is `Pool.stats` for the working memory.
        """
        return self._runner.stats()

    def _result(self, numbers: Tensor) -> Any:
        return diffusers_vae.result(self._vae, self._DIRECTION, numbers)

    def _call(self, x: Tensor, options: Options) -> Any:
        inputs.check_kind(x, self._DIRECTION)

        def by_engine() -> Any:
            self._check_tiling(x)
            return self._result(self._runner.run(functools.partial(self._lower, options), x))

        return self._runner.attempt(by_engine, lambda: self._by_host(x, options))

    def _stream(
        self,
        x: Tensor,
        options: Options,
        progress: bool | Report,
        more: Iterable[Tensor] | None = None,
    ) -> Generator[Any, None, None]:
        """`more` are the frames that follow those of `x`, if they are yet to be read."""
        inputs.check_kind(x, self._DIRECTION)
        progress = progress if callable(progress) else switch("progress", progress)
        has_budget = self._runner.setting.budget_bytes is not None

        def kept(piece: Tensor) -> Tensor:
            """The caller may overwrite its tensor while the results are still being made."""
            return piece.detach().to("cpu" if has_budget else piece.device, copy=True)

        with self._runner.lock:
            try:
                graph, engine = self._current(x, options, goes_on=more is not None)
                if not engine.identity.takes_clips:
                    count = engine.batch(x)  # which also refuses a small budget at once
                    # A video VAE's few frames make one latent frame together.
                    return self._stream_calls(
                        kept(x), options, more, None if graph.has_time else count, progress
                    )
                source = ClipSource(kept(x), None if more is None else map(kept, more))
                return self._stream_clip(
                    self._runner.clip(graph, engine, source), options, progress
                )
            except Exception as error:
                self._runner.reason_for(error)  # each call below gives its own
            is_by_frame = diffusers_vae.takes_only_images(self._vae)
            return self._stream_calls(
                x.clone(), options, more, 1 if is_by_frame else None, progress
            )

    def _tune(
        self,
        x: Tensor,
        options: Options,
        mode: str,
        workspace_limit: int | str | None,
        progress: bool,
    ) -> "pd.DataFrame":
        # Here, since a program that never tunes should not wait for pandas and SciPy to load.
        from labkit.ops.conv.find import MODES
        from labkit.timing.timer import QUIET
        from labkit.vae.tuning import tune

        inputs.check_kind(x, self._DIRECTION)
        require_choice("mode", mode, MODES)
        progress, limit_bytes = switch("progress", progress), math.inf
        if workspace_limit is not None:
            limit_bytes = units.parse_size("workspace_limit", workspace_limit)
        with QUIET, self._runner.lock:  # in the order of a Lab that times this object
            try:
                _, engine = self._current(x.detach(), options)
            except Unsupported as reason:
                raise InputError(f"there is nothing to tune, since {reason}") from None
            self._runner.drop_engines()  # their plans and graphs belong to the old choices
            with plain_mode(engine.identity.device), engine.switched():
                policy = self._runner.setting.policy
                return tune(engine, x.detach(), policy, mode, limit_bytes, progress)

    def _stream_calls(
        self,
        x: Tensor,
        options: Options,
        more: Iterable[Tensor] | None,
        count: int | None,
        progress: bool | Report,
    ) -> Generator[Any, None, None]:
        """So many frames at a time if they are independent. With None, they are not known to be."""
        axis, done = 2 if x.ndim == 5 else 0, 0
        if count is None and more is not None:
            x, more = torch.cat([x, *(piece.clone() for piece in more)], 2), None
        total = x.shape[axis] if more is None else None
        with reporting(progress, self._DIRECTION) as report:
            for piece in (piece for pieces in ([x], more or ()) for piece in pieces):
                for part in piece.split(count, axis) if count else [piece]:
                    ready = [self._call(part, options)]
                    length = part.shape[axis]
                    if isinstance(ready[0], Tensor):  # a clip may have grown
                        length = max(length, ready[0].shape[axis])
                    done += length
                    report(done, total and max(done, total))
                    yield ready.pop()  # so that only the caller holds it

    def _stream_clip(
        self, clip: ClipStream, options: Options, progress: bool | Report
    ) -> Generator[Any, None, None]:
        """If the engine fails midway, the host gives the frames that are left."""
        with reporting(progress, self._DIRECTION) as report:
            try:
                return (yield from clip.results(report, self._result))
            except Exception as error:
                if clip.is_with_caller:  # who may cancel by raising
                    raise
                reason = self._runner.reason_for(error)

            def refuse() -> Tensor:
                raise Unsupported(reason)

            given, rest = clip.rest()
            whole = self._runner.attempt(refuse, lambda: self._by_host(rest, options))
            clip.report_all(report)
            yield self._result(diffusers_vae.numbers(whole)[:, :, given:].clone())

    def _by_host(self, x: Tensor, options: Options) -> Any:
        return diffusers_vae.call(self._vae, self._DIRECTION, x, **options)

    def _current(
        self, x: Tensor, options: Options = _NO_OPTIONS, *, goes_on: bool = False
    ) -> tuple[Graph, Engine]:
        check_call(x, self._DIRECTION)
        self._check_tiling(x)
        try:
            return self._runner.current(functools.partial(self._lower, options), x, goes_on=goes_on)
        finally:
            self._runner.leave()

    def _lower(self, options: Options) -> Lowered:
        method = vars(self._vae).get(self._DIRECTION.method)
        return diffusers_vae.lower(self._vae, self._DIRECTION, method, **options)

    def _check_tiling(self, x: Tensor) -> None:
        if self._runner.setting.budget_bytes is not None:  # which asks for labkit's tiles instead
            return
        tile = diffusers_vae.own_tile(self._vae, self._DIRECTION)
        if tile and any(map(operator.gt, x.shape[:1:-1], tile[::-1])):
            raise Unsupported("the VAE's own tiling is on")
