"""A clip's results as they are made. Between two pieces, nothing of the caller's is changed."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch import Tensor

from labkit.vae.direction import Direction
from labkit.vae.graph.network import INPUT
from labkit.vae.plan.planner import Plan
from labkit.vae.plan.regions import leads
from labkit.vae.run import finite
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.clips import Piece
from labkit.vae.run.engine import Engine, plain_mode
from labkit.vae.run.monitor import Monitor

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
    ) -> None:
        self._engine, self._source, self._monitor = engine, source, monitor
        self._graph, self._words, self._widen = engine.graph, words, widen
        self._stretch = max(self._graph.stretches.values())
        self._lead = leads(self._graph)[0] + 1  # two stages each round theirs up
        self._start = self._reported = 0  # in latent frames, and in frames
        self._busy_s, self._warned, self._notify = 0.0, set[str](), notify
        self._is_with_caller = False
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
        self, report: Report, wrap: Callable[[Tensor], Any] = lambda piece: piece
    ) -> Generator[Any, None, None]:
        while not (yield from self._until_overflow(report, wrap)):
            self._monitor.events["overflow"] += 1
            self._engine.release()
            self._engine = self._widen(self._plan)
            name, verb = self._engine.identity.precision.name, self._words.method
            self._warn(f"fp16 overflowed, so labkit {verb}s the rest of the clip in {name}")

    def rest(self) -> tuple[int, Tensor]:
        """An input for all that is left, and the frames of its result that were given already."""
        first, x = self._source.rest(self._graph)
        return self._graph.frames(self._graph.output, self._start - first), x

    def report_all(self, report: Report) -> None:
        self._report(report, self._source.latent_frames(self._graph, 2**62))

    def _until_overflow(
        self, report: Report, wrap: Callable[[Tensor], Any]
    ) -> Generator[Any, None, bool]:
        """Whether it reached the end. Out of memory, it goes on from the last piece."""
        engine, source = self._engine, self._source
        attempts = engine.attempts(engine.stream_fitter, source.size, self._plan(engine))
        progress = functools.partial(self._report, report)
        while True:
            with self._working():
                attempt = next(attempts)
            with (
                attempt as plan,
                contextlib.closing(engine.pieces(source, plan, self._start, progress)) as pieces,
            ):
                # Reading comes first, so that the caller's code runs in the caller's own modes.
                while self._read_ahead(plan):
                    with self._working():
                        ready = self._checked(next(pieces))
                    if not ready:
                        return False
                    self._is_with_caller = True
                    yield wrap(ready.pop())  # so that only the caller holds it
                    self._is_with_caller = False
                return True

    def _read_ahead(self, plan: Plan) -> bool:
        """Whether there is another segment."""
        assert plan.chunks is not None and plan.chunks.segment is not None
        self._source.forget(self._graph, self._start - self._lead)
        return (
            self._source.latent_frames(self._graph, self._start + plan.chunks.segment) > self._start
        )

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

    def _report(self, report: Report, latent_frames: float) -> None:
        self._reported = max(self._reported, self._frames(latent_frames))  # even after a retry
        total = self._graph.latent_frames(self._source.size[2])
        self._is_with_caller = True
        report(self._reported, self._frames(total) if self._source.is_whole else None)
        self._is_with_caller = False

    def _frames(self, latent_frames: float) -> int:
        return int(min(latent_frames, 1) + max(0, latent_frames - 1) * self._stretch)

    def _warn(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            self._notify(notice, RuntimeWarning)
