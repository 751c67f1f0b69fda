"""One snapshot of a VAE's weights, ready to decode in one precision."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.decode import _footprint, _shapes
from labkit.decode._buffers import Buffers
from labkit.decode._clip_plan import CHUNKS, ClipPlanner
from labkit.decode._clips import Clips, Piece
from labkit.decode._execute import Progress, execute, unwatched, within
from labkit.decode._fit import Attempt, Fitter, Room
from labkit.decode._graphs import Graphs
from labkit.decode._image_plan import ImagePlanner
from labkit.decode._monitor import Monitor
from labkit.decode._pack import pack, still
from labkit.decode._plan import MAX_SHAPES, Plan, Planner, Solvers
from labkit.decode._precision import Precision
from labkit.decode._steps import Steps, is_causal, latent_channels
from labkit.decode._sweep import execute_sweeps
from labkit.decode._techniques import Techniques, Unfused
from labkit.decode._workspace import Workspace
from labkit.memory import resident
from labkit.memory.planner import Layout
from labkit.memory.pool import Pool
from labkit.ops.conv.convolver import Convolver
from labkit.ops.conv.database import Database

_UNTENDED_GROWTH = 3  # of a plan's size, in PyTorch's GPU allocator without `one_block`

_Lent = contextlib.AbstractContextManager[list[Tensor]]


class Identity(NamedTuple):
    """All that an engine was built from. While this is the same, so are its pixels."""

    device: torch.device
    precision: Precision
    image_dtype: torch.dtype
    structure: list[Hashable]
    fingerprint: bytes | None  # None if it serves one call only
    takes_clips: bool  # if not, it takes each frame as an image
    kernels: str


class Setting(NamedTuple):
    """What a decoder's engines share."""

    pools: Callable[[torch.device], Pool]
    database: Database
    monitor: Monitor
    budget_bytes: int | None = None
    graphs: bool = True
    chunk: int | None = None
    room: Room = Room()
    techniques: Techniques = Techniques()


