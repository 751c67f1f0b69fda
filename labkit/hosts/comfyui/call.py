"""One node's call, in either direction: ComfyUI loads the VAE, the engine runs, a bar moves."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import Any

import comfy.utils
import torch
from comfy import model_management
from torch import Tensor

from labkit.hosts.comfyui import lowering, memory, weight_check
from labkit.vae import inputs
from labkit.vae.calls import check_call
from labkit.vae.direction import Direction
from labkit.vae.families.lookup import Lowered
from labkit.vae.families.stock import Unsupported
from labkit.vae.graph.network import Graph
from labkit.vae.plan.budget import Room, Tile
from labkit.vae.plan.memory import GPU_FIXED_BYTES
from labkit.vae.plan.tiles import Box
from labkit.vae.run import side_stream
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.engine import Engine
from labkit.vae.run.interpreter import within

_TICKS = 100
# An input within this share of the working memory goes to the GPU whole. A small plan is mostly
# room for the allocator, which does not count.
_SMALL_SHARE, _ALLOCATOR_BYTES = 0.01, 2 * GPU_FIXED_BYTES


class Call(ABC):
    """A subclass does what a `comfy.sd.VAE` does before and after that half of its module."""

    DIRECTION: Direction

    def __init__(self, vae: Any) -> None:
        self.vae, self.runner = vae, memory.runner_of(vae, self.DIRECTION)

    def run(self, x: Tensor, tile: Tile | None, *, in_own_dtype: bool) -> Tensor:
        """From the node's input to its output. `tile` is in the image's frames and pixels."""
        vae, runner = self.vae, self.runner
        try:
            lowered = self._lowered(x, tile, in_own_dtype)
            x = self.arranged(x)
            bar = _Bar()
            if (result := self._run_ahead(lowered, x, bar)) is None:
                result = self._result(*runner.current(lambda: lowered, x), x, bar, lambda: None)
            bar.report(1, 1)
            return result
        except Unsupported:
            runner.release()
            raise
        finally:
            memory.declare_kept(vae, runner)

    @property
    def output_dtype(self) -> torch.dtype:
        return getattr(self.vae, "vae_output_dtype", lambda: torch.float32)()

    @abstractmethod
    def arranged(self, x: Tensor) -> Tensor:
        """The node's input, in the shape that the graph takes."""

    @abstractmethod
    def joined(self, pieces: Iterable[Tensor], axis: int, size: torch.Size) -> Tensor:
        """The node's output. The graph's has this `size`, and comes in pieces along `axis`."""

    def converted(self, part: Tensor, device: torch.device) -> Tensor:
        """A part of what was arranged, just before the engine reads it on `device`."""
        return self._moved(part, device)

    def input_tile(self, tile: Tile) -> Tile:
        return tile

    def _moved(self, x: Tensor, device: torch.device) -> Tensor:
        # A GPU rearranges it faster than the host would, but no budget's plan counts this copy.
        return side_stream.uploaded(x, device) if self.runner.setting.budget_bytes is None else x

    def _lowered(self, x: Tensor, tile: Tile | None, in_own_dtype: bool) -> Lowered:
        vae, runner, direction = self.vae, self.runner, self.DIRECTION
        lowering.family(vae, direction)
        inputs.check_kind(x, direction)
        check_call(x, direction)
        pins = not model_management.args.disable_pinned_memory
        room = Room(tile and self.input_tile(tile), memory.FreeMemory.of(vae), pins)
        runner.change(room=room._replace(holds=False))  # ComfyUI could not count those gigabytes
        if runner.engine is None:  # with room for labkit's copy of the weights, to plan with
            model = vae.first_stage_model
            weights = getattr(model, direction.network, model).parameters()
            memory.load(vae, sum(weight.nbytes for weight in weights))
        elif not memory.is_loaded_as_it_is(vae):
            memory.load(vae, 0)
        memory.release_on_unload(vae.patcher)
        return lowering.lower(vae, direction, in_own_dtype=in_own_dtype)

    def _run_ahead(self, lowered: Lowered, x: Tensor, bar: "_Bar") -> Tensor | None:
        """On the last call's engine, while the weights are hashed. None if the VAE has changed."""
        if side_stream.queues(lowered.device) and (engine := self.runner.unhashed(lowered, x)):
            confirm = weight_check.start(lowered, engine)
            with contextlib.suppress(weight_check.Changed):
                return self._result(lowered.graph, engine, x, bar, confirm)
        return None

    def _result(
        self, graph: Graph, engine: Engine, x: Tensor, bar: "_Bar", confirm: Callable[[], None]
    ) -> Tensor:
        """`confirm` is called once the device has work, and before any result is looked at."""
        wanted_bytes = engine.wanted_bytes(x)
        memory.make_room(self.vae, self.runner, wanted_bytes)
        # One copy from the host takes less of the host's time than one for each chunk.
        if x.nbytes <= _SMALL_SHARE * (wanted_bytes - _ALLOCATOR_BYTES):
            x = self._moved(x, engine.identity.device)
        axis = 2 if engine.identity.takes_clips else 0
        with contextlib.closing(self._pieces(graph, engine, x, bar, confirm)) as pieces:
            return self.joined(pieces, axis, engine.graph.output_size(x.shape))

    def _pieces(
        self, graph: Graph, engine: Engine, x: Tensor, bar: "_Bar", confirm: Callable[[], None]
    ) -> Generator[Tensor, None, None]:
        runner = self.runner
        convert = functools.partial(self.converted, device=engine.identity.device)
        if engine.identity.takes_clips:
            clip = runner.clip(graph, engine, _Converting(x, convert))
            yield from clip.pieces(bar.report, confirm=confirm)
            return
        batch = engine.batch(x)
        for start in range(0, len(x), batch):
            progress = within(lambda done: bar.report(done, len(x)), start)
            yield runner.images(graph, engine, convert(x[start : start + batch]), progress, confirm)


class _Converting(ClipSource):
    """Holds the caller's own clip, and converts only the frames that are being read."""

    def __init__(self, clip: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__(clip)
        self._convert = convert

    def frames(self, start: int, stop: int, box: Box | None = None) -> Tensor:
        return self._convert(super().frames(start, stop, box))


class _Bar:
    """ComfyUI's progress bar, and its cancel button."""

    def __init__(self) -> None:
        self._bar, self._ticks = comfy.utils.ProgressBar(_TICKS), 0
        self.report(0, 1)

    def report(self, done: float, total: float) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if (ticks := int(_TICKS * done / total)) > self._ticks:  # a retry does not take it back
            self._bar.update(ticks - self._ticks)
            self._ticks = ticks
