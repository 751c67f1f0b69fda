"""Keeps an engine current with a host's VAE, and runs calls on it. Every host has one."""

import contextlib
import functools
import re
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch
from torch import Tensor

from labkit import devices, fork, units
from labkit.decode import _finite, _latents, _precision
from labkit.decode._calls import check_call, check_device
from labkit.decode._engine import Engine, Identity, Setting, plain_mode
from labkit.decode._execute import Progress, within
from labkit.decode._fit import BudgetTooSmall
from labkit.decode._monitor import Monitor
from labkit.decode._steps import Lowered, Steps, is_causal
from labkit.decode._stock import Unsupported
from labkit.decode._streaming import ClipStream
from labkit.errors import InputError, one_line, positive_whole, require_choice
from labkit.memory.pool import Pool
from labkit.ops.conv.database import Database, default_path
from labkit.ops.fingerprint import fingerprint

Lower = Callable[[], Lowered]
Notify = Callable[[str, type[Warning]], None]

_Errors = tuple[type[BaseException], ...]
_Result = TypeVar("_Result")
_FAILED = "its engine failed with "


def _warn(text: str, category: type[Warning]) -> None:
    warnings.warn(text, category, stacklevel=4)  # past `attempt` and the host's own method


class Runner:
    """It holds no reference to the VAE. Call `attempt`, or hold `lock`.

    `interrupts` are the errors with which a host cancels a call.
    """

    def __init__(self, notify: Notify = _warn, interrupts: _Errors = ()) -> None:
        # A warning is raised only where the caller has asked for that.
        self._callers_errors: _Errors = InputError, Warning, *interrupts
        self.monitor = Monitor()
        self.setting = Setting(functools.cache(Pool), Database(default_path()), self.monitor)
        self.engine: Engine | None = None
        self.lock = fork.lock()  # calls share the graphs' buffers
        self._precision, self._notify = "auto", notify
        self._device = torch.device("cpu")  # of the last engine
        self._wider: Engine | None = None  # for what overflowed in fp16
        self._notices: list[str] = []
        self._announced: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same options, and packs its own weights."""
        setting = self.setting
        return Runner, (), (self._precision, setting.budget_bytes, setting.graphs, setting.chunk)

    def __setstate__(self, state: tuple[str, int | None, bool, int | None]) -> None:
        self.configure(*state[:2], graphs=state[2], chunk=state[3])

    def configure(
        self, precision: str, memory_budget: object, *, graphs: bool, chunk: int | None = None
    ) -> None:
        """From a user's arguments."""
        if chunk is not None:
            chunk = positive_whole("chunk", chunk)
        require_choice("precision", precision, _precision.NAMES)
        if memory_budget is not None:
            memory_budget = units.parse_size("memory_budget", memory_budget)
        self.change(budget_bytes=memory_budget, graphs=graphs, chunk=chunk)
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
                    unbound = ", with no memory budget" * (self.setting.budget_bytes is not None)
                    text = f"labkit is using the VAE's own decode{unbound}: {reason}"
                    self._notify(text, UserWarning)
                self.monitor.fallback = reason  # even if that fails
                result = own()
            self.monitor.called(time.perf_counter() - start_s, reason)
            notices = self._notices
        for notice in notices:
            self._notify(notice, RuntimeWarning)
        return result

    def reason_for(self, error: Exception) -> str:
        """Why the host decodes instead. An error that is the caller's is raised again."""
        if isinstance(error, self._callers_errors):
            raise error
        return str(error) if isinstance(error, Unsupported) else _FAILED + one_line(error)

    def decode(self, lower: Lower, latent: Tensor) -> Tensor:
        check_call(latent)
        image, beside = self._decode_ahead(latent)
        earlier = None if self.engine is None else self.engine.identity
        steps, engine = self.current(lower, latent, beside)
        if image is None or engine.identity is not earlier:
            del image
            with plain_mode(engine.identity.device):
                image = engine.decode(latent)
        self.monitor.looked_up("weights", engine.identity is earlier)
        return self._mended(steps, engine, latent, image)

    def images(
        self, steps: Steps, engine: Engine, latent: Tensor, progress: Progress
    ) -> Generator[Tensor, None, None]:
        """As many items at a time as the plan takes. `progress` counts items."""
        batch = engine.batch(latent)
        for index, part in enumerate(latent.split(batch)):
            with plain_mode(engine.identity.device):
                ready = [engine.decode(part, progress=within(progress, index * batch))]
            yield self._mended(steps, engine, part, ready.pop())  # only the caller holds it

    def clip(self, steps: Steps, engine: Engine, latent: Tensor) -> ClipStream:
        widen = functools.partial(self._widened, steps, engine.identity)
        return ClipStream(engine, steps, latent, self.monitor, widen)

    def current(
        self, lower: Lower, latent: Tensor, beside: torch.cuda.Stream | None = None
    ) -> tuple[Steps, Engine]:
        """The VAE's steps as they are now, and an engine for them. `beside` hashes the weights."""
        try:
            steps, structure, tensors, device, image_dtype, stays = lower()
            check_device(device)
        except Unsupported:
            self.release()
            raise
        _latents.check_shape(latent, steps)
        takes_clips = is_causal(steps) and latent.shape[2] > 1
        precision = _precision.resolve(self._precision, device, image_dtype)
        with plain_mode(device):
            is_beside = beside is not None and beside.device == device
            with torch.cuda.stream(beside) if is_beside else contextlib.nullcontext():
                digest = fingerprint(tensors) if stays else None
            kernels = devices.kernels(device, precision.dtype)
            identity = Identity(
                device, precision, image_dtype, structure, digest, takes_clips, kernels
            )
            if self.engine is None or self.engine.identity != identity or not stays:
                self.drop_engines()  # free the old weights before packing the new
                self.engine = Engine(steps, identity, self.setting)
                self._device = device
        return steps, self.engine

    def leave(self) -> None:
        """After a call. Where the host keeps no weights on the device, neither does labkit."""
        if self.engine is not None and self.engine.identity.fingerprint is None:
            self.release()
        elif not self.setting.techniques.caches:
            self.drop_engines()

    def drop_engines(self) -> None:
        if self.engine is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # it may be decoding ahead
        self.engine = self._wider = None

    def release(self) -> None:
        """All that is kept between calls."""
        with self.lock:
            if self.engine is not None:
                self.drop_engines()
                self.setting.pools(self._device).trim()

    def stats(self) -> dict[str, Any]:
        return {**self.monitor.stats(), "pool": self.setting.pools(self._device).stats()}

    def _mended(self, steps: Steps, engine: Engine, latent: Tensor, image: Tensor) -> Tensor:
        # This waits for the GPU, as it must: the next call may come on another stream.
        retry = functools.partial(self._retry, steps, engine)
        self._notices += _finite.mend(image, latent, engine.identity.precision, retry)
        return image

    def _retry(self, steps: Steps, engine: Engine, latent: Tensor, image: Tensor) -> str:
        """Decode into `image` with more range than fp16 has. Gives the precision that it took."""
        self.monitor.events["overflow"] += 1
        if self.setting.budget_bytes is not None:
            engine.release()
        identity = engine.identity
        self._wider = self._widened(steps, identity, lambda wider: wider.decode(latent, image))
        return self._wider.identity.precision.name

    def _widened(self, steps: Steps, identity: Identity, use: Callable[[Engine], object]) -> Engine:
        """An engine with more range than fp16 has, which `use` has found to fit the budget."""

        @plain_mode(identity.device)
        def used(name: str) -> Engine:
            precision = _precision.resolve(name, identity.device, identity.image_dtype)
            engine, wanted = self._wider, identity._replace(precision=precision)
            if engine is None or engine.identity != wanted:
                engine = self._wider = None  # free those weights first
                engine = Engine(steps, wanted, self.setting._replace(graphs=False))
            use(engine)
            return engine

        with contextlib.suppress(BudgetTooSmall):
            return used("tf32")  # which still has fp16's digits
        return used("bf16")

    def _decode_ahead(self, latent: Tensor) -> tuple[Tensor | None, torch.cuda.Stream | None]:
        """Start the GPU on the last call's weights, so that checking them costs it no idle time.

        Gives the image, and a stream for that check, which does not wait for the image.
        """
        engine = self.engine
        if engine is None or not latent.is_cuda or latent.device != engine.identity.device:
            return None, None
        is_images = latent.ndim == 4 or (latent.ndim == 5 and latent.shape[2] == 1)
        if engine.identity.takes_clips or not is_images:  # a clip dwarfs the check
            return None, None
        if engine.identity.kernels != devices.kernels(
            latent.device, engine.identity.precision.dtype
        ):
            return None, None  # its plans are for other kernels
        if latent.shape[1] != engine.latent_channels or not latent.numel():
            return None, None
        # A budget that was too small for those weights may suit the present ones.
        with torch.cuda.device(latent.device.index), contextlib.suppress(BudgetTooSmall):
            edited = torch.Event(latent.device)  # torch.cuda's looks its stream up in Python
            edited.record()  # the caller's stream may still be editing them
            image, beside = engine.decode_at_once(latent), _side_stream(latent.device)
            edited.wait(beside)
            return image, beside
        return None, None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # or its kernel would queue behind the decode's
