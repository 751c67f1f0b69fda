"""`labkit.accelerate`: the engine behind a diffusers VAE's own `decode` and `encode`."""

import functools
import math
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from labkit.errors import InputError
from labkit.hosts import cast
from labkit.vae.direction import DECODE, ENCODE, Direction
from labkit.vae.families import diffusers_vae
from labkit.vae.families.lookup import Lowered, lowering
from labkit.vae.families.stock import StandIn, Unsupported, require
from labkit.vae.plan.budget import BudgetTooSmall, Room, Tile
from labkit.vae.runner import Runner

_REPLACED = ("decode", "encode", "to", "_apply", "_replicate_for_data_parallel")
_DECODED = "autoencoders.vae.DecoderOutput"


def accelerate(
    vae: nn.Module,
    *,
    precision: str = "auto",
    memory_budget: int | float | str | None = None,
    graphs: bool = True,
) -> "Accelerated":
    """Speed up a diffusers VAE in place, so that its pipeline needs no other change.

    This replaces the `decode` and `encode` methods of that one VAE. A call that labkit cannot
    reproduce, such as one that needs gradients, goes to the VAE's own method, with one warning that
    says why. If you call `vae.decode` yourself, do so under `torch.no_grad()`.

    Args:
        vae: The VAE, such as `pipe.vae`.
        precision: The number format to compute in. It does not change the dtype of the result.
            "auto" follows the VAE's dtype, or autocast's where that is on; on a GPU it runs fp32
            VAEs and some bf16 VAEs mostly in fp16. "fp32", "tf32", "bf16" and "fp16" force that
            format. "mixed" is fp16, with fp32 in the layers where rounding does most harm.
            "fp16-accumulate" is fp16 that also sums convolutions in fp16 on GeForce cards, where
            that is faster.
        memory_budget: The most device memory that a call may use beyond the weights and its result,
            in bytes or as text such as "2GiB". A smaller budget takes longer, and gives the same
            result within rounding. None means up to 90% of the free memory. A budget overrides the
            VAE's `enable_tiling()` and `enable_slicing()`.
        graphs: Whether to capture small calls as CUDA graphs and replay them, which saves launch
            time. Pass False to free the graphs' memory between calls, or if other threads use the
            same GPU at the same time.

    Returns:
        An `Accelerated` handle, which has statistics and can undo the change. A second call on the
        same VAE replaces the options, and returns the same handle.

    Example:
        >>> handle = labkit.accelerate(pipe.vae)
        >>> image = pipe("a lighthouse").images[0]
        >>> handle.remove()
    """
    if not isinstance(vae, nn.Module) or not callable(getattr(vae, "decode", None)):
        hint = "; pass its .vae" if hasattr(vae, "vae") else ""
        raise InputError(
            f"vae must be a module with a decode method, not {type(vae).__name__}{hint}"
        )
    handle = getattr(vars(vae).get("decode"), "__self__", None)
    if isinstance(handle, Accelerated) and handle._vae is vae and handle._is_on:
        handle._configure(precision, memory_budget, graphs)
        handle._replace_methods()  # one that was unpickled may lack some
        return handle
    return Accelerated(vae, (precision, memory_budget, graphs))


