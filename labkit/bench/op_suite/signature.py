"""How an op's arguments reach its variants: PyTorch's own function, and the user's."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.bench.definition import Mixed
from labkit.bench.op_suite.calls import Overload, parameters
from labkit.bench.variants.variant import Variant, VariantLike

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType


class Takes(NamedTuple):
    """What a function asks for. A built-in one, which does not say, takes the whole schema."""

    wanted: float = math.inf  # positional arguments
    most: float = math.inf
    names: frozenset[str] = frozenset()


def takes(variant: VariantLike) -> Takes:
    """A Variant's setup gets the op's arguments in place of its function."""
    fn, settings = variant, list[str]()
    if isinstance(variant, Variant):
        fn, settings = variant.setup or variant.fn, variant.tuned_names()
    try:
        named = dict(inspect.signature(fn).parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return Takes()
    every = [each for name, each in named.items() if name not in settings]
    if any(each.kind == each.VAR_POSITIONAL for each in every):
        return Takes(names=frozenset(named))
    positional = [each for each in every if each.kind in _POSITIONAL]
    required = sum(each.default is each.empty for each in positional)
    return Takes(required, len(positional), frozenset(named))


def passed(op: Overload, arguments: dict[str, Any], variants: list[Takes]) -> Mixed:
    """In the schema's order. Trailing defaults are left out, unless the variants ask for them."""
    known = parameters(op)
    values = {name: arguments.get(name, each.default_value) for name, each in known.items()}
    positional = [name for name, each in known.items() if not each.kwarg_only]
    needed = max((at + 1 for at, name in enumerate(positional) if name in arguments), default=0)
    wanted = max((each.wanted for each in variants), default=0)
    count = max(needed, int(min(len(positional), wanted, *(each.most for each in variants))))
    keywords = {
        name: value
        for name, value in values.items()
        if name not in positional
        and (name in arguments or (variants and all(name in each.names for each in variants)))
    }
    return Mixed(tuple(values[name] for name in positional[:count]), keywords)


def in_words(op: Overload, given: Mixed) -> str:
    """Such as "input, mat1, mat2, *, beta"."""
    keywords = ["*", *given.keywords] if given.keywords else []
    return ", ".join([*list(parameters(op))[: len(given.positional)], *keywords])


def pytorchs_own(examples: list[tuple[Overload, Mixed]]) -> Callable[..., Any]:
    """The function that models call, if it makes just these calls, whose tensors hold no data.

    `torch.ops` takes microseconds longer for each call, which would flatter any other variant.
    """
    packet = examples[0][0].overloadpacket
    homes = (torch._C._nn, torch, torch.Tensor) if examples[0][0].namespace == "aten" else ()
    for fn in (getattr(home, packet.__name__, None) for home in homes):
        if isinstance(fn, _BUILT_IN) and all(
            _dispatched(fn, given) == _dispatched(op, given) for op, given in examples
        ):
            return fn
    return _Packet(str(packet))


def op_named(name: str) -> Any:
    """Such as "aten.add", or "aten.add.Tensor" for an overload."""
    return functools.reduce(getattr, name.split("."), torch.ops)


class _Packet:
    """An op of `torch.ops` that can be sent to another process."""

    def __init__(self, name: str) -> None:
        self._name, self._op = name, op_named(name).op

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        return self._op(*positional, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packet, (self._name,)


class _FirstOp(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(op, args, kwargs)


def _dispatched(fn: Callable[..., Any], given: Mixed) -> str:
    """The op that it reaches and its arguments, or else its error. Nothing is run."""
    try:
        with torch._C._AutoDispatchBelowAutograd(), _FirstOp():
            fn(*given.positional, **given.keywords)
    except (RuntimeError, TypeError) as reached:
        return repr(reached)
    return ""
