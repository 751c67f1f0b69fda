"""The operator `labkit::resize`. It is linear, so its derivative is itself, transposed.

Its options are `sides, scales, mode, align_corners, last, transposed`. `sides` are the result's.
`scales` and `last` are always the forward's, as in `Resize`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from labkit.ops.interpolate.axes import has_channels_last, result_strides
from labkit.ops.interpolate.resize_plan import Plan, plan_for
from labkit.ops.transforms import is_transformed

_NO_DISPATCH = Tensor.__torch_dispatch__
# Set where torch.compile runs a function as it is, but would still compile those that it calls.
is_inside_compile = torch._C._dynamo.eval_frame.get_eval_frame_callback


def resize(x: Tensor, *options: Any) -> Tensor:
    if is_eager(x):
        return run(x, plan_for(x, *options))
    return torch.ops.labkit.resize.default(x, *options)


def run(x: Tensor, plan: Plan) -> Tensor:
    """An eager call. It goes round the dispatcher if it can, which halves a small call's time."""
    holds_values = _has_storage(x) and not x.is_meta and not x.is_neg()
    if not holds_values or is_transformed():
        return torch.ops.labkit.resize.default(x, *plan.options)
    if x.requires_grad and torch.is_grad_enabled():
        return _record(x, plan.run, plan.options)
    return plan.run(x)


def is_eager(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, and nothing is tracing or watching the operators."""
    if is_dynamo_compiling() or is_inside_compile() or _len_torch_dispatch_stack() or _is_tracing():
        return False
    kind = type(x)
    is_ordinary = kind is Tensor or getattr(kind, "__torch_dispatch__", None) is _NO_DISPATCH
    return is_ordinary and x.layout is torch.strided


class _Resize(torch.autograd.Function):
    """Both derivatives, for one level of differentiation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Callable[..., Tensor], options: Any) -> Tensor:
        ctx.source_shape, ctx.options = x.shape, options
        return kernel(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _, *shared, transposed = ctx.options
        return resize(grad, list(ctx.source_shape[2:]), *shared, not transposed), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        # PyTorch turns forward mode off here, which would drop the tangent of an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            return torch.ops.labkit.resize.default(tangent, *ctx.options)


# `_Resize.apply` would pass the function to `torch.func`, which cannot functionalize one.
_record = super(torch.autograd.Function, _Resize).apply


def _autograd(keys: torch.DispatchKeySet, x: Tensor, *options: Any) -> Tensor:
    """The operator's autograd kernel. As with PyTorch's own operators, the dispatcher calls it once
    for each level of `torch.func`, compiled or not. `register_autograd` has no forward mode."""
    reverse_is_on, forward_is_on = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def next_level(x: Tensor) -> Tensor:
        # A function's forward runs with both modes off, but the outer levels still need them.
        with (
            torch.set_grad_enabled(reverse_is_on),
            forward_ad._set_fwd_grad_enabled(forward_is_on),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            below = keys & torch._C._after_autograd_keyset
            return torch.ops.labkit.resize.default.redispatch(below, x, *options)

    with enable_single_level_autograd_function():
        return _record(x, next_level, options)


def _kernel(x: Tensor, *options: Any) -> Tensor:
    if not x.numel():  # `vmap` over an empty batch
        return _fake(x, *options)
    return plan_for(x, *options).run(x)


def _fake(x: Tensor, sides: Sequence[int], *options: Any) -> Tensor:
    shape, last = (*x.shape[:2], *sides), has_channels_last(x.shape, x.stride())
    return x.new_empty_strided(shape, result_strides(shape, last, options[-1]))


def _vmap(info: Any, dims: Sequence[Any], x: Tensor, *options: Any) -> tuple[Tensor, int]:
    x = x.movedim(dims[0], 0)
    resized = torch.ops.labkit.resize.default(x.flatten(0, 1), *options)
    return resized.unflatten(0, x.shape[:2]), 0


_LIBRARY = torch.library.Library("labkit", "FRAGMENT")
_LIBRARY.define(
    "resize(Tensor x, SymInt[] sides, float[]? scales, str mode, bool align_corners, bool last, "
    "bool transposed) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
# After a graph break, torch.compile would otherwise trace into these as if they were the user's.
_LIBRARY.impl("resize", torch._disable_dynamo(_kernel), "CompositeExplicitAutograd")
_LIBRARY.impl("resize", torch._disable_dynamo(_autograd), "Autograd", with_keyset=True)
torch.library.register_fake("labkit::resize", _fake, lib=_LIBRARY)
torch.library.register_vmap("labkit::resize", _vmap, lib=_LIBRARY)
