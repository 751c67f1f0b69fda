"""Replay a function of one tensor as a CUDA graph, for the shapes that come back."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from labkit.errors import one_line
from labkit.vae.run.graphs.capture import capture, library_settings

_Setting = TypeVar("_Setting")

_MAX_SHAPES = 8
# A program that never repeats a shape pays for captures in only so many calls.
_HOPEFUL_CALLS = _MAX_SHAPES // 2


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor

    def replay(self, x: Tensor) -> None:
        self.input.copy_(x)
        self.graph.replay()


@dataclass
class _Seen:
    """A shape that has run, with what it takes to capture it. Not its input, nor its function."""

    setting: Any
    like: Tensor  # on the meta device
    libraries: Hashable
    # Libraries make their handles and plans by thread, which a capture cannot do.
    thread: threading.Thread
    captured: _Captured | None = None
    came_back: bool = False


class Graphs:
    """The graphs share their working memory, so a result lasts only until the next call."""

    def __init__(self, max_shapes: int = _MAX_SHAPES) -> None:
        self._max_shapes = max_shapes
        self._recent: OrderedDict[Hashable, _Seen] = OrderedDict()
        self._started: _Captured | None = None
        self._refused: set[Hashable] = set()
        self.error: str | None = None  # of the last capture that failed

    def clear(self) -> None:
        self._recent.clear()

    def drop_captures(self) -> None:
        """Their shapes still count as seen, and can be captured again."""
        for seen in self._recent.values():
            seen.captured = None

    def start(self, x: Tensor) -> None:
        """Replay the last graph now, if it takes `x`. If the next call asks for that, it is done.

        Call `forget_start` before `x` changes.
        """
        last = next((seen.captured for seen in reversed(self._recent.values())), None)
        if last is not None and last.input.shape == x.shape:
            last.replay(x)
            self._started = last

    def forget_start(self) -> None:
        self._started = None

    def __call__(
        self,
        fn: Callable[[_Setting, Tensor], Tensor],
        setting: _Setting,
        name: Hashable,
        x: Tensor,
        *,
        misses: float,
    ) -> tuple[Tensor, bool]:
        """`fn(setting, x)`, and whether it was replayed. Settings of one `name` do the same.

        Every call has the same `fn`. `misses` counts the latest calls in a row that were not
        replayed. While those are few, a shape is captured in its first call. After that, shapes
        do not seem to come back, and each waits until it does.
        """
        libraries, thread = library_settings(), threading.current_thread()
        key, started = (name, x.shape, libraries), self._started
        self.forget_start()
        if (seen := self._recent.get(key)) is not None:
            self._recent.move_to_end(key)
            seen.came_back = True
            if seen.captured is not None:
                if seen.captured is not started:
                    seen.captured.replay(x)
                return seen.captured.output, True
        elif len(self._recent) == self._max_shapes:
            self._recent.popitem(last=False)
        # This run compiles kernels and loads libraries, which a capture cannot hold.
        result = fn(setting, x)
        like = torch.empty_like(x, device="meta")
        self._recent[key] = _Seen(setting, like, libraries, thread, came_back=seen is not None)
        for each in self._to_capture(misses):
            self._try_capture(fn, each, x.device)
        return result, False

    def _to_capture(self, misses: float) -> list[Hashable]:
        """After a miss. It also drops the captures that were made for nothing."""
        key, last = next(reversed(self._recent.items()))
        if misses >= _HOPEFUL_CALLS:
            for seen in self._recent.values():
                if not seen.came_back:
                    seen.captured = None
            return [key] if last.came_back else []
        # The shapes just before this one have lost their captures, if it needed a larger block.
        return [
            each
            for each, seen in itertools.islice(reversed(self._recent.items()), _HOPEFUL_CALLS)
            if seen.captured is None
            and (seen.thread, seen.libraries) == (last.thread, last.libraries)
        ]

    def _try_capture(
        self, fn: Callable[[Any, Tensor], Tensor], key: Hashable, device: torch.device
    ) -> None:
        if key in self._refused:
            return
        seen = self._recent[key]
        try:
            static = torch.empty_like(seen.like, device=device)
            seen.captured = self._capture(functools.partial(fn, seen.setting), static)
        except Exception as error:  # each try would cost another run
            self._refused.add(key)
            self.error = one_line(error)

    def _capture(self, fn: Callable[[Tensor], Tensor], static: Tensor) -> _Captured:
        # A graph's memory is its own, so what the run before it has cached would come on top.
        torch.cuda.synchronize(static.device)
        torch.cuda.empty_cache()
        others = (seen.captured.graph for seen in self._recent.values() if seen.captured)
        graph, output = capture(functools.partial(fn, static), static.device, others)
        return _Captured(graph, static, output)
