"""An op's calls, caught by running the model once more, for what a trace does not hold."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from labkit import devices
from labkit.bench.check.arguments import seeded
from labkit.bench.check.state import State
from labkit.bench.check.walk import walk
from labkit.bench.op_suite.calls import (
    Call,
    Overload,
    TensorLike,
    Unknown,
    can_be_made_up,
    kind_of,
    parameters,
    without_defaults,
)
from labkit.bench.source.code_hash import captured
from labkit.errors import FAILURES, one_line
from labkit.timing.timer import QUIET


def captured_calls(
    overloads: list[Overload], fn: Callable[[], object], device: torch.device
) -> list[Call]:
    """Each distinct call, without its time. Of indices, the first call's are kept."""
    calls, reason = list[Call](), "no overload of the op takes those arguments"
    # Autograd takes a composite op apart before any mode could see it, and the others may need it.
    for is_composite in (True, False):
        if alike := [op for op in overloads if _is_composite(op) == is_composite]:
            try:
                calls += _caught(alike, fn, device, is_composite)
            except Unknown as unknown:
                reason = str(unknown)
    if not calls:
        raise Unknown(reason)
    return calls


def _is_composite(op: Overload) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _caught(
    overloads: list[Overload], fn: Callable[[], object], device: torch.device, is_composite: bool
) -> list[Call]:
    catcher = _Catcher(overloads, device)
    below = torch._C._AutoDispatchBelowAutograd if is_composite else contextlib.nullcontext
    try:
        with QUIET, devices.current(device), _leaving_no_trace(fn, device), below(), catcher:
            fn()
    except Unknown:
        raise
    except FAILURES as error:
        # Without autograd a backward pass fails, but only after the calls that are wanted.
        if not catcher.calls:
            how = " without autograd" if is_composite else ""
            raise Unknown(
                f"running the model again{how} made no such call outside other ops, "
                f"before it failed with {one_line(error)}"
            ) from None
    if not catcher.calls:
        raise Unknown("it cannot be captured inside another op")
    return list(catcher.calls.values())


@contextlib.contextmanager
def _leaving_no_trace(fn: Callable[[], object], device: torch.device) -> Iterator[None]:
    """The user asked for no further step of training, and still less for half of one.

    A module in eval mode is not copied, since it stays as it is and may be very large.
    """
    trained = {
        node.name: node.value
        for node in walk(captured(fn))
        if node.value is node.owner and getattr(node.value, "training", True)
    }
    state = State(trained, on_host=True)  # the model needs all the room that it had
    try:
        # Compiled code that meets a dispatch mode is marked to run uncompiled for good.
        with seeded(0, device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        state.restore()


class _Catcher(TorchDispatchMode):
    def __init__(self, overloads: list[Overload], device: torch.device) -> None:
        super().__init__()
        self._overloads, self._device = overloads, device
        self.calls: dict[str, Call] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in self._overloads:
            given = dict(zip(parameters(op), args, strict=False)) | (kwargs or {})
            key = repr((op, self._described(op, given, with_data=False)))
            if key not in self.calls:
                self.calls[key] = Call(op, self._described(op, given, with_data=True), 0, 0.0)
            self.calls[key] = self.calls[key]._replace(repeats=self.calls[key].repeats + 1)
        return op(*args, **(kwargs or {}))

    def _described(self, op: Overload, given: dict[str, Any], *, with_data: bool) -> dict[str, Any]:
        def described(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [described(name, each) for each in value]
            if kind_of(parameters(op)[name]) == "Tensor" and isinstance(value, int | float):
                value = torch.from_numpy(np.array(value))  # as wide as Python's numbers
            if isinstance(value, torch.Generator):  # which changes only the numbers
                return None
            if not isinstance(value, Tensor):
                return value
            if type(value.data) is not Tensor or value.layout != torch.strided or value.is_nested:
                raise Unknown(f"{name} is not a plain, dense tensor")
            is_kept = with_data and not can_be_made_up(op, value.dtype)
            is_python_number = not value.ndim and value.dtype in (torch.float64, torch.int64)
            on_host = value.is_cpu and (self._device.type != "cpu" or is_python_number)
            data = value.to("cpu", copy=True) if is_kept else None
            return TensorLike(tuple(value.shape), value.dtype, value.stride(), on_host, data)

        return without_defaults(op, {name: described(name, value) for name, value in given.items()})
