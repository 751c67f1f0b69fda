"""The tensors and other values inside arguments and outputs, each with a name for people."""

import dataclasses
import numbers
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from labkit.bench.source.user_values import is_plain_value, is_record

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEQUENCES = (tuple, list, deque)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Node(NamedTuple):
    name: str  # such as "argument 0.fc.weight"
    value: Any
    root: str
    owner: Any  # the optimizer, or else the outermost module or scheduler, that it belongs to
    is_leaf: bool


def walk(roots: Mapping[str, object], *, once: bool = True) -> Iterator[Node]:
    """Containers too, each before its contents. With `once`, a tensor has only its first name."""
    seen: dict[int, Node] = {}
    stack: list[tuple[str, Any, str, Any]] = [(name, roots[name], name, None) for name in roots]
    stack.reverse()
    above: list[tuple[int, int]] = []  # the open containers, and the stack's height below each
    while stack:
        while above and len(stack) <= above[-1][1]:
            closed, _ = above.pop()
            if not once:
                del seen[closed]
        name, value, root, owner = stack.pop()
        if id(value) in seen:
            continue
        if isinstance(value, torch.optim.Optimizer) or (owner is None and keeps_state(value)):
            owner = value
        children = _children(value, seen)
        node = Node(name, value, root, owner, children is None)
        if children is not None or (once and isinstance(value, Tensor | np.ndarray)):
            seen[id(value)] = node
        yield node
        if children is not None:
            above.append((id(value), len(stack)))
            stack += [(name + key, child, root, owner) for key, child in reversed(list(children))]


def keeps_state(value: object) -> bool:
    """A module, an optimizer, a learning-rate schedule or a gradient scaler."""
    return hasattr(type(value), "load_state_dict") and hasattr(value, "__dict__")


def is_data(value: object) -> bool:
    """Whether two of its kind can be told apart by looking."""
    return (
        isinstance(value, Tensor | np.ndarray | numbers.Number | set | frozenset | bytearray)
        or is_plain_value(value)
        or _is_flat(value)
    )


def shared_tensor(value: object) -> Tensor | None:
    """A plain tensor on the memory of a tensor or an array, where there is one."""
    if isinstance(value, np.ndarray):
        is_simple = value.flags.writeable and value.dtype.isnative and value.dtype.kind in "biufc"
        fits = is_simple and all(step >= 0 and not step % value.itemsize for step in value.strides)
        return torch.from_numpy(value) if fits and value.dtype.char not in "gG" else None
    if type(value) in (Tensor, torch.nn.Parameter):
        assert isinstance(value, Tensor)
        is_special = value.is_meta or value.is_nested or value.is_quantized
        if value.layout == torch.strided and not is_special:
            return value.detach()
    return None


def _children(value: Any, seen: Mapping[int, Node]) -> Iterable[tuple[str, object]] | None:
    # A lazy module turns into another class on its first call, which cannot be undone.
    if isinstance(value, Tensor | type | LazyModuleMixin) or _is_flat(value):
        return None
    if isinstance(value, Mapping):
        return ((f"[{_key(key, at, seen)}]", item) for at, (key, item) in enumerate(value.items()))
    if isinstance(value, _SEQUENCES):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, torch.nn.Module):
        tables = (entry for name in _MODULE_TABLES for entry in vars(value).get(name, {}).items())
        others = (entry for entry in vars(value).items() if entry[0] not in _MODULE_TABLES)
        return ((f".{key}", item) for key, item in (*tables, *others))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return ((f".{each.name}", getattr(value, each.name)) for each in dataclasses.fields(value))
    if keeps_state(value) or is_record(value):
        return ((f".{key}", item) for key, item in vars(value).items())
    return None


def tables_of(value: object) -> list[Any]:
    """The mutable containers that hold its contents."""
    if isinstance(value, LazyModuleMixin):
        return []
    if isinstance(value, dict | list | deque | set | bytearray):
        return [value]
    if isinstance(value, torch.nn.Module):
        tables = map(vars(value).get, _MODULE_TABLES)
        return [vars(value), *(each for each in tables if isinstance(each, dict))]  # not a script's
    return [vars(value)] if keeps_state(value) or is_record(value) else []


def _key(key: object, place: int, seen: Mapping[int, Node]) -> str:
    """An optimizer's state is keyed by parameters."""
    if not isinstance(key, Tensor):
        return repr(key)
    return seen[id(key)].name if id(key) in seen else f"#{place}"


def _is_flat(value: Any) -> bool:
    """A long list of numbers or of words is one value, not that many."""
    if not isinstance(value, _SEQUENCES) or not value:
        return False
    kinds = set(map(type, value))
    return kinds <= {int, float, bool} or kinds == {str}
