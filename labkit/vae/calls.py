"""Which calls the engine takes. It computes values only, and on real tensors only."""

import torch
from torch import Tensor, nn

from labkit.ops.transforms import is_transformed
from labkit.vae.direction import Direction
from labkit.vae.families.stock import require

_LEAST_TORCH = (2, 9)  # the first with a switch for the fp32 precision of each op
_TOO_OLD = "labkit needs PyTorch {}.{} or newer".format(*_LEAST_TORCH)


def is_torch_new_enough() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= _LEAST_TORCH


def check_call(x: Tensor, direction: Direction) -> None:
    require(is_torch_new_enough(), _TOO_OLD)
    require(not is_transformed(), "the call is under torch.func or forward-mode autodiff")
    require(not _is_traced(), "the call is being traced")
    require(type(x) in (Tensor, nn.Parameter), f"the {direction.input} is of a tensor subclass")
    require(
        not (x.requires_grad and torch.is_grad_enabled()),
        f"the {direction.input} requires gradients",
    )
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    require(not is_captured, "the caller is capturing a CUDA graph")


def check_device(device: torch.device) -> None:
    require(device.type in ("cpu", "cuda"), f"labkit does not run on {device.type}")


def _is_traced() -> bool:
    """A dispatch mode, as of `make_fx` or a FLOP counter, would miss all that Triton does."""
    modes = (
        torch._C._len_torch_dispatch_stack() + torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )
    return torch.jit.is_tracing() or modes > 0
