"""One snapshot of a network's weights, ready to run in one precision."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.memory import resident
from labkit.memory.planner import Layout
from labkit.memory.pool import Pool
from labkit.ops import carry
from labkit.ops.conv.convolver import Convolver
from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.pack import pack, still, unfolded
from labkit.vae.plan import memory
from labkit.vae.plan.budget import Attempt, Fitter, Room
from labkit.vae.plan.clips import CHUNKS, ClipPlanner
from labkit.vae.plan.images import ImagePlanner
from labkit.vae.plan.planner import Plan, Planner, Policy
from labkit.vae.plan.schedule import Schedule
from labkit.vae.precision import Precision
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.clips import Clips, Means, Piece
from labkit.vae.run.graphs.images import Graphs
from labkit.vae.run.graphs.lent import LentGraphs
from labkit.vae.run.interpreter import Progress, execute, unwatched, within
from labkit.vae.run.monitor import Monitor
from labkit.vae.run.rehearsal import rehearse
from labkit.vae.run.spills import HostMemory
from labkit.vae.run.sweeps import run_sweeps
from labkit.vae.run.workspace import Workspace, one_block

_UNTENDED_GROWTH = 3  # of a plan's size, in PyTorch's GPU allocator without `one_block`
_REHEARSED: set[int] = set()


class Identity(NamedTuple):
    """All that an engine was built from. While this is the same, so are its results."""

    device: torch.device
    precision: Precision
    result_dtype: torch.dtype
    structure: list[Hashable]
    fingerprint: bytes | None  # None if it serves one call only
    takes_clips: bool  # if not, it takes each frame as an image
    kernels: str


class Setting(NamedTuple):
    """What a runner's engines share."""

    pools: Callable[[torch.device], Pool]
    policy: Policy
    monitor: Monitor
    budget_bytes: int | None = None
    graphs: bool = True
    chunk: int | None = None
    room: Room = Room()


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
    """Inputs and results are channels-first, as their callers have them."""

    def __init__(self, graph: Graph, identity: Identity, setting: Setting) -> None:
        self.identity, self._setting = identity, setting
        device, precision = identity[:2]
        self._host = HostMemory(device, may_pin=setting.room.pins)
        with self.switched():
            graph = graph if identity.takes_clips else still(graph)
            graph = unfolded(graph, precision.unfolded)
            self.graph = pack(graph, device, precision.dtype, precision.latent_dtype)
            self._pool = setting.pools(device)
            self.planner = self._planner()
            self._compile()
        self.fitter = self._fitter(self.planner)
        # Each CUDA graph keeps memory, so a budget has room for one.
        self._graphs = Graphs() if setting.budget_bytes is None else Graphs(1)
        self._lent_graphs: LentGraphs | None = None
        self._workspace = Workspace(self._pool, device)
        large = Convolver(functools.partial(setting.policy.solver, large_weights=True))
        small = large.choosing(functools.partial(setting.policy.solver, large_weights=False))
        self._convolvers = {True: large, False: small}
        self._prepared: Hashable = None

    @functools.cached_property
    def stream_fitter(self) -> Fitter:
        return self._fitter(self._planner(streams=True))

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """Planning and running both depend on these."""
        device, precision = self.identity[:2]
        with precision.switches(device), self._setting.policy.context():
            yield

    def __call__(
        self, x: Tensor, result: Tensor | None = None, progress: Progress = unwatched
    ) -> Tensor:
        """Into `result`, or else into a tensor of its own: never a CUDA graph's buffer.

        `progress` is told how many items are done, in fractions too, and may raise to cancel.
        """
        if x.ndim == 5 and not self.identity.takes_clips:
            result = self._or_new(result, x.shape)
            frames = x[:, :, : result.shape[2]]
            for part, into in zip(_as_images(frames), _as_images(result), strict=True):
                self(part, into, progress)
            return result
        with self.switched():
            misses = self.fitter.plans.cache_info().misses
            plan = self.fitter.plan(x.shape)
            is_known = misses == self.fitter.plans.cache_info().misses
            self._setting.monitor.looked_up("plans", is_known)
            for attempt in self.attempts(self.fitter, x.shape, plan):
                with attempt as plan:
                    return self.run(x, plan, result, progress)
        raise AssertionError("the last attempt raises")

    def at_once(self, x: Tensor) -> Tensor:
        """As a call, in any mode. If the shape is the last one's, the GPU starts before planning.

        After a wait, the host's caches are cold, and getting to the replay takes most of a
        millisecond.
        """
        self._graphs.start(x.detach()[:, :, 0] if x.ndim == 5 else x.detach())
        try:
            with plain_mode(self.identity.device):
                return self(x)
        finally:
            self._graphs.forget_start()

    def batch(self, x: Tensor) -> int:
        with plain_mode(self.identity.device), self.switched():
            return self.fitter.plan(self.sample_of(x).shape).batch

    def wanted_bytes(self, x: Tensor) -> int:
        """What a stream would add on the device, with one piece, if others made way for it."""
        with plain_mode(self.identity.device), self.switched():
            if self.identity.takes_clips:
                return self.stream_fitter.wanted_bytes(x.shape)
            return self.fitter.wanted_bytes(self.sample_of(x).shape)

    def sample_of(self, x: Tensor) -> Tensor:
        """A part that is planned like the whole."""
        if self.identity.takes_clips:
            latent_frames = 1 + max(*CHUNKS, self._setting.chunk or 0)
            return x[:1, :, : self.graph.frames(INPUT, latent_frames)]
        if x.ndim == 5:
            return _as_images(x[:, :, :1] if self.graph.has_time else x)[0]
        return x

    def attempts(self, fitter: Fitter, size: torch.Size, plan: Plan) -> Iterator[Attempt]:
        """Those of `Fitter.attempts`, as the statistics count them."""
        monitor, (device, precision) = self._setting.monitor, self.identity[:2]
        for attempt in fitter.attempts(size, plan):
            monitor.planned(attempt.plan, precision.name, devices.kernels(device, precision.dtype))
            yield attempt
            # Not in an `except`, where the traceback keeps the failed attempt's tensors alive.
            monitor.events["out_of_memory"] += 1
            self.release()

    def run(
        self, x: Tensor, plan: Plan, result: Tensor | None = None, progress: Progress = unwatched
    ) -> Tensor:
        """Call it inside `switched`."""
        result = self._or_new(result, x.shape)
        if not (self._pin(plan.schedule) and self._setting.graphs):
            plan = plan._replace(graph=False)
        if self._setting.budget_bytes is not None and not plan.graph:
            self._drop_graphs()
        self._drop_uncounted_weights(plan)
        for start in range(0, len(x), plan.batch):
            part, into = x[start : start + plan.batch], result[start : start + plan.batch]
            if plan.chunks is not None:
                self._run_clip(plan, part, into, within(progress, start))
            elif plan.graph:
                self._replay(plan, part, into)
            else:
                self._run_images(plan, part, into, within(progress, start, len(part)))
        return result

    def pieces(
        self,
        source: ClipSource,
        plan: Plan,
        start: int = 0,
        progress: Progress = unwatched,
        result: Tensor | None = None,
    ) -> Generator[Piece, None, None]:
        """A clip, as the plan's segments: views of any `result`. Advance it inside `switched`."""
        assert plan.chunks is not None
        graph, size, block_bytes = self.graph, source.size, plan.chunks.block_bytes
        self._drop_uncounted_weights(plan)

        def new(span: range) -> Tensor:
            total = graph.latent_frames(size[2])
            first, stop = (graph.frames_done(end, total) for end in (span.start, span.stop))
            if result is not None:
                return result[:, :, first:stop]
            items, channels, _, *sides = graph.output_size(size)
            return self._empty((items, channels, stop - first, *sides))

        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if self._is_tight(plan):
            self._prepare(plan, torch.Size((1, size[1], graph.frame_step + 5, *size[3:])))
            torch.cuda.empty_cache()
            around = functools.partial(one_block, plan.chunks.temporary_bytes, self.identity.device)
        self._make_room(plan, block_bytes)
        planned = size if self.identity.takes_clips else torch.Size((*size[:2], *size[3:]))
        report = self._tidier(plan, planned, block_bytes, progress)
        x, convolver = self.planner.shape(1, *size[3:]), self._convolvers[plan.large_weights]
        graphs = None
        if plan.graph and self._setting.graphs:  # which are this run's alone until it ends
            graphs, self._lent_graphs = self._lent_graphs, None
            graphs = graphs or LentGraphs(self.identity.device, self._setting.monitor)
        with self._workspace.block(Layout([], block_bytes, block_bytes)) as carve:
            clips = Clips(
                graph, plan.chunks, x, size, Means(self.planner.mode, convolver, carve, graphs)
            )
            try:
                yield from clips.pieces(source, start, new, report, around)
            finally:
                self._lent_graphs = graphs

    def forget_plans(self) -> None:
        """And the solvers that they counted on."""
        self.planner = self._planner()
        self.fitter = self._fitter(self.planner)

    def release(self) -> None:
        """Give back the memory that is kept between calls."""
        self.fitter.roomy.clear()
        self._drop_graphs()
        self._host.unpin()
        self._pool.trim()
        if self.identity.device.type == "cuda":
            torch.cuda.empty_cache()

    def _compile(self) -> None:
        """Once for each kind of engine. A budget might have no room for the rehearsal."""
        identity, setting, device = self.identity, self._setting, self.identity.device
        if device.type == "cuda" and devices.runs_triton(device) and setting.budget_bytes is None:
            kind = device, identity.precision, identity.takes_clips, identity.kernels
            if (digest := hash((kind, *identity.structure))) not in _REHEARSED:
                _REHEARSED.add(digest)
                rehearse(self.planner, functools.partial(setting.policy.solver, large_weights=True))
        if not identity.takes_clips:
            carry.prepare(device)

    def _planner(self, *, streams: bool = False) -> Planner:
        (device, precision), setting = self.identity[:2], self._setting
        shared = self.graph, precision, device, setting.policy, setting.budget_bytes
        if self.identity.takes_clips:
            return ClipPlanner(*shared, chunk=setting.chunk, streams=streams)
        holds = setting.graphs and setting.room.holds
        return ImagePlanner(*shared, holds=holds, pins=self._host.may_pin)

    def _fitter(self, planner: Planner) -> Fitter:
        budget_bytes, room = self._setting.budget_bytes, self._setting.room
        return Fitter(planner, budget_bytes, room, self._pool, self.identity.result_dtype)

    def _run_clip(self, plan: Plan, x: Tensor, result: Tensor, progress: Progress) -> None:
        if x.ndim == 4:
            x, result = x[:, :, None], result[:, :, None]
        report = within(progress, 0, 1 / (self.graph.latent_frames(x.shape[2]) + self.graph.lag))
        for _ in self.pieces(ClipSource(x), plan, 0, report, result):
            pass

    def _replay(self, plan: Plan, x: Tensor, result: Tensor) -> None:
        planner, device = self.planner, self.identity.device
        assert isinstance(planner, ImagePlanner)
        if planner.holds:
            result.copy_(self._replay_in_held_block(plan, x))
            return
        steps, planned = planner.frames(x.shape, plan.large_weights)
        assert planned is not None
        graphs = self._lent_graphs = self._lent_graphs or LentGraphs(device, self._setting.monitor)
        with self._workspace.lent(planned) as buffers:
            convolver = self._convolvers[plan.large_weights]
            image = graphs.execute(x.shape, steps, x.movedim(1, -1), convolver, buffers, {}, {})
            result.copy_(image.movedim(-1, 1))

    def _replay_in_held_block(self, plan: Plan, x: Tensor) -> Tensor:
        """The result lasts only until the next replay."""
        self._hold_buffers(plan, x.shape)
        (cast, *_), monitor = self.graph.nodes, self._setting.monitor
        x = x.to(self.identity.device, cast.op.outputs(self.planner.shape(1, 1, 1))[0].dtype)
        # The misses outlast an engine. One that serves a single call has no later call to hope for.
        misses = monitor.misses_in_a_row["graphs"] if self.identity.fingerprint else math.inf
        name = plan.large_weights, plan.schedule
        result, hit = self._graphs(self._run_images, plan, name, x, misses=misses)
        monitor.looked_up("graphs", hit)
        monitor.graph_error = self._graphs.error
        return result

    def _run_images(
        self, plan: Plan, x: Tensor, result: Tensor | None = None, progress: Progress = unwatched
    ) -> Tensor:
        planner, device = self.planner, self.identity.device
        assert isinstance(planner, ImagePlanner)
        convolver, schedule = self._convolvers[plan.large_weights], plan.schedule
        with contextlib.ExitStack() as held:
            if self._is_tight(plan):
                result = held.enter_context(self._in_one_block(plan, x.shape, result))
            if schedule is not None:
                result, size_bytes = self._or_new(result, x.shape), schedule.arena_bytes
                report = self._tidier(plan, x.shape, size_bytes, progress)
                host, mode = self._host.memory(schedule), planner.mode
                with self._arena(plan, size_bytes) as arena:
                    run_sweeps(schedule, mode, convolver, x, arena.pop(), host, result, report)
                return result
            steps, planned = planner.frames(x.shape, plan.large_weights)
            values, last = {INPUT: x.movedim(1, -1)}, self.graph.output
            buffers = planned and held.enter_context(self._buffers(plan, planned))
            execute(steps, values, convolver, device, buffers=buffers, progress=progress)
            if result is None:
                return values[last].movedim(-1, 1)
            del buffers  # so that nothing is left to pin `one_block`
            return result.copy_(values.pop(last).movedim(-1, 1))

    @contextlib.contextmanager
    def _in_one_block(
        self, plan: Plan, size: torch.Size, result: Tensor | None
    ) -> Iterator[Tensor]:
        """Gives the result, or else one for a CUDA graph, which is in the network's dtype."""
        device, size_bytes = self.identity.device, (plan.schedule or plan).size_bytes
        if plan.graph and not plan.schedule:
            size_bytes -= self._workspace.held_bytes
        if result is None:
            last = self.graph.shapes(self.planner.shape(size[0], *size[2:]))[self.graph.output]
            new = functools.partial(
                torch.empty, self.graph.output_size(size), dtype=last.dtype, device=device
            )
            # A graph keeps its block anyway, and beside it a small result would reserve 20 MiB.
            if torch.cuda.is_current_stream_capturing():
                size_bytes += last.size_bytes if plan.schedule else 0
            else:
                result = new()
        self._prepare(plan, size)
        with one_block(size_bytes, device):
            yield new() if result is None else result

    def _prepare(self, plan: Plan, size: torch.Size) -> None:
        """Allocate all that lasts: the solvers' weights, and cuBLAS's workspaces."""
        if self._prepared != (plan, size):
            for steps, _ in self.planner.programs(size, plan):
                for problem, weight in memory.convolutions(steps):
                    self._convolvers[plan.large_weights].prepare(problem, weight)
            self._prepared = plan, size
        square = torch.zeros(
            16, 16, dtype=self.identity.precision.dtype, device=self.identity.device
        )
        torch.addmm(square[0], square @ square, square)

    def _pin(self, schedule: Schedule | None) -> bool:
        """Have the pinned memory that the schedule counts on. False if the system refuses it."""
        if schedule is None or not self._host.lacks(schedule):
            return True
        self._drop_graphs()  # they hold the addresses of any smaller block
        if not self._host.pin(schedule.host_bytes):
            self.forget_plans()  # later calls plan for the slower bus
        return self._host.may_pin

    def _drop_uncounted_weights(self, plan: Plan) -> None:
        """The large ones that an earlier, smaller input had room for in the budget."""
        if self._setting.budget_bytes is None or plan.large_weights:
            return
        if self._convolvers[True].drop_large_weights():
            self._drop_graphs()
            self._prepared = None

    def _drop_graphs(self) -> None:
        """And with them the block whose addresses they hold."""
        self._graphs.clear()
        self._lent_graphs = None
        self._workspace.drop()

    def _hold_buffers(self, plan: Plan, size: torch.Size) -> None:
        """Smaller shapes share a larger one's block, except where a budget has no room for that."""
        assert isinstance(self.planner, ImagePlanner)
        buffers = None if plan.schedule else self.planner.frames(size, plan.large_weights)[1]
        spare_bytes = self._workspace.held_bytes - (buffers.layout.size_bytes if buffers else 0)
        if spare_bytes < 0 or (spare_bytes and self._setting.budget_bytes is not None):
            self._graphs.drop_captures()
            self._workspace.drop()
            if buffers is not None:
                self._workspace.hold(buffers)

    def _is_tight(self, plan: Plan) -> bool:
        """Whether a GPU's allocator, left to itself, might reserve more than there is room for."""
        if self.identity.device.type != "cuda":
            return False
        budget_bytes = self._setting.budget_bytes or math.inf
        if plan.chunks is not None:
            growth_bytes = (_UNTENDED_GROWTH - 1) * plan.chunks.temporary_bytes
            return plan.size_bytes + growth_bytes > budget_bytes
        return plan.schedule is not None or _UNTENDED_GROWTH * plan.size_bytes > budget_bytes

    def _tidier(
        self, plan: Plan, size: torch.Size, arena_bytes: int, progress: Progress
    ) -> Progress:
        """`progress`, which on a CPU also keeps the resident memory down."""
        if self.identity.device.type != "cpu":
            return progress
        resident_bytes = min(arena_bytes, self._pool._idle_bytes())
        tidy = resident.tidier(
            max(plan.size_bytes, self.fitter.allowed_bytes(size)) - resident_bytes
        )

        def report(done: float) -> None:
            tidy()
            progress(done)

        return report

    def _arena(
        self, plan: Plan, size_bytes: int
    ) -> contextlib.AbstractContextManager[list[Tensor]]:
        """On a GPU it lies in `one_block`, with the strips."""
        device = self.identity.device
        if size_bytes and self._setting.policy.pools(device, True):
            layout = Layout([0], size_bytes, size_bytes)
            return self._buffers(plan, memory.Buffers([((size_bytes,), torch.uint8)], layout))
        return contextlib.nullcontext([torch.empty(size_bytes, dtype=torch.uint8, device=device)])

    def _buffers(
        self, plan: Plan, buffers: memory.Buffers
    ) -> contextlib.AbstractContextManager[list[Tensor]]:
        if plan.graph:
            return contextlib.nullcontext(self._workspace.held(buffers))
        self._make_room(plan, buffers.layout.size_bytes)
        return self._workspace.lent(buffers)

    def _make_room(self, plan: Plan, block_bytes: int) -> None:
        """An earlier call's larger block would serve, but leave no room for the temporaries."""
        spare_bytes = self._pool._idle_bytes() - block_bytes
        if spare_bytes > (self._setting.budget_bytes or math.inf) - plan.size_bytes:
            self._pool.trim()

    def _or_new(self, result: Tensor | None, size: torch.Size) -> Tensor:
        return self._empty(self.graph.output_size(size)) if result is None else result

    def _empty(self, size: tuple[int, ...]) -> Tensor:
        return torch.empty(size, dtype=self.identity.result_dtype, device=self.identity.device)


def _as_images(clips: Tensor) -> list[Tensor]:
    """Views of [batch, channels, height, width], as few as will do."""
    return [clips[:, :, 0]] if clips.shape[2] == 1 else list(clips.transpose(1, 2))
