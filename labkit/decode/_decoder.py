"""`labkit.Decoder`: checks the call, keeps the engine current, and falls back to the host."""

import contextlib
import functools
import math
import operator
import os
import threading
import time
import warnings
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from labkit import _device, _units
from labkit._errors import InputError, positive_whole, require_choice, switch
from labkit.decode import _finite, _host, _latents, _precision
from labkit.decode._engine import Engine, Identity, Setting, plain_mode
from labkit.decode._fit import BudgetTooSmall
from labkit.decode._lower import lower, own_tile
from labkit.decode._models import load_vae
from labkit.decode._monitor import Monitor
from labkit.decode._steps import Steps, flatten, is_causal
from labkit.decode._stock import Unsupported
from labkit.decode._streaming import ClipStream, Report, reporting
from labkit.memory._pool import Pool
from labkit.ops._fingerprint import fingerprint
from labkit.ops.conv._database import Database, default_path

if TYPE_CHECKING:
    import pandas as pd


class Decoder:
    """A faster `vae.decode(latent).sample`.

    `vae` is a diffusers module, a diffusers folder or a hub id. It is never changed, and changes
    made to it show in the next call.

    `precision` is "auto" (the VAE's dtype, or autocast's where that is on), "fp32", "tf32", "bf16",
    "fp16", "mixed" or "fp16-accumulate". `memory_budget` is bytes, or text such as "2GiB": the most
    that a call may add beyond weights and its image. By default it is what the device has free. The
    image is the same in any budget. `graphs=False` turns CUDA graph replay off. `chunk` is the
    latent frames that a video VAE takes at a time; by default the budget or tuning decides.
    """

    def __init__(
        self,
        vae: nn.Module | str | os.PathLike[str],
        precision: str = "auto",
        memory_budget: int | float | str | None = None,
        *,
        graphs: bool = True,
        chunk: int | None = None,
    ) -> None:
        if chunk is not None:
            chunk = positive_whole("chunk", chunk)
        require_choice("precision", precision, _precision.NAMES)
        if memory_budget is not None:
            memory_budget = _units.parse_size("memory_budget", memory_budget)
        if isinstance(vae, str | os.PathLike):
            vae = load_vae(vae).to(_device.resolve(None))
        if not isinstance(vae, nn.Module) or not callable(getattr(vae, "decode", None)):
            raise InputError(
                f"vae must be a module with a decode method, a folder or a hub id, "
                f"not {type(vae).__name__}"
            )
        self._vae: Any = vae
        self._precision = precision
        self._monitor = Monitor()
        self._setting = Setting(
            memory_budget,
            graphs,
            functools.cache(Pool),
            Database(default_path()),
            self._monitor,
            chunk,
        )
        self._device = torch.device("cpu")  # of the last engine
        self._engine: Engine | None = None
        self._wider: Engine | None = None  # for what overflowed in fp16
        self._lock = threading.Lock()  # calls share the graphs' buffers
        self._announced: set[str] = set()

    def __call__(self, latent: Tensor) -> Tensor:
        """Decode a latent whose scale and shift have been undone, as `vae.decode` expects."""
        _latents.check_kind(latent)
        with self._lock:
            start_s = time.perf_counter()
            try:
                (image, notices), reason = self._decode(latent), None
            except Unsupported as unsupported:
                reason = str(unsupported)
            if reason is not None:
                image, notices = self._decode_on_host(latent, reason), []
            self._monitor.called(time.perf_counter() - start_s, reason)
        for notice in notices:
            warnings.warn(notice, RuntimeWarning, stacklevel=2)
        return image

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
        with self._lock:
            try:
                self._check_call_is_supported(latent)
                steps, engine = self._current(latent)
            except Unsupported:
                return self._stream_calls(latent, _host.frames_at_once(self._vae, latent), progress)
            if engine.identity.takes_clips:
                widen = functools.partial(self._widened, steps, engine.identity)
                return ClipStream(engine, steps, latent, self._monitor, widen).frames(progress)
            with plain_mode(engine.identity.device), engine.switched():
                batch = engine.plan(engine.sample_of(latent).shape).batch
        return self._stream_calls(latent, batch, progress)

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
        from labkit.ops.conv._find import MODES
        from labkit.timing._timer import QUIET

        _latents.check_kind(latent)
        require_choice("mode", mode, MODES)
        progress, limit_bytes = switch("progress", progress), math.inf
        if workspace_limit is not None:
            limit_bytes = _units.parse_size("workspace_limit", workspace_limit)
        with QUIET, self._lock:  # in the order of a Lab that times this decoder
            try:
                self._check_call_is_supported(latent.detach())
                _, engine = self._current(latent)
            except Unsupported as reason:
                raise InputError(f"there is nothing to tune, since {reason}") from None
            self._drop_engines()  # their plans and graphs belong to the old choices
            with plain_mode(engine.identity.device), engine.switched():
                database = self._setting.database
                return tune(engine, latent.detach(), database, mode, limit_bytes, progress)

    def stats(self) -> dict[str, Any]:
        """`calls` and their `time`, the last `plan` or `fallback`, `peak_bytes`, `retries`, and
        the hit rates of the `caches` and the `pool`.
        """
        return {**self._monitor.stats(), "pool": self._setting.pools(self._device).stats()}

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

    def _decode(self, latent: Tensor) -> tuple[Tensor, list[str]]:
        """The image, and what to warn of."""
        self._check_call_is_supported(latent)
        image, beside = self._decode_ahead(latent)
        earlier = None if self._engine is None else self._engine.identity
        steps, engine = self._current(latent, beside)
        is_same = engine.identity is earlier
        self._monitor.looked_up("weights", is_same)
        if image is None or not is_same:
            del image
            with plain_mode(engine.identity.device):
                image = engine.decode(latent)
        # This waits for the GPU, as it must: the next call may come on another stream.
        notices = _finite.mend(
            image, latent, engine.identity.precision, functools.partial(self._retry, steps)
        )
        if not self._setting.techniques.caches:
            self._engine = None
        return image, notices

    def _current(
        self, latent: Tensor, beside: torch.cuda.Stream | None = None
    ) -> tuple[Steps, Engine]:
        """The VAE's steps as they are now, and an engine for them. `beside` hashes the weights."""
        try:
            steps = lower(self._vae)
            structure, tensors = flatten(steps)
            device, image_dtype = self._placement(tensors)
        except Unsupported:
            self._drop_engines()
            raise
        _latents.check_shape(latent, steps)
        takes_clips = is_causal(steps) and latent.shape[2] > 1
        precision = _precision.resolve(self._precision, device, image_dtype)
        with plain_mode(device):
            is_beside = beside is not None and beside.device == device
            with torch.cuda.stream(beside) if is_beside else contextlib.nullcontext():
                digest = fingerprint(tensors)
            identity = Identity(device, precision, image_dtype, structure, digest, takes_clips)
            if self._engine is None or self._engine.identity != identity:
                self._drop_engines()  # free the old weights before packing the new
                self._engine = Engine(steps, identity, self._setting)
                self._device = device
        return steps, self._engine

    def _drop_engines(self) -> None:
        if self._engine is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # it may be decoding ahead
        self._engine = self._wider = None

    def _retry(self, steps: Steps, latent: Tensor, image: Tensor) -> str:
        """Decode into `image` with more range than fp16 has. Gives the precision that it took."""
        assert self._engine is not None
        identity = self._engine.identity
        self._monitor.events["overflow"] += 1
        if self._setting.budget_bytes is not None:
            self._engine.release()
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
                engine = Engine(steps, wanted, self._setting._replace(graphs=False))
            use(engine)
            return engine

        with contextlib.suppress(BudgetTooSmall):
            return used("tf32")  # which still has fp16's digits
        return used("bf16")

    def _decode_ahead(self, latent: Tensor) -> tuple[Tensor | None, torch.cuda.Stream | None]:
        """Start the GPU on the last call's weights, so that checking them costs it no idle time.

        Gives the image, and a stream for that check, which does not wait for the image.
        """
        engine = self._engine
        if engine is None or not latent.is_cuda or latent.device != engine.identity.device:
            return None, None
        is_images = latent.ndim == 4 or (latent.ndim == 5 and latent.shape[2] == 1)
        if engine.identity.takes_clips or not is_images:  # a clip dwarfs the check
            return None, None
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

    def _check_call_is_supported(self, latent: Tensor) -> None:
        if latent.requires_grad and torch.is_grad_enabled():
            raise Unsupported("the latent requires gradients")
        if latent.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unsupported("the caller is capturing a CUDA graph")
        # Whoever sets a budget asks for labkit's tiles instead.
        tile = own_tile(self._vae) if self._setting.budget_bytes is None else None
        if tile and any(map(operator.gt, latent.shape[-2:], tile)):
            raise Unsupported("the VAE's own tiling is on")

    def _placement(self, tensors: list[Tensor]) -> tuple[torch.device, torch.dtype]:
        """Where to compute, and the dtype that the host's image would have."""
        device, image_dtype = tensors[0].device, tensors[0].dtype
        if device.type == "meta" or any(tensor.device != device for tensor in tensors):
            raise Unsupported("the VAE's weights are not all on one device")
        if image_dtype not in _device.DTYPES.values():
            raise Unsupported(f"the VAE's weights are {image_dtype}")
        if torch.is_autocast_enabled(device.type):
            image_dtype = torch.get_autocast_dtype(device.type)
        elif any(tensor.dtype != image_dtype for tensor in tensors):
            raise Unsupported("the VAE's weights have several dtypes")
        return device, image_dtype

    def _decode_on_host(self, latent: Tensor, reason: str) -> Tensor:
        if reason not in self._announced:
            self._announced.add(reason)
            unbound = "" if self._setting.budget_bytes is None else ", with no memory budget"
            warnings.warn(f"labkit is using the VAE's own decode{unbound}: {reason}", stacklevel=3)
        return _host.decode(self._vae, latent)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # or its kernel would queue behind the decode's
