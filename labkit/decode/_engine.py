"""One snapshot of a VAE's weights, ready to decode in one precision."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import _device, _units
from labkit._errors import InputError, is_out_of_memory
from labkit.decode import _footprint
from labkit.decode._buffers import Buffers
from labkit.decode._execute import execute
from labkit.decode._graphs import Graphs
from labkit.decode._monitor import Monitor
from labkit.decode._pack import pack
from labkit.decode._plan import MAX_SHAPES, Plan, Planner, Solvers
from labkit.decode._precision import Precision
from labkit.decode._steps import Steps, latent_channels
from labkit.decode._sweep import execute_sweeps
from labkit.decode._techniques import Techniques, Unfused
from labkit.decode._workspace import Workspace
from labkit.memory import _free, _resident
from labkit.memory._planner import Layout
from labkit.memory._pool import Pool
from labkit.ops.conv._convolver import Convolver
from labkit.ops.conv._database import Database

_FREE_SHARE = 0.9  # other programs and other threads allocate too
_STEPS_PER_DOUBLING = 4  # free memory is rounded down to these, or no plan would be met twice
_UNTENDED_GROWTH = 3  # of a plan's size, in PyTorch's GPU allocator without `one_block`

_Lent = contextlib.AbstractContextManager[list[Tensor]]


class Identity(NamedTuple):
    """All that an engine was built from. While this is the same, so are its pixels."""

    device: torch.device
    precision: Precision
    image_dtype: torch.dtype
    structure: list[Hashable]
    fingerprint: bytes


class Setting(NamedTuple):
    """What a decoder's engines share."""

    budget_bytes: int | None
    graphs: bool
    pools: Callable[[torch.device], Pool]
    database: Database
    monitor: Monitor
    techniques: Techniques = Techniques()


class BudgetTooSmall(InputError):
    """No plan fits."""


