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
    """Make `vae.decode` and `vae.encode` faster in place, so that its pipeline needs no change.

    The options are those of `Decoder`. A second call changes them, and gives the same handle.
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
    """A handle on an accelerated VAE."""

    _last = DECODE

    def __init__(self, vae: Any, options: tuple[str, Any, bool]) -> None:
        self._vae, self._runners, self._is_on = vae, _new_runners(), True
        self._configure(*options)
        self._earlier = {}
        self._replace_methods()

    def remove(self) -> None:
        """Give the VAE its own methods back, and free what labkit kept for it."""
        self._is_on = False  # whatever has wrapped these methods since goes on calling them
        for name, earlier in self._earlier.items():
            if getattr(vars(self._vae).get(name), "__self__", None) is self:
                delattr(self._vae, name)
                if earlier is not None:
                    setattr(self._vae, name, earlier)
        self._release()

    def stats(self) -> dict[str, Any]:
        """As `Decoder.stats`, with the encoder's under "encode"."""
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
