"""Keeps an engine current with one half of a host's VAE, and runs calls on it."""

import contextlib
import functools
import re
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from labkit import devices, fork, units
from labkit.errors import InputError, one_line, positive_whole, require_choice, switch
from labkit.memory.pool import Pool
from labkit.notices import LabkitRuntimeWarning, LabkitWarning
from labkit.ops.conv.database import Database, default_path
from labkit.ops.fingerprint import fingerprint
from labkit.vae import inputs
from labkit.vae.calls import check_call, check_device
from labkit.vae.direction import Direction
from labkit.vae.families.lookup import Lowered
from labkit.vae.families.stock import Unsupported
from labkit.vae.graph.network import Graph
from labkit.vae.plan.budget import BudgetTooSmall
from labkit.vae.plan.planner import Policy
from labkit.vae.precision import NAMES, Precision, resolve
from labkit.vae.run import finite, side_stream
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.engine import Engine, Identity, Setting, plain_mode
from labkit.vae.run.interpreter import Progress
from labkit.vae.run.monitor import Monitor
from labkit.vae.run.video_stream import ClipStream

Lower = Callable[[], Lowered]
Notify = Callable[[str, type[Warning]], None]

_Errors = tuple[type[BaseException], ...]
_Result = TypeVar("_Result")
_FAILED = "its engine failed with "


def _warn(text: str, category: type[Warning]) -> None:
    warnings.warn(text, category, stacklevel=5)  # past `attempt` and the two calls above it


