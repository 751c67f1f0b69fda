"""While variants are timed, none meets data that another, or its own last call, has changed."""

import contextlib
from collections.abc import Callable, Iterable

import torch

from labkit import devices
from labkit.bench.check.checker import Checker
from labkit.bench.check.fresh_data import harmless_byte
from labkit.bench.check.state import Memory, State
from labkit.errors import FAILURES


class InputReset:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._restores = False
        self._to_prime: dict[str, Callable[[], object]] = {}

    def study(self, name: str, call: Callable[[], object]) -> Callable[[], None] | None:
        """For a variant that changes something. Gives what must run before each timed call."""
        state = self._state(name)
        with self._checker.from_the_start(name):
            call()
        devices.synchronize_gpus()
        changes, memories = state.changes(), state.changed_memories()
        lists = [key for key, each in changes.items() if isinstance(each.before, list | bytearray)]
        left = {memory: memory.live.clone() for memory in memories}
        if state.restore():  # such as an optimizer's state, which its first step makes
            self._to_prime[name] = call
        self._restores = True
        if memories and self._only_writes(name, call, left):
            memories = []
        state.restore()
        return state.resetter(memories, lists) if memories or lists else None

    def begin(self, name: str) -> None:
        if self._restores:
            self._state(name).restore()
        if name in self._to_prime:
            self._to_prime[name]()

    def were_kept_apart(self, names: Iterable[str]) -> bool:
        """False if a variant began to change its arguments only once it was being timed."""
        if self._restores or not any(state.is_changed() for state in {*map(self._state, names)}):
            return True
        self._restores = True
        return False

    def _state(self, name: str) -> State:
        return self._checker.arguments_of(name).state

    def _only_writes(
        self, name: str, call: Callable[[], object], left: dict[Memory, torch.Tensor]
    ) -> bool:
        """Whether it leaves the same, whatever was there: an output buffer needs no reset."""
        with contextlib.suppress(*FAILURES), self._checker.from_the_start(name):
            for memory, result in left.items():
                memory.live.masked_fill_(memory.live != result, harmless_byte(memory))
            devices.synchronize_gpus()
            call()
            devices.synchronize_gpus()
            return all(torch.equal(memory.live, result) for memory, result in left.items())
        return False
