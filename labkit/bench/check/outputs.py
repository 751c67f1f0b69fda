"""All that one call produced: its output, what it changed, and the gradients that it left."""

import contextlib
import copy
import math
import numbers
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.bench.check.arguments import Arguments
from labkit.bench.check.state import Change, is_identical
from labkit.bench.check.walk import shared_tensor, walk

OUTPUT = "its output"
_GLANCED_ELEMENTS = 1024  # of each tensor: few enough to read before a thread gets far


class ResultPart(NamedTuple):
    value: Any  # a tensor, if it is made of numbers
    before: Any = None  # what was there before the call, if it took something's place
    is_array: bool = True  # and not a counter or a flag
    is_gradient: bool = False
    is_given: bool = True  # among the arguments, and not in a closure or a global
    owner: Any = None  # its module or optimizer


class CallResult(NamedTuple):
    outputs: dict[str, ResultPart]  # by name, such as "its output[0]['sample']"
    changes: dict[str, ResultPart]
    whole_output: Any  # as it was returned


def capture_result(output: object, arguments: Arguments, *, whole: bool = False) -> CallResult:
    """All are copies, since the next call may reuse the memory. So is the output, if `whole`."""
    state, outputs, copies = arguments.state, {}, {}
    output = output if arguments.has_output else None
    nodes = list(walk({OUTPUT: output}, once=False))
    written = [tensor for node in nodes if (tensor := shared_tensor(node.value)) is not None]
    samples = [_sample(each) for each in (*written, *(m.live for m in state.memories.values()))]
    on_return = [sample.clone() for sample in samples]
    changes = {name: _changed(change, arguments) for name, change in state.changes().items()}
    for node in nodes:
        if not node.is_leaf or (node.owner is not None and not isinstance(node.value, Tensor)):
            continue
        tensor = shared_tensor(node.value)
        memory = state.memory_of(tensor) if tensor is not None else None
        before = None
        if memory and tensor is not None and memory.held(tensor):
            before = memory.before(tensor)
        outputs[node.name] = part = ResultPart(_copied(node.value), before)
        if isinstance(node.value, Tensor):
            copies[id(node.value)] = part.value
    # No timer can wait for a thread of the user's, so its work must be done when the call returns.
    if not all(map(is_identical, samples, on_return)):
        raise RuntimeError("it is still writing after it has returned: wait for its threads")
    return CallResult(outputs, changes, copy.deepcopy(output, copies) if whole else None)


def _sample(tensor: Tensor) -> Tensor:
    """A view of elements that are spread over all of it."""
    along = _GLANCED_ELEMENTS ** (1 / max(1, tensor.ndim))
    return tensor[tuple(slice(None, None, math.ceil(side / along) or 1) for side in tensor.shape)]


def _changed(change: Change, arguments: Arguments) -> ResultPart:
    is_array = isinstance(change.value, Tensor | np.ndarray | list | deque | bytearray)
    before = change.before if isinstance(change.before, Tensor) else _copied(change.before)
    node = change.node
    return ResultPart(
        _copied(change.value), before, is_array, change.is_gradient, arguments.is_given(node),
        node.owner,
    )  # fmt: skip


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach()
        if value.is_nested:
            return torch.nested.to_padded_tensor(value, 0)
        return value.dequantize() if value.is_quantized else value.to_dense().clone()
    if isinstance(value, numbers.Number | np.ndarray | np.generic | tuple | list | deque):
        array = np.array(value, order="C")
        with contextlib.suppress(TypeError, ValueError):  # words, objects or huge integers
            return torch.from_numpy(array)
        return array
    if type(value).__eq__ is object.__eq__:
        return value
    return copy.deepcopy(value)
