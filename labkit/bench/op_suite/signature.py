"""How an op's arguments reach its variants: PyTorch's own function, and the user's."""

import functools
import inspect
import math
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.bench.definition import Mixed
from labkit.bench.op_suite.calls import Overload, parameters
from labkit.bench.variants.defaults import POSITIONAL
from labkit.bench.variants.variant import Variant, VariantLike, parameters_of

_AFTER_A_BIAS = ("mat", "mat1", "batch1")  # the data of `addmm` and its kin, which is not first
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType


def most_arguments(variant: VariantLike) -> float:
    """By position. A Variant's setup gets the op's arguments in place of its function."""
    fn, settings = variant, list[str]()
    if isinstance(variant, Variant):
        fn, settings = variant.setup or variant.fn, variant.tuned_names()
    every = parameters_of(fn)  # type: ignore[arg-type]
    if every is None or any(each.kind == each.VAR_POSITIONAL for each in every):
        return math.inf
    return sum(each.kind in POSITIONAL and each.name not in settings for each in every)


def passed(op: Overload, arguments: dict[str, Any]) -> Mixed:
    """In the schema's order, with the defaults at the end apart."""
    known = parameters(op)
    values = {name: arguments.get(name, each.default_value) for name, each in known.items()}
    positional = [name for name, each in known.items() if not each.kwarg_only]
    count = max((at + 1 for at, name in enumerate(positional) if name in arguments), default=0)
    keywords = {name: value for name, value in values.items() if name not in positional}
    return Mixed(
        tuple(values[name] for name in positional[:count]),
        {name: value for name, value in keywords.items() if name in arguments},
        trailing={name: values[name] for name in positional[count:]},
        optional={name: value for name, value in keywords.items() if name not in arguments},
        data_at=int(any(name in _AFTER_A_BIAS for name in positional[1:2])),
        # `torch._foreach_add_` returns its list as a convenience, though the op returns nothing.
        has_output=bool(op._schema.returns),
    )


def widest(examples: list[tuple[Overload, Mixed]]) -> tuple[Overload, Mixed]:
    """The call with the most arguments, and the keywords of all calls of its overload."""
    op, given = max(examples, key=lambda each: (len(each[1].positional), len(each[1].keywords)))
    for other, each in examples:
        if other is op:
            given = given._replace(keywords=given.keywords | each.keywords)
    return op, given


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

    __signature__ = inspect.Signature()  # so that it is not handed the defaults, which it has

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
        # A function of the same name may take these as an old form of call, and warn.
        with (
            warnings.catch_warnings(action="ignore"),
            torch._C._AutoDispatchBelowAutograd(),
            _FirstOp(),
        ):
            fn(*given.positional, **given.keywords)
    except (RuntimeError, TypeError) as reached:
        return repr(reached)
    return ""
