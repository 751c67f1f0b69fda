"""All that a call could change, as it was at first: to see what a call did, and to undo it."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.bench.check.walk import GENERATORS, Node, is_data, shared_tensor, tables_of, walk
from labkit.bench.torch_settings import read_torch_settings, set_torch_settings
from labkit.memory.free import free_bytes

_Key = tuple[torch.device, int, int]
_SPARE_ROOM = 4  # a copy stays on the GPU while that has so many times its size free
_LARGE_BYTES = 2**22
_NAN_BYTE = 0xFF


class Memory:
    """One storage, by its bytes: that holds for every dtype and stride, and NaN equals itself."""

    def __init__(self, tensor: Tensor, on_host: bool) -> None:
        self.dtype = tensor.dtype
        self.live = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self.live.set_(tensor.untyped_storage())
        size = len(self.live)
        is_tight = size > _LARGE_BYTES and free_bytes(tensor.device) < _SPARE_ROOM * size
        # What `restore` puts back. It is replaced, and never written to.
        self.wanted = self.live.to("cpu" if on_host or is_tight else tensor.device, copy=True)

    def is_changed(self) -> bool:
        return not torch.equal(self.live, self.wanted.to(self.live.device))

    def restore(self) -> None:
        self.live.copy_(self.wanted)

    def spoil_growth(self) -> None:
        """`resize_` and `out=` grow a storage, where the next call would find this one's result.

        It is not cut back, since a view of the new part may live on.
        """
        if (storage := self.live.untyped_storage()).nbytes() > len(self.live):
            self.live.new_empty(0).set_(storage)[len(self.live) :] = _NAN_BYTE

    def held(self, tensor: Tensor) -> bool:
        """Whether all of a tensor on this storage lies in the part that was there at first."""
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((side - 1) * stride for side, stride in axes)
        return bool(tensor.numel()) and last * tensor.element_size() < len(self.live)

    def before(self, tensor: Tensor) -> Tensor:
        """What a tensor on this storage held before the call."""
        return view_on(self.wanted, tensor)


class Change(NamedTuple):
    value: Any  # as the call left it
    before: Any  # None if the call added it
    node: Node
    is_gradient: bool


class _Leaf(NamedTuple):
    node: Node
    is_gradient: bool
    tensor: Tensor | None  # on the memory that it had then
    value: Any  # a copy, if it is no tensor


class State:
    def __init__(
        self, roots: Mapping[str, object], within: "State | None" = None, *, on_host: bool = False
    ) -> None:
        """One that is made `within` another covers that too, and shares its copies."""
        self._roots: Mapping[str, object] = {**within._roots, **roots} if within else roots
        self._on_host, self._switches = on_host, read_torch_settings()
        self.leaves: dict[str, _Leaf] = {}
        # By the storage's identity, which outlasts a resize. An array has only its address.
        self.memories: dict[int, Memory] = dict(within.memories) if within else {}
        self._by_address: dict[_Key, Memory] = dict(within._by_address) if within else {}
        self.opaque: list[Node] = []  # such as a closure or a CUDA graph, which hides what it holds
        self._tables: list[tuple[Any, Any, bool]] = []
        self._gradients: list[tuple[Tensor, bool, Tensor | None]] = []
        self._rewinders: list[Callable[[], object]] = []
        self._results: set[tuple[int, object]] = within._results if within else set()
        for node, is_gradient in self._nodes():
            value, is_strict = node.value, isinstance(node.owner, torch.optim.Optimizer)
            self._tables += [(table, copy.copy(table), is_strict) for table in tables_of(value)]
            if isinstance(value, GENERATORS):
                self._rewinders.append(_rewinder(value))
            elif node.is_leaf:
                self._note(node, is_gradient)

    def _note(self, node: Node, is_gradient: bool) -> None:
        value, tensor = node.value, shared_tensor(node.value)
        is_array = isinstance(value, Tensor | np.ndarray)
        if isinstance(value, Tensor) and value.is_leaf and not is_gradient:
            self._gradients.append((value, value.requires_grad, value.grad))
        if tensor is not None and self.memory_of(tensor) is None:
            memory = self.memories[tensor.untyped_storage()._cdata] = Memory(tensor, self._on_host)
            if len(memory.live):  # all that are empty have the same address
                self._by_address[_key(tensor)] = memory
        is_seen = tensor is not None if is_array else is_data(value)
        if not is_seen or (isinstance(value, Tensor) and _holds_more(value)):
            self.opaque.append(node)
        if is_seen:
            kept = None if is_array else copy.copy(value)
            self.leaves[node.name] = _Leaf(node, is_gradient, tensor, kept)

    def _nodes(self) -> Iterator[tuple[Node, bool]]:
        for node in walk(self._roots):
            yield node, False
            value = node.value
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                yield node._replace(name=f"the gradient of {node.name}", value=value.grad), True

    def memory_of(self, tensor: Tensor) -> Memory | None:
        if memory := self.memories.get(tensor.untyped_storage()._cdata):
            return memory
        memory = self._by_address.get(_key(tensor))
        return memory if memory and _key(memory.live) == _key(tensor) else None  # or it has moved

    def changed_memories(self) -> list[Memory]:
        return [memory for memory in self.memories.values() if memory.is_changed()]

    def is_changed(self) -> bool:
        is_restructured = any(
            self._stale_keys(*entry) for entry in self._tables if isinstance(entry[0], dict)
        )
        return is_restructured or read_torch_settings() != self._switches or bool(self.changes())

    def changes(self) -> dict[str, Change]:
        found, changed = {}, set(self.changed_memories())
        opaque = {id(node.value) for node in self.opaque}
        for node, is_gradient in self._nodes():
            if not node.is_leaf or not is_data(node.value):
                continue
            old, new = self.leaves.get(node.name), shared_tensor(node.value)
            before = old and old.value
            if old is not None and old.tensor is not None:
                memory = self.memory_of(old.tensor)
                assert memory is not None
                if new is not None and _is_same_view(new, old.tensor) and memory not in changed:
                    continue
                before = memory.before(old.tensor)
                if new is not None and is_identical(new, before):
                    continue
            elif id(node.value) in opaque or (old is not None and _is_equal(node.value, before)):
                continue
            found[node.name] = Change(node.value, before, node, is_gradient)
        return found

    def note_results(self) -> None:
        """Call it after the reference has run. What that adds to a dict or an object is a result.

        Whatever else a variant adds there is its own cache, such as a compiled function, and stays.
        """
        for table, saved, _ in self._tables:
            if isinstance(table, dict):
                added = (key for key, item in table.items() if item is not saved.get(key))
                self._results.update((id(table), key) for key in added)

    def restore(self) -> bool:
        """True if there was more to undo than gradients and the contents of tensors."""
        set_torch_settings(self._switches)
        undone = [self._restore_table(*entry) for entry in self._tables]
        for tensor, requires_grad, gradient in self._gradients:
            if tensor.requires_grad != requires_grad:
                undone.append(True)
                with contextlib.suppress(RuntimeError):  # a view cannot leave its graph
                    (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(requires_grad)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = None  # first, since it must have the shape of the data
        for node, _, old, _ in self.leaves.values():
            if isinstance(node.value, Tensor) and old is not None:
                undone.append(not _is_same_view(node.value, old))
                if undone[-1]:
                    node.value.data = old
        for tensor, _, gradient in self._gradients:
            if gradient is not None:
                tensor.grad = gradient
        for rewind in self._rewinders:
            rewind()
        for memory in self.changed_memories():
            memory.restore()
        for memory in self.memories.values():
            memory.spoil_growth()
        return any(undone)

    def _restore_table(self, table: Any, saved: Any, is_strict: bool) -> bool:
        if not isinstance(table, dict):
            if table == saved if isinstance(table, set | bytearray) else _is_same(table, saved):
                return False
            table.clear()
            table.update(saved) if isinstance(table, set) else table.extend(saved)
            return True
        keys = self._stale_keys(table, saved, is_strict)
        for key in keys:
            table.update({key: saved[key]}) if key in saved else table.pop(key)
        return bool(keys)

    def _stale_keys(self, table: Any, saved: Any, is_strict: bool) -> list[Any]:
        return [
            key
            for key in {**saved, **table}
            if (key in table, id(table.get(key))) != (key in saved, id(saved.get(key)))
            and (is_strict or saved.get(key) is not None or (id(table), key) in self._results)
        ]

    def resetter(self, memories: Collection[Memory], names: Collection[str]) -> Callable[[], None]:
        """Puts back only these memories and lists, quickly and without waiting for the GPU."""
        lists = [(self.leaves[name].node.value, self.leaves[name].value) for name in names]
        groups = [  # by device, or PyTorch would copy them one at a time
            [memory for memory in memories if memory.live.device == device]
            for device in {memory.live.device for memory in memories}
        ]

        def reset() -> None:
            for group in groups:
                torch._foreach_copy_([each.live for each in group], [each.wanted for each in group])
            for items, saved in lists:
                items[:] = saved

        return reset


def view_on(contents: Tensor, like: Tensor) -> Tensor:
    """These bytes, read as that tensor reads those of its own storage."""
    view = torch.empty(0, dtype=like.dtype, device=contents.device)
    return view.set_(contents.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def is_identical(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = (t.detach().resolve_conj().resolve_neg().flatten().contiguous() for t in (a, b))
    return not a.numel() or torch.equal(a.view(torch.uint8), b.view(torch.uint8).to(a.device))


def _holds_more(tensor: Tensor) -> bool:
    """A graph of autograd's, or tensors among its attributes."""
    return not tensor.is_leaf or any(isinstance(each, Tensor) for each in vars(tensor).values())


def _key(tensor: Tensor) -> _Key:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return _key(a) == _key(b) and layout(a) == layout(b)


def _is_equal(value: Any, before: Any) -> bool:
    return value is before or (type(value) is type(before) and bool(value == before))


def _is_same(items: Any, saved: Any) -> bool:
    return len(items) == len(saved) and all(a is b for a, b in zip(items, saved, strict=True))


def _rewinder(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
