"""The check that a variant's setup has not computed the answer in advance.

Packing weights and computing the answer look alike from outside: both read an input, and give a
tensor. So one input is held to be the data, as the first is in PyTorch's own functions. It is
replaced after setup has run, and the variant must follow.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.bench.check import fresh_data
from labkit.bench.check.checker import Checker
from labkit.bench.check.expected import Expected
from labkit.bench.check.judge import Finding
from labkit.bench.check.outputs import CallResult
from labkit.bench.check.state import Memory, is_identical, view_on
from labkit.errors import FAILURES

_NO_DATA = "no argument could be given fresh data after setup, which may have computed the answer"
_MOST_PERMUTED_AXES = 6


class _Data(NamedTuple):
    name: str
    tensor: Tensor
    memory: Memory
    expected: Expected  # once that memory alone is fresh


class _Copy(NamedTuple):
    """The data in another layout or dtype, which setup hands on in its place."""

    tensor: Tensor
    memory: Memory
    order: tuple[int, ...]  # of the data's axes


class AfterSetup:
    """`old` is the reference's result. `copies` are any contents from another seed."""

    def __init__(self, checker: Checker, old: CallResult, copies: fresh_data.Contents) -> None:
        self._checker, self._arguments, self._old = checker, checker.arguments, old
        is_new = (m for m in copies if not torch.equal(copies[m].to(m.wanted.device), m.wanted))
        self._fresh = {memory: copies[memory] for memory in is_new}
        same = (memory for memory in self._arguments.data() if memory not in self._fresh)
        self._fresh |= fresh_data.altered(same, checker.suite._fresh_seed)
        self._copies: dict[str, list[_Copy]] = {}
        self._data = self._find_data()

    def check(self, name: str) -> float:
        """Gives the time of its call on unseen data."""
        checker, data = self._checker, self._data
        if data is None:
            checker.findings[name].append(Finding(unchecked=_NO_DATA))
            return 0.0
        self._copies[name] = list(self._find_copies(name, data))
        with self._arguments.loaded({data.memory: self._fresh[data.memory]}):
            got, took_s = self._call(name)
            follows = checker.agrees(name, got, data.expected.result, data.expected.traits)
        # It may read another argument that `inputs` derived from the data.
        if not follows and self._all_fresh is not None:
            with self._arguments.loaded(self._fresh):
                got, took_s = self._call(name)
                follows = checker.agrees(name, got, self._all_fresh.result, self._all_fresh.traits)
        if not follows:
            checker.findings[name].append(self._finding(name, got, data))
        return took_s

    @contextlib.contextmanager
    def handed_on(self, name: str) -> Iterator[None]:
        """Setup's copies of the data hold what the data holds now."""
        contents: fresh_data.Contents = {}
        for each in self._copies.get(name, []):
            assert self._data is not None
            if each.memory not in contents:
                contents[each.memory] = each.memory.wanted.clone()
            source = self._data.memory.before(self._data.tensor).permute(each.order)
            view_on(contents[each.memory], each.tensor).copy_(source)
        with self._checker.arguments_of(name).loaded(contents):
            yield

    def _call(self, name: str) -> tuple[CallResult, float]:
        with self.handed_on(name):
            return self._checker.call(name, self._arguments), self._checker.took_s

    def _finding(self, name: str, got: CallResult, data: _Data) -> Finding:
        advice = "Setup may prepare the other tensors, but must hand on the first, as the data"
        # An argument that labkit cannot look into may hold a copy of the data.
        if self._checker.agrees(name, got, self._old) and not self._arguments.hidden():
            return Finding(f"with fresh data after setup, it gives its old result. {advice}")
        return Finding(unchecked=f"it does not follow fresh data in {data.name}. {advice}")

    def _find_data(self) -> _Data | None:
        """The first tensor that matters to the result, which an output buffer does not."""
        for name, tensor, memory in self._arguments.candidates_for_data():
            if memory in self._fresh:
                expected = self._expect({memory: self._fresh[memory]})
                if expected and not self._checker.agrees("", self._old, expected.result):
                    return _Data(name, tensor, memory, expected)
        return None

    @functools.cached_property
    def _all_fresh(self) -> Expected | None:
        expected = self._expect(self._fresh)
        is_telling = expected and not self._checker.agrees("", self._old, expected.result)
        return expected if is_telling else None

    def _expect(self, contents: fresh_data.Contents) -> Expected | None:
        checker, expected = self._checker, None
        with self._arguments.loaded(contents), contextlib.suppress(*FAILURES):  # it may be invalid
            expected = checker.expect(self._arguments)
        # A baseline's setup has just seen those contents, and may have left something in a global.
        self._arguments.prepared(checker.variant(checker.source), anew=True)
        return expected

    def _find_copies(self, name: str, data: _Data) -> Iterator[_Copy]:
        source = data.memory.before(data.tensor)
        axes = range(source.ndim)
        orders = list(itertools.permutations(axes)) if len(axes) <= _MOST_PERMUTED_AXES else [axes]
        for tensor, memory in self._checker.arguments_of(name).made_by_setup():
            held = memory.before(tensor)
            for order in map(tuple, orders):
                moved = source.permute(order)
                if moved.shape == held.shape and is_identical(moved.to(held.dtype), held):
                    if not self._is_the_answer(held):  # as where the op is a transposition
                        yield _Copy(tensor, memory, order)
                    break

    def _is_the_answer(self, tensor: Tensor) -> bool:
        parts = (part.value for part in (*self._old.outputs.values(), *self._old.changes.values()))
        return any(
            is_identical(part.flatten(), tensor.flatten().to(part.dtype))
            for part in parts
            if isinstance(part, Tensor) and part.numel() == tensor.numel()
        )
