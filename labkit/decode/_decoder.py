"""`labkit.Decoder`: checks the call, keeps the engine current, and falls back to the host."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from labkit import _device, _units
from labkit._errors import InputError, require_choice, switch
from labkit.decode._engine import Engine, Identity
from labkit.decode._lower import Unsupported, lower
from labkit.decode._models import families_with, load_vae
from labkit.decode._problems import planned_problems
from labkit.decode._steps import flatten, latent_channels
from labkit.memory._pool import Pool
from labkit.ops._fingerprint import fingerprint
from labkit.ops.conv._database import Database, default_path

if TYPE_CHECKING:
    import pandas as pd


class Decoder:
    """A faster `vae.decode(latent).sample`.

    `vae` is a diffusers module, a diffusers folder or a hub id. It is never changed, and changes
    made to it show in the next call. `precision` is "auto" (the VAE's dtype, or autocast's where
    that is on), "fp32", "bf16" or "fp16". `graphs=False` turns CUDA graph replay off.
    """

    def __init__(
        self,
        vae: nn.Module | str | os.PathLike[str],
        precision: str = "auto",
        *,
        graphs: bool = True,
    ) -> None:
        require_choice("precision", precision, ("auto", *_device.DTYPES))
        if isinstance(vae, str | os.PathLike):
            vae = load_vae(vae).to(_device.resolve(None))
        if not isinstance(vae, nn.Module) or not callable(getattr(vae, "decode", None)):
            raise InputError(
                f"vae must be a module with a decode method, a folder or a hub id, "
                f"not {type(vae).__name__}"
            )
        self._vae: Any = vae
        self._precision = precision
        self._graphs = graphs
        self._engine: Engine | None = None
        self._pool = Pool("cpu")  # only decodes on the CPU are pooled
        self._database = Database(default_path())
        self._lock = threading.Lock()  # calls share the graphs' buffers
        self._calls = 0
        self._fallback: str | None = None
        self._announced: set[str] = set()

    def __call__(self, latent: Tensor) -> Tensor:
        """Decode a latent whose scale and shift have been undone, as `vae.decode` expects."""
        _check_kind(latent)
        with self._lock:
            try:
                image, reason = self._decode(latent), None
            except Unsupported as unsupported:
                reason = str(unsupported)
            if reason is not None:
                image = self._decode_on_host(latent, reason)
            self._calls += 1
            self._fallback = reason
            return image

    def tune(
        self,
        latent: Tensor,
        *,
        mode: str = "hybrid",
        workspace_limit: int | str | None = None,
        progress: bool = True,
    ) -> "pd.DataFrame":
        """Time the solvers on each convolution of this latent's decode, and remember the fastest.

        "hybrid" keeps what was tuned before, and tries only solvers that compile nothing for a new
        size. "find" times them all afresh. `workspace_limit` is bytes, or text such as "64MiB".
        Gives a row for each shape of convolution.
        """
        # Here, since a program that only decodes should not wait for pandas and SciPy to load.
        from labkit.decode._tune import tune
        from labkit.ops.conv._find import MODES
        from labkit.timing._timer import QUIET

        _check_kind(latent)
        require_choice("mode", mode, MODES)
        progress, limit_bytes = switch("progress", progress), math.inf
        if workspace_limit is not None:
            limit_bytes = _units.parse_size("workspace_limit", workspace_limit)
        with QUIET, self._lock:  # in the order of a Lab that times this decoder
            try:
                self._check_call_is_supported(latent.detach())
                steps = lower(self._vae)
                device, dtype, _ = self._placement(flatten(steps)[1])
            except Unsupported as reason:
                raise InputError(f"there is nothing to tune, since {reason}") from None
            _check_shape(latent, latent_channels(steps))
            self._engine = None  # its graphs and packed weights belong to the old choices
            with _plain_mode(device):
                problems = planned_problems(steps, latent.shape, device, dtype)
                return tune(problems, self._database, mode, limit_bytes, progress)

    def stats(self) -> dict[str, Any]:
        """`calls` so far, and `fallback`: why the host decoded the last one, or None.

        `pool` is `Pool.stats()` of the pool that its working buffers come from.
        """
        return {"calls": self._calls, "fallback": self._fallback, "pool": self._pool.stats()}

    def _decode(self, latent: Tensor) -> Tensor:
        self._check_call_is_supported(latent)
        image = self._decode_ahead(latent)
        try:
            steps = lower(self._vae)
            structure, tensors = flatten(steps)
            device, dtype, image_dtype = self._placement(tensors)
        except Unsupported:
            self._engine = None
            raise
        _check_shape(latent, latent_channels(steps))
        with _plain_mode(device):
            identity = Identity(device, dtype, image_dtype, structure, fingerprint(tensors))
            if self._engine is None or self._engine.identity != identity:
                image = self._engine = None  # free the old weights before packing the new
                self._engine = Engine(
                    steps, identity, self._pool, self._database, graphs=self._graphs
                )
            if image is None:
                image = self._engine.decode(latent)
                if device.type == "cuda":  # the next call may come on another stream
                    torch.cuda.current_stream().synchronize()
        return image

    def _decode_ahead(self, latent: Tensor) -> Tensor | None:
        """Start the GPU on the last call's weights, so that checking them costs it no idle time."""
        engine = self._engine
        if engine is None or not latent.is_cuda or latent.device != engine.identity.device:
            return None
        if latent.ndim != 4 or latent.shape[1] != engine.latent_channels or not latent.numel():
            return None
        with _plain_mode(latent.device):
            return engine.decode(latent)

    def _check_call_is_supported(self, latent: Tensor) -> None:
        if latent.requires_grad and torch.is_grad_enabled():
            raise Unsupported("the latent requires gradients")
        if latent.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unsupported("the caller is capturing a CUDA graph")
        tile = getattr(self._vae, "tile_latent_min_size", None)
        if tile and self._vae.use_tiling and max(latent.shape[-2:], default=0) > tile:
            raise Unsupported("the VAE's own tiling is on")

    def _placement(self, tensors: list[Tensor]) -> tuple[torch.device, torch.dtype, torch.dtype]:
        """Where to compute, in which dtype, and the dtype that the host's image would have."""
        device, image_dtype = tensors[0].device, tensors[0].dtype
        if device.type == "meta" or any(tensor.device != device for tensor in tensors):
            raise Unsupported("the VAE's weights are not all on one device")
        if image_dtype not in _device.DTYPES.values():
            raise Unsupported(f"the VAE's weights are {image_dtype}")
        if torch.is_autocast_enabled(device.type):
            image_dtype = torch.get_autocast_dtype(device.type)
        elif any(tensor.dtype != image_dtype for tensor in tensors):
            raise Unsupported("the VAE's weights have several dtypes")
        return device, _device.DTYPES.get(self._precision, image_dtype), image_dtype

    def _decode_on_host(self, latent: Tensor, reason: str) -> Tensor:
        if reason not in self._announced:
            self._announced.add(reason)
            warnings.warn(f"labkit is using the VAE's own decode: {reason}", stacklevel=3)
        # What the engine takes, the fallback takes too. An offload hook moves the latent itself.
        weight = next(getattr(self._vae, "decoder", self._vae).parameters(), None)
        if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
            offloaded = weight.is_meta or hasattr(self._vae, "_hf_hook")
            latent = latent.to(latent.device if offloaded else weight.device, weight.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and latent.requires_grad):
            result = self._vae.decode(latent)
        return getattr(result, "sample", result)


def _check_kind(latent: object) -> None:
    if not isinstance(latent, Tensor) or not latent.is_floating_point():
        kind = latent.dtype if isinstance(latent, Tensor) else type(latent).__name__
        raise InputError(f"a latent is a floating-point tensor, not {kind}")


def _check_shape(latent: Tensor, channels: int) -> None:
    shape = list(latent.shape)
    if latent.ndim != 4:
        raise InputError(f"this VAE takes [batch, {channels}, height, width], not {shape}")
    if shape[1] != channels:
        like = f", like {families}" if (families := families_with(shape[1])) else ""
        raise InputError(f"this latent has {shape[1]} channels{like}; this VAE takes {channels}")
    if not latent.numel():
        raise InputError(f"this latent is empty: its shape is {shape}")


@contextlib.contextmanager
def _plain_mode(device: torch.device) -> Iterator[None]:
    """No autograd and no autocast; and no inference mode, whose buffers later calls can't reuse."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        _device.current(device),
    ):
        yield
