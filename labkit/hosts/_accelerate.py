"""`labkit.accelerate`: the engine behind a diffusers VAE's own `decode`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from labkit.decode._fit import Room, Tile
from labkit.decode._lower import family, for_call, own_tile
from labkit.decode._runner import Runner
from labkit.decode._steps import Lowered
from labkit.decode._stock import StandIn, require
from labkit.errors import InputError

_REPLACED = ("decode", "_apply", "_replicate_for_data_parallel")


def accelerate(
    vae: nn.Module,
    *,
    precision: str = "auto",
    memory_budget: int | float | str | None = None,
    graphs: bool = True,
) -> "Accelerated":
    """Make `vae.decode` faster in place, so that its pipeline needs no change.

    The options are those of `Decoder`. A second call changes them, and gives the same handle.
    """
    if not isinstance(vae, nn.Module) or not callable(getattr(vae, "decode", None)):
        hint = "; pass its .vae" * hasattr(vae, "vae")
        raise InputError(
            f"vae must be a module with a decode method, not {type(vae).__name__}{hint}"
        )
    handle = getattr(vars(vae).get("decode"), "__self__", None)
    if isinstance(handle, Accelerated) and handle._vae is vae and handle._is_on:
        handle._configure(precision, memory_budget, graphs)
        return handle
    return Accelerated(vae, (precision, memory_budget, graphs))


class Accelerated(StandIn):
    """A handle on an accelerated VAE."""

    def __init__(self, vae: Any, options: tuple[str, Any, bool]) -> None:
        self._vae, self._runner, self._is_on = vae, Runner(), True
        self._configure(*options)
        self._earlier = {name: vars(vae).get(name) for name in _REPLACED}
        self._replaced = self._earlier["decode"]
        vae.decode, vae._apply = self._decode, self._apply
        vae._replicate_for_data_parallel = self._replicate_for_data_parallel

    def remove(self) -> None:
        """Give the VAE its own decode back, and free what labkit kept for it."""
        self._is_on = False  # whatever has wrapped these methods since goes on calling them
        for name, earlier in self._earlier.items():
            if getattr(vars(self._vae).get(name), "__self__", None) is self:
                delattr(self._vae, name)
                if earlier is not None:
                    setattr(self._vae, name, earlier)
        self._runner.release()

    def stats(self) -> dict[str, Any]:
        """As `Decoder.stats`."""
        return self._runner.stats()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the VAE is accelerated too, and packs its own weights."""
        return {**vars(self), "_runner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runner=Runner())
        self._configure(*self._options)

    def _configure(self, precision: str, memory_budget: Any, graphs: bool) -> None:
        self._runner.configure(precision, memory_budget, graphs=graphs)
        self._options = precision, memory_budget, graphs

    def _decode(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile could not trace the engine, and whoever calls it asks for its kernels.
        if not self._is_on or torch.compiler.is_compiling():
            return self._own("decode", *args, **kwargs)
        return self._runner.attempt(
            lambda: self._by_engine(*args, **kwargs), lambda: self._own("decode", *args, **kwargs)
        )

    def _by_engine(
        self,
        z: object = None,
        return_dict: object = True,
        generator: object = None,  # diffusers takes it, and draws nothing
        *more: object,
        **others: object,
    ) -> Any:
        vae = self._vae
        family(vae)  # before the arguments, which other families name differently
        require(not (more or others), "the call has arguments that labkit does not know")
        require(isinstance(z, Tensor) and z.is_floating_point(), "the latent is not of floats")
        assert isinstance(z, Tensor)
        require(z.numel(), "the latent is empty")
        self._runner.change(room=Room(_tile(vae)))
        image = self._runner.decode(self._lower, z)
        return _output_class()(sample=image) if return_dict else (image,)

    def _lower(self) -> Lowered:
        lowered = for_call(self._vae, self._replaced)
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

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to`, `cpu` and `half` all come here. A VAE that leaves the GPU must leave nothing."""
        before = self._placement()
        try:
            return self._own("_apply", *args, **kwargs)
        finally:
            if self._placement() != before:
                self._runner.release()

    def _placement(self) -> object:
        weight = next(self._vae.parameters(), None)
        return weight is not None and (weight.device, weight.dtype)

    def _own(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (earlier := self._earlier[name]) is not None:
            return earlier(*args, **kwargs)
        return getattr(type(self._vae), name)(self._vae, *args, **kwargs)


def _tile(vae: Any) -> Tile | None:
    """What diffusers would decode at once, if it is told to save memory."""
    if tile := own_tile(vae):
        return math.inf, *tile
    return (math.inf, math.inf, math.inf) if getattr(vae, "use_slicing", False) else None


@functools.cache
def _output_class() -> Any:
    from diffusers.models.autoencoders.vae import DecoderOutput

    return DecoderOutput
