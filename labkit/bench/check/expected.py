"""What the reference gives, and what more calls to it can tell about a difference."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch

from labkit.bench.check import fresh_data
from labkit.bench.check.arguments import Arguments
from labkit.bench.check.judge import Noise, ReferenceTraits, judge, noise_of
from labkit.bench.check.outputs import CallResult
from labkit.errors import FAILURES


class Expected:
    """Make it right after the reference's call. `again` calls that on the same arguments."""

    def __init__(
        self, result: CallResult, arguments: Arguments, again: Callable[[], CallResult]
    ) -> None:
        self.result, self._arguments, self._again = result, arguments, again
        state = arguments.state
        changed = set(state.changed_memories())
        self._unchanged = [memory for memory in state.memories.values() if memory not in changed]
        self.traits = ReferenceTraits(functools.cache(self._noise), functools.cache(self._reads))

    def _noise(self) -> Mapping[str, Noise]:
        rounded = fresh_data.nudged_by_one_rounding(self._unchanged)
        with contextlib.suppress(*FAILURES):
            if not judge(self._again(), self.result, None).wrong:  # or it is random, and no noise
                with self._arguments.loaded(rounded):
                    return noise_of(self._again(), self.result)
        return {}

    def _reads(self, name: str) -> bool:
        state = self._arguments.state
        tensor = state.leaves[name].tensor
        if tensor is None or (memory := state.memory_of(tensor)) is None:
            return True
        for byte in {0, fresh_data.harmless_byte(memory)}:  # it may have held either already
            filled = {memory: torch.full_like(memory.wanted, byte)}
            try:
                with self._arguments.loaded(filled):
                    if judge(self._again(), self.result, None).wrong:
                        return True
            except FAILURES:
                return True
        return False