class Runner:
    """It holds no reference to the VAE. Call `attempt`, or hold `lock`.

    `interrupts` are the errors with which a host cancels a call.
    """

    def __init__(
        self, direction: Direction, notify: Notify = _warn, interrupts: _Errors = ()
    ) -> None:
        self.direction = direction
        # A warning is raised only where the caller has asked for that.
        self._callers_errors: _Errors = InputError, Warning, *interrupts
        self.monitor = Monitor()
        self.setting = Setting(
            functools.cache(Pool), Policy(Database(default_path())), self.monitor
        )
        self.engine: Engine | None = None
        self.lock = fork.lock()  # calls share the graphs' buffers
        self._precision, self._notify = "auto", notify
        self._device = torch.device("cpu")  # of the last engine
        self._asked: Identity | None = None  # of `engine`, which may have a wider precision
        self._wider: Engine | None = None  # for what overflowed in fp16
        self._notices: list[str] = []
        self._announced: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same options, and packs its own weights."""
        setting = self.setting
        return (
            Runner,
            (self.direction,),
            (self._precision, setting.budget_bytes, setting.graphs, setting.chunk),
        )

    def __setstate__(self, state: tuple[str, int | None, bool, int | None]) -> None:
        self.configure(*state[:2], graphs=state[2], chunk=state[3])

    def configure(
        self, precision: str, memory_budget: object, *, graphs: bool, chunk: int | None = None
    ) -> None:
        """From a user's arguments."""
        if chunk is not None:
            chunk = positive_whole("chunk", chunk)
        require_choice("precision", precision, NAMES)
        if memory_budget is not None:
            memory_budget = units.parse_size("memory_budget", memory_budget)
        self.change(budget_bytes=memory_budget, graphs=switch("graphs", graphs), chunk=chunk)
        self._precision = precision

    def change(self, **fields: Any) -> None:
        if any(getattr(self.setting, name) != value for name, value in fields.items()):
            self.release()
            self.setting = self.setting._replace(**fields)

    def attempt(self, ours: Callable[[], _Result], own: Callable[[], _Result]) -> _Result:
        """One call, as the statistics count it: by the engine, or else by the host."""
        with self.lock:
            start_s, self._notices = time.perf_counter(), []
            try:
                result, reason = ours(), None
            except Exception as error:
                reason = self.reason_for(error)
            finally:
                self.leave()
            if reason is not None:
                if reason.startswith(_FAILED):
                    self.release()  # only here, where no traceback holds its tensors
                if (kind := re.sub(r"[\d.]+", "", reason)) not in self._announced:
                    self._announced.add(kind)  # whatever sizes its message names
                    text = f"labkit is using the VAE's own {self.direction.method}"
                    if self.setting.budget_bytes is not None:
                        text += ", with no memory budget"
                    self._notify(f"{text}: {reason}", LabkitWarning)
                self.monitor.fallback = reason  # even if that fails
                result = own()
            self.monitor.called(time.perf_counter() - start_s, reason)
            notices = self._notices
        for notice in notices:
            self._notify(notice, LabkitRuntimeWarning)
        return result

    def reason_for(self, error: Exception) -> str:
        """Why the host does the work instead. An error that is the caller's is raised again."""
        if isinstance(error, self._callers_errors):
            raise error
        return str(error) if isinstance(error, Unsupported) else _FAILED + one_line(error)

    def run(self, lower: Lower, x: Tensor) -> Tensor:
        check_call(x, self.direction)
        result, beside = self._run_ahead(x)
        earlier = None if self.engine is None else self.engine.identity
        graph, engine = self.current(lower, x, beside)
        if result is None or engine.identity is not earlier:
            del result
            with plain_mode(engine.identity.device):
                result = engine(x)
        self.monitor.looked_up("weights", engine.identity is earlier)
        return self._mended(graph, engine, x, result)

    def images(
        self,
        graph: Graph,
        engine: Engine,
        x: Tensor,
        progress: Progress,
        confirm: Callable[[], None],
    ) -> Tensor:
        """`progress` counts items. `confirm` raises if the engine turns out not to be current."""
        with plain_mode(engine.identity.device):
            result = engine(x, progress=progress)
        confirm()
        return self._mended(graph, engine, x, result)

    def clip(self, graph: Graph, engine: Engine, source: ClipSource) -> ClipStream:
        widen = functools.partial(self._widened, graph, engine.identity)
        shared = engine, source, self.monitor, self.direction, widen, self._notify
        return ClipStream(*shared, has_budget=self.setting.budget_bytes is not None)

    def unhashed(self, lowered: Lowered, x: Tensor) -> Engine | None:
        """The last engine, if it is current unless the weights' contents have changed."""
        if (engine := self.engine) is None or not lowered.stays:
            return None
        if engine.identity.structure != lowered.structure:
            return None
        inputs.check_shape(x, engine.graph, self.direction)
        is_same = self._identity(lowered, x, engine.identity.fingerprint) == self._asked
        return engine if is_same else None

    def current(
        self,
        lower: Lower,
        x: Tensor,
        beside: torch.cuda.Stream | None = None,
        *,
        goes_on: bool = False,
    ) -> tuple[Graph, Engine]:
        """The VAE's graph as it is now, and an engine for that.

        `beside` hashes the weights. With `goes_on`, more frames will follow those of `x`.
        """
        try:
            graph, structure, tensors, device, _, stays = lowered = lower()
            check_device(device)
        except Unsupported:
            self.release()
            raise
        # The engine's graph says the same of sizes, and has worked that out already.
        is_same = self.engine is not None and self.engine.identity.structure == structure
        inputs.check_shape(
            x, self.engine.graph if self.engine and is_same else graph, self.direction
        )
        identity = self._identity(lowered, x, None, goes_on=goes_on)
        with plain_mode(device):
            is_beside = beside is not None and beside.device == device and not graph.is_derived
            with torch.cuda.stream(beside) if is_beside else contextlib.nullcontext():
                identity = identity._replace(fingerprint=fingerprint(tensors) if stays else None)
            if self.engine is None or self._asked != identity or not stays:
                self.drop_engines()  # free the old weights before packing the new
                self.engine = self._built(graph, identity)
                self._asked, self._device = identity, device
        return graph, self.engine

    def leave(self) -> None:
        """After a call. Where the host keeps no weights on the device, neither does labkit."""
        if self.engine is not None and self.engine.identity.fingerprint is None:
            self.release()

    def drop_engines(self) -> None:
        if self.engine is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # it may be running ahead
        self.engine = self._wider = None

    def release(self) -> None:
        """All that is kept between calls."""
        with self.lock:
            if self.engine is not None:
                self.drop_engines()
                self.setting.pools(self._device).trim()

    def trim(self) -> None:
        """The same, but for the packed weights."""
        with self.lock:
            if self.engine is not None:
                self.engine.release()

    def stats(self) -> dict[str, Any]:
        return {**self.monitor.stats(), "pool": self.setting.pools(self._device).stats()}

    def _built(self, graph: Graph, identity: Identity) -> Engine:
        """Lost digits do not show in a result as an overflow does, so the weights have to tell."""
        engine = Engine(graph, identity, self.setting)
        if (own := identity.precision.stands_for) is not None:
            # An offset takes up even more of bf16's digits.
            if engine.graph.underflows or (engine.graph.cancels and own.dtype == torch.float32):
                del engine  # free those weights first
                return Engine(graph, identity._replace(precision=own), self.setting)
        elif engine.graph.underflows and identity.result_dtype != torch.float16:
            text = "some of this VAE's values are too small for fp16, which loses their digits"
            self._notify(f'{text}. Try precision="bf16" or "tf32"', LabkitRuntimeWarning)
        return engine

    def _identity(
        self, lowered: Lowered, x: Tensor, digest: bytes | None, *, goes_on: bool = False
    ) -> Identity:
        graph, structure, _, device, result_dtype, _ = lowered
        takes_clips = graph.links_frames and (goes_on or x.shape[2] > graph.frame_step)
        precision = resolve(
            self._precision, device, result_dtype, has_statistics=graph.has_statistics
        )
        kernels = devices.kernels(device, precision.dtype)
        return Identity(device, precision, result_dtype, structure, digest, takes_clips, kernels)

    def _mended(self, graph: Graph, engine: Engine, x: Tensor, result: Tensor) -> Tensor:
        # This waits for the GPU, as it must: the next call may come on another stream.
        def retry(item: int) -> Precision:
            return self._retry(graph, engine, x[item, None], result[item, None])

        precision = engine.identity.precision
        self._notices += finite.mend(result, [x], precision, self.direction, retry)
        return result

    def _retry(self, graph: Graph, engine: Engine, x: Tensor, result: Tensor) -> Precision:
        """Run into `result` with more range than fp16 has. Gives the precision that it took."""
        self.monitor.events["overflow"] += 1
        if self.setting.budget_bytes is not None:
            engine.release()
        identity = engine.identity
        self._wider = self._widened(graph, identity, lambda wider: wider(x, result))
        return self._wider.identity.precision

    def _widened(self, graph: Graph, identity: Identity, use: Callable[[Engine], object]) -> Engine:
        """An engine with more range than fp16 has, which `use` has found to fit the budget."""

        @plain_mode(identity.device)
        def used(precision: Precision) -> Engine:
            engine, wanted = self._wider, identity._replace(precision=precision)
            if engine is None or engine.identity != wanted:
                engine = self._wider = None  # free those weights first
                engine = Engine(graph, wanted, self.setting._replace(graphs=False))
            use(engine)
            return engine

        tf32, bf16 = (resolve(name, identity.device, torch.float32) for name in ("tf32", "bf16"))
        with contextlib.suppress(BudgetTooSmall):  # tf32 still has fp16's digits
            return used(identity.precision.stands_for or tf32)
        return used(bf16._replace(unfolded=identity.precision.unfolded))  # whose plans fit as well

    def _run_ahead(self, x: Tensor) -> tuple[Tensor | None, torch.cuda.Stream | None]:
        """Start the GPU on the last call's weights, so that checking them costs it no idle time.

        Gives the result, and a stream for that check, which does not wait for the result.
        """
        engine = self.engine
        if engine is None or not x.is_cuda or x.device != engine.identity.device:
            return None, None
        is_images = x.ndim == 4 or (x.ndim == 5 and x.shape[2] == 1)
        if engine.identity.takes_clips or not is_images:  # a clip dwarfs the check
            return None, None
        if engine.identity.kernels != devices.kernels(x.device, engine.identity.precision.dtype):
            return None, None  # its plans are for other kernels
        # A shape or a budget that is wrong for those weights may suit the present ones.
        with torch.cuda.device(x.device.index), contextlib.suppress(InputError):
            inputs.check_shape(x, engine.graph, self.direction)
            edited = torch.Event(x.device)  # torch.cuda's looks its stream up in Python
            edited.record()  # the caller's stream may still be editing them
            result, beside = engine.at_once(x), side_stream.of(x.device)
            edited.wait(beside)
            return result, beside
        return None, None
