"""A clip's results as they are made. Between two pieces, nothing of the caller's is changed."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.notices import LabkitRuntimeWarning
from labkit.vae.direction import Direction
from labkit.vae.graph.network import INPUT
from labkit.vae.plan.planner import Plan
from labkit.vae.plan.regions import FROM_THE_START, leads
from labkit.vae.run import finite, side_stream
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.clips import Piece
from labkit.vae.run.engine import Engine, plain_mode
from labkit.vae.run.monitor import Monitor
from labkit.vae.run.side_stream import Mark

Report = Callable[[int, Any], None]  # the clip's frames that are done, and of how many if known


@contextlib.contextmanager
def reporting(progress: bool | Report, words: Direction) -> Iterator[Report]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        from tqdm.auto import tqdm  # here, since most calls draw no bar

        with tqdm(desc=words.bar_title, unit="frame") as bar:

            def draw(done: int, total: int | None) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield draw


class ClipStream:
    """Making one plans it, so that a budget is refused at once. `widen` gives another engine."""

    def __init__(
        self,
        engine: Engine,
        source: ClipSource,
        monitor: Monitor,
        words: Direction,
        widen: Callable[[Callable[[Engine], object]], Engine],
        notify: Callable[[str, type[Warning]], None],
        has_budget: bool,
    ) -> None:
        self._engine, self._source, self._monitor = engine, source, monitor
        self._graph, self._words, self._widen = engine.graph, words, widen
        self._stretch = max(self._graph.stretches.values())
        # Two stages each round theirs up. For a history, the whole clip would have to be kept.
        self._lead = leads(self._graph)[0] % FROM_THE_START + 1
        self._start = self._reported = 0  # a position, and frames
        self._busy_s, self._warned, self._notify = 0.0, set[str](), notify
        self._is_with_caller, self._has_budget = False, has_budget
        self._plan(engine)

    @property
    def is_with_caller(self) -> bool:
        """An error that comes meanwhile is not the engine's."""
        return self._is_with_caller or self._source.error is not None

    def results(self, report: Report, wrap: Callable[[Tensor], Any]) -> Generator[Any, None, None]:
        """The pieces, as a call of its own."""
        yield from self.pieces(report, wrap)
        self._monitor.called(self._busy_s, None)

    def pieces(
        self,
        report: Report,
        wrap: Callable[[Tensor], Any] = lambda piece: piece,
        confirm: Callable[[], object] = lambda: None,
    ) -> Generator[Any, None, None]:
        """`confirm` is called once the device has work, and before a piece is looked at."""
        while not (yield from self._until_overflow(report, wrap, confirm)):
            self._monitor.events["overflow"] += 1
            self._engine.release()
            narrow, self._engine = self._engine.identity.precision, self._widen(self._plan)
            wider, verb = self._engine.identity.precision, self._words.method
            if finite.is_news(narrow, wider):
                self._warn(
                    f"fp16 overflowed, so labkit {verb}s the rest of the clip in {wider.name}"
                )

    def rest(self) -> tuple[int, Tensor]:
        """An input for all that is left, and the frames of its result that were given already."""
        first, x = self._source.rest(self._graph)
        return self._graph.frames_done(
            self._start - first, self._graph.latent_frames(x.shape[2])
        ), x

    def report_all(self, report: Report) -> None:
        self._report(report, self._source.positions(self._graph, 2**62))

    def _until_overflow(
        self, report: Report, wrap: Callable[[Tensor], Any], confirm: Callable[[], object]
    ) -> Generator[Any, None, bool]:
        """Whether it reached the end. Out of memory, it goes on from the last piece handed over."""
        engine, source = self._engine, self._source
        attempts = engine.attempts(engine.stream_fitter, source.size, self._plan(engine))
        progress = functools.partial(self._report, report)
        while True:
            with self._working():
                attempt = next(attempts)
            with (
                attempt as plan,
                contextlib.closing(engine.pieces(source, plan, self._start, progress)) as pieces,
                _Launched(engine.identity.device) as launched,
            ):
                while self._launch(plan, pieces, launched):
                    confirm()
                    with self._working(), launched.oldest() as piece:
                        ready = self._checked(piece)
                    del piece
                    if not ready:
                        return False
                    self._is_with_caller = True
                    yield wrap(ready.pop())  # so that only the caller holds it
                    self._is_with_caller = False
                return True

    def _launch(self, plan: Plan, pieces: Iterator[Piece], launched: "_Launched") -> bool:
        """Gives the device as many segments as it may hold. Whether there is any to check."""
        assert plan.chunks is not None
        source, graph = self._source, self._graph
        source.forget(graph, self._start - self._lead)
        while len(launched) < 1 + self._runs_ahead(plan):
            start = launched.stop or self._start
            # Reading comes first, so that the caller's code runs in the caller's own modes.
            if source.positions(graph, start + (plan.chunks.segment or 1)) <= start:
                break
            with self._working():
                launched.add(pieces)
        return bool(launched)

    def _runs_ahead(self, plan: Plan) -> bool:
        """Whether the next piece is launched before this one is checked, so that a GPU never idles.

        No budget counts that second piece, a tiled plan's is long, and frames that are still to be
        read might be slow to come.
        """
        device = self._engine.identity.device
        is_roomy = not self._has_budget and plan.tile is None
        return is_roomy and self._source.is_whole and side_stream.queues(device)

    def _checked(self, piece: Piece) -> list[Tensor]:
        """The frames, or none if they overflowed. This waits for the device."""
        parts = self._source.held(self._graph.frames(INPUT, piece.stop))
        precision = self._engine.identity.precision
        if finite.overflowed(piece.frames, parts, precision):
            return []
        for notice in finite.mend(piece.frames, parts, precision, self._words, None):
            self._warn(notice)
        self._start = piece.stop
        return [piece.frames]

    def _plan(self, engine: Engine) -> Plan:
        with plain_mode(engine.identity.device), engine.switched():
            return engine.stream_fitter.plan(self._source.size)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start_s = time.perf_counter()
        with plain_mode(self._engine.identity.device), self._engine.switched():
            yield
        self._busy_s += time.perf_counter() - start_s

    def _report(self, report: Report, position: float) -> None:
        total = self._graph.latent_frames(self._source.size[2])
        done = self._frames(position * total / (total + self._graph.lag))
        self._reported = max(self._reported, done)  # even after a retry
        self._is_with_caller = True
        report(self._reported, self._frames(total) if self._source.is_whole else None)
        self._is_with_caller = False

    def _frames(self, latent_frames: float) -> int:
        return int(min(latent_frames, 1) + max(0, latent_frames - 1) * self._stretch)

    def _warn(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            self._notify(notice, LabkitRuntimeWarning)


class _Launched:
    """The pieces that the device has been given, and that nobody has looked at yet."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._queue = device, collections.deque[tuple[Piece, Mark]]()
        self._last: Mark | None = None
        self.stop = 0  # the position after the last

    def __len__(self) -> int:
        return len(self._queue)

    def __enter__(self) -> "_Launched":
        return self

    def __exit__(self, *error: object) -> None:
        self._queue.clear()
        if self._last is not None:
            self._last.wait()  # before its memory goes to work on some other stream

    def add(self, pieces: Iterator[Piece]) -> None:
        if self._last is not None:
            self._last.precede()  # the caller may have changed streams since
        piece = next(pieces)
        self._last, self.stop = Mark(self._device), piece.stop
        self._queue.append((piece, self._last))

    @contextlib.contextmanager
    def oldest(self) -> Iterator[Piece]:
        """Work in here does not wait for the later pieces."""
        piece, mark = self._queue.popleft()
        with mark.beside() if self._queue else contextlib.nullcontext():
            mark.precede()
            yield piece