@contextlib.contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """No autograd and no autocast; and no inference mode, whose buffers later calls can't reuse."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        devices.current(device),
    ):
        yield


class Engine:
    def __init__(self, steps: Steps, identity: Identity, setting: Setting) -> None:
        self.identity, self._setting = identity, setting
        self.latent_channels = latent_channels(steps)
        device, precision = identity[:2]
        steps = steps if identity.takes_clips else still(steps)
        self._steps = pack(steps, precision.dtype, precision.first_dtype, device)
        self._pool = setting.pools(device)
        self.planner = self._planner()
        self.fitter = self._fitter(self.planner)
        # Each graph keeps memory, so a budget has room for one.
        self._graphs = Graphs() if setting.budget_bytes is None else Graphs(1)
        self._workspace = Workspace(self._pool, device)
        conv = Convolver(self.planner.chooser(Solvers()), half_sums=precision.half_sums)
        self._convolver = functools.lru_cache(MAX_SHAPES)(
            lambda solvers, chooser=self.planner.chooser: conv.choosing(chooser(solvers))
        )

    @functools.cached_property
    def stream_fitter(self) -> Fitter:
        return self._fitter(self._planner(streams=True))

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """Planning and running both depend on these."""
        device, precision = self.identity[:2]
        fuses = self._setting.techniques.fusion
        with (
            precision.switches(device),
            contextlib.nullcontext() if fuses else devices.without_triton(),
        ):
            yield

    def decode(
        self, latent: Tensor, image: Tensor | None = None, progress: Progress = unwatched
    ) -> Tensor:
        """Into `image`, or else into a tensor of its own: never a graph's buffer.

        `progress` is told how many images are done, in fractions too, and may raise to cancel.
        """
        if latent.ndim == 5 and not self.identity.takes_clips:
            image = self._or_new(image, latent.shape)
            for frames, into in zip(_as_images(latent), _as_images(image), strict=True):
                self.decode(frames, into, progress)
            return image
        with self.switched():
            misses = self.fitter.plans.cache_info().misses
            plan = self.plan(latent.shape)
            is_known = misses == self.fitter.plans.cache_info().misses
            self._setting.monitor.looked_up("plans", is_known)
            for attempt in self.attempts(self.fitter, latent.shape, plan):
                with attempt as plan:
                    return self.run(latent, plan, image, progress)
        raise AssertionError("the last attempt raises")

    def decode_at_once(self, latent: Tensor) -> Tensor:
        """As `decode`, in any mode. If the shape is the last one's, the GPU starts before planning.

        After a wait, the host's caches are cold, and getting to the replay takes most of a
        millisecond.
        """
        self._graphs.start(latent.detach()[:, :, 0] if latent.ndim == 5 else latent.detach())
        try:
            with plain_mode(self.identity.device):
                return self.decode(latent)
        finally:
            self._graphs.forget_start()

    def plan(self, shape: torch.Size) -> Plan:
        return self.fitter.plan(shape)

    def batch(self, latent: Tensor) -> int:
        with plain_mode(self.identity.device), self.switched():
            return self.plan(self.sample_of(latent).shape).batch

    def wanted_bytes(self, latent: Tensor) -> int:
        """What a stream would add on the device, with one piece, if others made way for it."""
        if self.identity.takes_clips:
            fitter, shape = self.stream_fitter, latent.shape
        else:
            fitter, shape = self.fitter, self.sample_of(latent).shape
        with plain_mode(self.identity.device), self.switched():
            return fitter.wanted_bytes(shape)

    def sample_of(self, latent: Tensor) -> Tensor:
        """A part that is planned like the whole."""
        if self.identity.takes_clips:
            return latent[:1, :, : 1 + max(*CHUNKS, self._setting.chunk or 0)]
        return _as_images(latent)[0] if latent.ndim == 5 else latent

    def attempts(self, fitter: Fitter, shape: torch.Size, plan: Plan) -> Iterator[Attempt]:
        return fitter.attempts(shape, plan, self._setting.monitor, self.release)

    def run(
        self,
        latent: Tensor,
        plan: Plan,
        image: Tensor | None = None,
        progress: Progress = unwatched,
    ) -> Tensor:
        """Call it inside `switched`."""
        device, precision = self.identity[:2]
        image = self._or_new(image, latent.shape)
        if not self._setting.graphs:
            plan = plan._replace(graph=False)
        if self._setting.budget_bytes is not None and not plan.graph:
            self._drop_graphs()
        if plan.chunks is not None:
            clip, into = (x if x.ndim == 5 else x[:, :, None] for x in (latent, image))
            report = within(progress, 0, len(latent) / clip.shape[2])
            for _ in self.pieces(clip, plan, 0, report, lambda shape: into):
                pass
            return image
        method = self._execute_tightly if self._is_tight(plan) else self._execute
        execute_part = functools.partial(method, plan)
        for start in range(0, len(latent), plan.batch):
            part, into = latent[start : start + plan.batch], image[start : start + plan.batch]
            if plan.graph:
                self._hold_buffers(plan, part.shape)
                name = plan.solvers, plan.schedule
                result, hit = self._graphs(
                    execute_part, name, part.to(device, precision.first_dtype)
                )
                self._setting.monitor.looked_up("graphs", hit)
                self._setting.monitor.graph_error = self._graphs.error
                into.copy_(result)
                del result
            else:
                execute_part(part, into, within(progress, start, len(part)))
        return image

    def pieces(
        self,
        latent: Tensor,
        plan: Plan,
        start: int = 0,
        progress: Progress = unwatched,
        new: Callable[[torch.Size], Tensor] | None = None,
    ) -> Generator[Piece, None, None]:
        """A clip, as the plan's segments. Advance it inside `switched`."""
        assert plan.chunks is not None
        device, block_bytes = self.identity.device, plan.chunks.block_bytes
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if self._is_tight(plan):
            # One pixel allocates all that lasts: the solvers' weights, and cuBLAS's workspace.
            pixel = latent[:1, :, :2, :1, :1]
            self.run(pixel, self.planner.for_one_pixel(plan))
            torch.cuda.empty_cache()
            around = functools.partial(_footprint.one_block, plan.chunks.temporary_bytes, device)
        self._make_room(plan, block_bytes)
        report = self._tidier(plan, latent.shape, block_bytes, progress)
        conv, dtype = self._convolver(plan.solvers), self.identity.precision.first_dtype
        clips = Clips(self._steps, conv, plan.chunks, dtype, device, self._workspace)
        yield from clips.pieces(latent, start, new or self._empty, report, around)

    def forget_plans(self) -> None:
        self.fitter.plans.cache_clear()

    def release(self) -> None:
        """Give back the memory that is kept between calls."""
        self.fitter.roomy.clear()
        self._drop_graphs()
        self._pool.trim()
        if self.identity.device.type == "cuda":
            torch.cuda.empty_cache()

    def _planner(self, *, streams: bool = False) -> Planner:
        (device, precision), setting = self.identity[:2], self._setting
        shared = self._steps, precision, device, setting.database, setting.budget_bytes
        if is_causal(self._steps):
            return ClipPlanner(*shared, setting.techniques, chunk=setting.chunk, streams=streams)
        return ImagePlanner(*shared, setting.techniques)

    def _fitter(self, planner: Planner) -> Fitter:
        budget_bytes, room = self._setting.budget_bytes, self._setting.room
        return Fitter(planner, budget_bytes, room, self._pool, self.identity.image_dtype)

    def _drop_graphs(self) -> None:
        """And with them the block whose addresses they hold."""
        self._graphs.clear()
        self._workspace.drop()

    def _hold_buffers(self, plan: Plan, shape: torch.Size) -> None:
        """Smaller shapes share a larger one's block, except where a budget has no room for that."""
        is_planned = self.planner.pooled and plan.schedule is None
        size_bytes = self.planner.buffers(shape).layout.size_bytes if is_planned else 0
        spare_bytes = self._workspace.held_bytes - size_bytes
        if spare_bytes < 0 or (spare_bytes and self._setting.budget_bytes is not None):
            self._graphs.drop_captures()
            self._workspace.drop()
            if is_planned:
                self._workspace.hold(self.planner.buffers(shape))

    def _is_tight(self, plan: Plan) -> bool:
        """Whether a GPU's allocator, left to itself, might reserve more than there is room for."""
        if self.identity.device.type != "cuda":
            return False
        budget_bytes = self._setting.budget_bytes or math.inf
        if plan.chunks is not None:
            growth_bytes = (_UNTENDED_GROWTH - 1) * plan.chunks.temporary_bytes
            return plan.size_bytes > 0 and plan.size_bytes + growth_bytes > budget_bytes
        return plan.schedule is not None or _UNTENDED_GROWTH * plan.size_bytes > budget_bytes

    def _execute_tightly(
        self,
        plan: Plan,
        latent: Tensor,
        image: Tensor | None = None,
        progress: Progress = unwatched,
    ) -> Tensor:
        device, image = self.identity.device, self._or_new(image, latent.shape)
        if not torch.cuda.is_current_stream_capturing():
            # One pixel allocates all that lasts: the solvers' weights, and cuBLAS's workspace.
            self._execute(self.planner.for_one_pixel(plan), latent[:1, :, :1, :1])
        held_bytes = self._workspace.held_bytes if plan.graph and plan.schedule is None else 0
        with _footprint.one_block((plan.schedule or plan).size_bytes - held_bytes, device):
            return self._execute(plan, latent, image, progress)

    def _execute(
        self,
        plan: Plan,
        latent: Tensor,
        image: Tensor | None = None,
        progress: Progress = unwatched,
    ) -> Tensor:
        device, precision = self.identity[:2]
        conv, schedule = self._convolver(plan.solvers), plan.schedule
        if schedule is not None:
            image, size = self._or_new(image, latent.shape), schedule.arena_bytes
            between = self._tidier(plan, latent.shape, size, progress)
            with self._arena(plan, size) as (arena,):
                assert isinstance(self.planner, ImagePlanner)
                layers = self.planner.layers
                return execute_sweeps(layers, schedule.sweeps, conv, latent, arena, image, between)
        latent = latent.to(device, precision.first_dtype)
        if not (self._setting.techniques.fusion or is_causal(self._steps)):
            conv = Unfused(conv)
        if self.planner.pooled:
            with self._buffers(plan, self.planner.buffers(latent.shape)) as buffers:
                result = execute(self._steps, conv, latent, buffers, progress=progress)
        else:
            result = execute(self._steps, conv, latent, progress=progress)
        return result if image is None else image.copy_(result)

    def _tidier(
        self, plan: Plan, shape: torch.Size, arena_bytes: int, progress: Progress
    ) -> Progress:
        """`progress`, which on a CPU also keeps the resident memory down."""
        if self.identity.device.type != "cpu":
            return progress
        resident_bytes = min(arena_bytes, self._pool._idle_bytes())
        tidy = resident.tidier(
            max(plan.size_bytes, self.fitter.allowed_bytes(shape)) - resident_bytes
        )

        def report(done: float) -> None:
            tidy()
            progress(done)

        return report

    def _arena(self, plan: Plan, size_bytes: int) -> _Lent:
        """On a GPU it lies in `one_block`, with the strips."""
        device = self.identity.device
        if self.planner.pooled and device.type == "cpu" and size_bytes:
            layout = Layout([0], size_bytes, size_bytes)
            return self._buffers(plan, Buffers([((size_bytes,), torch.uint8)], layout))
        return contextlib.nullcontext([torch.empty(size_bytes, dtype=torch.uint8, device=device)])

    def _buffers(self, plan: Plan, buffers: Buffers) -> _Lent:
        if plan.graph:
            return contextlib.nullcontext(self._workspace.held(buffers))
        self._make_room(plan, buffers.layout.size_bytes)
        return self._workspace.lent(buffers)

    def _make_room(self, plan: Plan, block_bytes: int) -> None:
        """An earlier call's larger block would serve, but leave no room for the temporaries."""
        spare_bytes = self._pool._idle_bytes() - block_bytes
        if spare_bytes > (self._setting.budget_bytes or math.inf) - plan.size_bytes:
            self._pool.trim()

    def _or_new(self, image: Tensor | None, shape: torch.Size) -> Tensor:
        return self._empty(_shapes.image_shape(self._steps, shape)) if image is None else image

    def _empty(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape, dtype=self.identity.image_dtype, device=self.identity.device)


def _as_images(clips: Tensor) -> list[Tensor]:
    """Views of [batch, channels, height, width], as few as will do."""
    return [clips[:, :, 0]] if clips.shape[2] == 1 else list(clips.transpose(1, 2))