@contextlib.contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """No autograd and no autocast; and no inference mode, whose buffers later calls can't reuse."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        _device.current(device),
    ):
        yield


class Engine:
    def __init__(self, steps: Steps, identity: Identity, setting: Setting) -> None:
        self.identity, self._setting = identity, setting
        self.latent_channels = latent_channels(steps)
        device, precision = identity[:2]
        self._steps = pack(steps, precision.dtype, precision.first_dtype)
        self.planner = Planner(
            self._steps,
            precision,
            device,
            setting.database,
            setting.budget_bytes,
            setting.techniques,
        )
        self._plan = functools.lru_cache(MAX_SHAPES)(self.planner.plan)
        self._roomy: set[torch.Size] = set()  # shapes that a GPU's free memory has held
        # Each graph keeps memory, so a budget has room for one.
        self._graphs = Graphs() if setting.budget_bytes is None else Graphs(1)
        self._pool = setting.pools(device)
        self._workspace = Workspace(self._pool, device)
        conv = Convolver(self.planner.chooser(Solvers()), half_sums=precision.half_sums)
        self._convolver = functools.lru_cache(MAX_SHAPES)(
            lambda solvers, chooser=self.planner.chooser: conv.choosing(chooser(solvers))
        )

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """Planning and running both depend on these."""
        device, precision = self.identity[:2]
        fuses = self._setting.techniques.fusion
        with (
            precision.switches(device),
            contextlib.nullcontext() if fuses else _device.without_triton(),
        ):
            yield

    def decode(self, latent: Tensor, image: Tensor | None = None) -> Tensor:
        """Into `image`, or else into a tensor of its own: never a graph's buffer."""
        monitor = self._setting.monitor
        with self.switched():
            misses = self._plan.cache_info().misses
            plan, is_least = self.plan(latent.shape), False
            monitor.looked_up("plans", misses == self._plan.cache_info().misses)
            while True:
                monitor.planned(plan, self.identity.precision.name)
                try:
                    return self.run(latent, plan, image)
                except Exception as error:
                    if is_least or not is_out_of_memory(error):
                        raise
                # Out here, since the traceback keeps the failed attempt's tensors alive.
                monitor.events["out_of_memory"] += 1
                self.release()
                least_bytes = self.planner.least_bytes(latent.shape)
                is_least = plan.size_bytes // 2 <= least_bytes
                why = f"it ran out of memory with a plan for {_units.size(plan.size_bytes)}"
                plan = self._at_least(latent.shape, plan.size_bytes // 2)
                plan = plan._replace(graph=False, why=why)

    def decode_at_once(self, latent: Tensor) -> Tensor:
        """As `decode`, in any mode. If the shape is the last one's, the GPU starts before planning.

        After a wait, the host's caches are cold, and getting to the replay takes most of a
        millisecond.
        """
        self._graphs.start(latent.detach())
        try:
            with plain_mode(self.identity.device):
                return self.decode(latent)
        finally:
            self._graphs.forget_start()

    def plan(self, shape: torch.Size) -> Plan:
        if self._setting.budget_bytes is None:
            return self._plan_for_free_memory(shape)
        plan = self._plan(shape, self._setting.budget_bytes)
        if plan is None:
            *_, height, width = self._image_shape(shape)
            least_bytes = self.planner.least_bytes(shape)
            raise BudgetTooSmall(
                f"the memory budget is too small: the least is {least_bytes} bytes "
                f"({math.ceil(least_bytes / 2**20 * 100) / 100:.2f} MiB) for a {width}×{height} "
                f"image in {self.identity.precision.name}"
            )
        return plan

    def allowed_bytes(self, shape: torch.Size) -> float:
        if self._setting.budget_bytes is not None:
            return self._setting.budget_bytes
        image_bytes = self._image_shape(shape).numel() * self.identity.image_dtype.itemsize
        idle_bytes = self._pool._idle_bytes()
        return _FREE_SHARE * (_free.free_bytes(self.identity.device) + idle_bytes) - image_bytes

    def run(self, latent: Tensor, plan: Plan, image: Tensor | None = None) -> Tensor:
        """Call it inside `switched`."""
        device, precision = self.identity[:2]
        image = self._or_new(image, latent.shape)
        if not self._setting.graphs:
            plan = plan._replace(graph=False)
        if self._setting.budget_bytes is not None and not plan.graph:
            self._drop_graphs()
        method = self._execute_tightly if self._is_tight(plan) else self._execute
        execute_part = functools.partial(method, plan)
        for part, into in zip(latent.split(plan.batch), image.split(plan.batch), strict=True):
            if plan.graph:
                self._hold_buffers(plan, part.shape)
                name = plan.solvers, plan.schedule
                result, hit = self._graphs(
                    execute_part, name, part.to(device, precision.first_dtype)
                )
                self._setting.monitor.looked_up("graphs", hit)
                into.copy_(result)
                del result
            else:
                execute_part(part, into)
        return image

    def forget_plans(self) -> None:
        self._plan.cache_clear()

    def release(self) -> None:
        """Give back the memory that is kept between calls."""
        self._roomy.clear()
        self._drop_graphs()
        self._pool.trim()
        if self.identity.device.type == "cuda":
            torch.cuda.empty_cache()

    def _plan_for_free_memory(self, shape: torch.Size) -> Plan:
        plan = self._plan(shape, math.inf)
        assert plan is not None
        # Asking a GPU's driver takes as long as a small decode's launches. If memory has run short
        # since, the allocation fails cleanly. Where it is the host's, the process would be killed.
        if shape in self._roomy:
            return plan
        allowed_bytes = self.allowed_bytes(shape)
        if plan.size_bytes > allowed_bytes:
            steps = math.floor(math.log2(max(allowed_bytes, 1)) * _STEPS_PER_DOUBLING)
            plan = self._at_least(shape, int(2 ** (steps / _STEPS_PER_DOUBLING)))
            why = f"{plan.why}; {_units.size(max(allowed_bytes, 0))} is free"
            return plan._replace(graph=False, why=why)  # others need that memory between calls
        if not _free.shares_host_memory(self.identity.device) and len(self._roomy) < MAX_SHAPES:
            self._roomy.add(shape)
        return plan

    def _at_least(self, shape: torch.Size, allowed_bytes: int) -> Plan:
        """For limits that are only guesses. Below the least, that is still worth a try."""
        plan = self._plan(shape, allowed_bytes) or self._plan(
            shape, self.planner.least_bytes(shape)
        )
        if plan is None:
            raise torch.OutOfMemoryError("out of memory: the host has no room left to spill to")
        return plan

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
        return plan.schedule is not None or _UNTENDED_GROWTH * plan.size_bytes > budget_bytes

    def _execute_tightly(self, plan: Plan, latent: Tensor, image: Tensor | None = None) -> Tensor:
        device, image = self.identity.device, self._or_new(image, latent.shape)
        if not torch.cuda.is_current_stream_capturing():
            # One pixel allocates all that lasts: the solvers' weights, and cuBLAS's workspace.
            self._execute(self.planner.for_one_pixel(plan), latent[:1, :, :1, :1])
        held_bytes = self._workspace.held_bytes if plan.graph and plan.schedule is None else 0
        with _footprint.one_block((plan.schedule or plan).size_bytes - held_bytes, device):
            return self._execute(plan, latent, image)

    def _execute(self, plan: Plan, latent: Tensor, image: Tensor | None = None) -> Tensor:
        device, precision = self.identity[:2]
        conv, schedule = self._convolver(plan.solvers), plan.schedule
        if schedule is not None:
            image, size = self._or_new(image, latent.shape), schedule.arena_bytes
            tidy = self._tidier(plan, latent.shape, size)
            with self._arena(plan, size) as (arena,):
                layers = self.planner.layers
                return execute_sweeps(layers, schedule.sweeps, conv, latent, arena, image, tidy)
        latent = latent.to(device, precision.first_dtype)
        if not self._setting.techniques.fusion:
            conv = Unfused(conv)
        if self.planner.pooled:
            with self._buffers(plan, self.planner.buffers(latent.shape)) as buffers:
                result = execute(self._steps, conv, latent, buffers)
        else:
            result = execute(self._steps, conv, latent)
        return result if image is None else image.copy_(result)

    def _tidier(self, plan: Plan, shape: torch.Size, arena_bytes: int) -> Callable[[], None]:
        if self.identity.device.type != "cpu":
            return lambda: None
        resident_bytes = min(arena_bytes, self._pool._idle_bytes())
        return _resident.tidier(max(plan.size_bytes, self.allowed_bytes(shape)) - resident_bytes)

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
        # An earlier call's larger block would serve, but then leave no room for the temporaries.
        spare_bytes = self._pool._idle_bytes() - buffers.layout.size_bytes
        if spare_bytes > (self._setting.budget_bytes or math.inf) - plan.size_bytes:
            self._pool.trim()
        return self._workspace.lent(buffers)

    def _or_new(self, image: Tensor | None, latent_shape: torch.Size) -> Tensor:
        if image is not None:
            return image
        device, _, image_dtype = self.identity[:3]
        return torch.empty(self._image_shape(latent_shape), dtype=image_dtype, device=device)

    def _image_shape(self, latent_shape: torch.Size) -> torch.Size:
        last = self.planner.layers[-1]
        items, _, height, width = latent_shape
        return torch.Size((items, last.channels, height * last.scale, width * last.scale))