class Accelerated(StandIn):
    """The handle that `accelerate` returns. The VAE stays accelerated even if you drop it."""

    _last = DECODE

    def __init__(self, vae: Any, options: tuple[str, Any, bool]) -> None:
        self._vae, self._runners, self._is_on = vae, _new_runners(), True
        self._configure(*options)
        self._earlier = {}
        self._replace_methods()

    def __repr__(self) -> str:
        state = "accelerates" if self._is_on else "no longer accelerates"
        return f"<labkit {state} this {type(self._vae).__name__}>"

    def remove(self) -> None:
        """Restore the VAE's own methods, and free the memory that labkit kept for it."""
        self._is_on = False  # whatever has wrapped these methods since goes on calling them
        for name, earlier in self._earlier.items():
            if getattr(vars(self._vae).get(name), "__self__", None) is self:
                delattr(self._vae, name)
                if earlier is not None:
                    setattr(self._vae, name, earlier)
        self._release()

    def stats(self) -> dict[str, Any]:
        """Return statistics about the VAE's calls so far.

        Returns:
            A dict that describes `vae.decode`, with the keys of `Decoder.stats`. Under the further
            key "encode" is a dict of the same kind for `vae.encode`.
        """
        return self._runners[DECODE].stats() | {"encode": self._runners[ENCODE].stats()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the VAE is accelerated too, and packs its own weights."""
        return {**vars(self), "_runners": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runners=_new_runners())
        self._configure(*self._options)

    def _configure(self, precision: str, memory_budget: Any, graphs: bool) -> None:
        for runner in self._runners.values():
            runner.configure(precision, memory_budget, graphs=graphs)
        self._options = precision, memory_budget, graphs

    def _replace_methods(self) -> None:
        for name in _REPLACED:
            if name not in self._earlier and hasattr(self._vae, name):
                self._earlier[name] = vars(self._vae).get(name)
                setattr(self._vae, name, getattr(self, "_" + name.removeprefix("_")))

    def _release(self) -> None:
        for runner in self._runners.values():
            runner.release()

    def _decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(DECODE, args, kwargs)

    def _encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(ENCODE, args, kwargs)

    def _call(self, direction: Direction, args: Any, kwargs: Any) -> Any:
        # torch.compile could not trace the engine, and whoever calls it asks for its kernels.
        if not self._is_on or torch.compiler.is_compiling():
            return self._own(direction.method, *args, **kwargs)
        # Each half may keep a budget's worth for its CUDA graphs, so only one does at a time.
        if self._options[1] is not None and direction != self._last:
            self._runners[self._last].trim()
        self._last = direction
        return self._runners[direction].attempt(
            lambda: self._by_engine(direction, args, kwargs),
            lambda: self._own(direction.method, *args, **kwargs),
        )

    def _by_engine(self, direction: Direction, args: Any, kwargs: Any) -> Any:
        vae, runner = self._vae, self._runners[direction]
        lowering(vae, "diffusers", direction)  # first, since other families have other arguments
        known = diffusers_vae.interface(vae)
        assert known is not None
        names = getattr(known, direction.method)
        require(
            len(args) <= len(names) and kwargs.keys() <= set(names[len(args) :]),
            "the call has arguments that labkit does not know",
        )
        options = dict(zip(names, args, strict=False), **kwargs)
        x, return_dict = options.pop(names[0], None), options.pop("return_dict", True)
        options.pop("generator", None)  # diffusers takes it, and draws nothing
        is_floats = isinstance(x, Tensor) and x.is_floating_point()
        require(is_floats, f"the {direction.input} is not of floats")
        require(x.numel(), f"the {direction.input} is empty")
        runner.change(room=Room(_tile(vae, direction)))
        try:
            output = runner.run(functools.partial(self._lower, direction, options), x)
        except BudgetTooSmall as error:
            if direction == DECODE:
                raise
            # A budget that was chosen for the decode must not stop a pipeline.
            raise Unsupported(str(error)) from None
        result = diffusers_vae.result(vae, direction, output)
        kind = _output_class(_DECODED if direction == DECODE else known.encoded)
        return kind(result) if return_dict else (result,)

    def _lower(self, direction: Direction, options: dict[str, Any]) -> Lowered:
        method = self._earlier[direction.method]
        lowered = diffusers_vae.lower(self._vae, direction, method, **options)
        require(
            not (torch.is_grad_enabled() and any(each.requires_grad for each in lowered.tensors)),
            "the VAE's weights require gradients. If none are wanted, call it in torch.no_grad()",
        )
        return lowered

    def _replicate_for_data_parallel(self) -> Any:
        """A replica's methods would be this VAE's, whose weights are on another device."""
        replica = self._own("_replicate_for_data_parallel")
        for name in _REPLACED:
            vars(replica).pop(name, None)
        return replica

    def _to(self, *args: Any, **kwargs: Any) -> Any:
        vae, dtype = self._vae, cast.only_dtype(args, kwargs)
        is_alone = (  # whatever else has replaced these methods expects to be called
            self._earlier["to"] is self._earlier["_apply"] is None
            and vars(vae).get("_apply") == self._apply
        )
        if self._is_on and is_alone and dtype is not None and cast.cast(vae, dtype):
            return vae
        return self._own("to", *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to`, `cpu` and `half` all come here. A VAE that leaves the GPU must leave nothing.

        A cast frees nothing, since SDXL's pipelines cast to fp32 and back for every image.
        """
        before = self._device()
        try:
            return self._own("_apply", *args, **kwargs)
        finally:
            if self._device() != before:
                self._release()

    def _device(self) -> torch.device | None:
        weight = next(self._vae.parameters(), None)
        return None if weight is None else weight.device

    def _own(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (earlier := self._earlier[name]) is not None:
            return earlier(*args, **kwargs)
        return getattr(type(self._vae), name)(self._vae, *args, **kwargs)


def _new_runners() -> dict[Direction, Runner]:
    return {direction: Runner(direction) for direction in (DECODE, ENCODE)}


def _tile(vae: Any, direction: Direction) -> Tile | None:
    """What diffusers would take at once, if it is told to save memory."""
    if tile := diffusers_vae.own_tile(vae, direction):
        return tile
    return (math.inf, math.inf, math.inf) if getattr(vae, "use_slicing", False) else None


@functools.cache
def _output_class(name: str) -> Any:
    return pkgutil.resolve_name(f"diffusers.models.{name}")
