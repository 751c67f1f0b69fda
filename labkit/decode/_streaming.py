"""A clip's frames as they are made. Between two pieces, nothing of the caller's is changed."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Generator, Iterator

from torch import Tensor

from labkit.decode import _finite, _shapes
from labkit.decode._clips import Piece
from labkit.decode._engine import Engine, plain_mode
from labkit.decode._monitor import Monitor
from labkit.decode._plan import Plan
from labkit.decode._steps import Steps

Report = Callable[[int, int], None]  # frames done, and of how many


@contextlib.contextmanager
def reporting(progress: bool | Report) -> Iterator[Report]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        from tqdm.auto import tqdm  # here, since most decodes draw no bar

        with tqdm(desc="Decoding", unit="frame") as bar:

            def draw(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield draw


class ClipStream:
    """Making one plans it, so that a budget is refused at once. `widen` gives another engine."""

    def __init__(
        self,
        engine: Engine,
        steps: Steps,
        latent: Tensor,
        monitor: Monitor,
        widen: Callable[[Callable[[Engine], object]], Engine],
    ) -> None:
        self._engine, self._latent, self._monitor, self._widen = engine, latent, monitor, widen
        self._stretch, self._total = _shapes.stretch(steps), _shapes.frames(steps, latent.shape[2])
        self._steps = steps
        self._start = self._reported = 0  # in latent frames, and in frames
        self._busy_s, self._warned = 0.0, set[str]()
        self.is_with_caller = False  # an error that comes meanwhile is not the engine's
        self._plan(engine)

    @property
    def frames_given(self) -> int:
        return _shapes.frames(self._steps, self._start)

    def frames(self, report: Report) -> Generator[Tensor, None, None]:
        """The pieces, as a call of its own."""
        yield from self.pieces(report)
        self._monitor.called(self._busy_s, None)

    def pieces(self, report: Report) -> Generator[Tensor, None, None]:
        while self._start < self._latent.shape[2]:
            if not (yield from self._until_overflow(report)):
                self._monitor.events["overflow"] += 1
                self._engine.release()
                self._engine = self._widen(self._plan)
                name = self._engine.identity.precision.name
                self._warn(f"fp16 overflowed, so labkit decodes the rest of the clip in {name}")

    def _until_overflow(self, report: Report) -> Generator[Tensor, None, bool]:
        """Whether it reached the end. Out of memory, it goes on from the last piece."""
        engine, latent = self._engine, self._latent
        attempts = engine.attempts(engine.stream_fitter, latent.shape, self._plan(engine))
        while True:
            with self._working():
                attempt = next(attempts)
            with attempt as plan:
                progress = functools.partial(self._report, report)
                with contextlib.closing(
                    engine.pieces(latent, plan, self._start, progress)
                ) as pieces:
                    while self._start < latent.shape[2]:
                        with self._working():
                            ready = self._checked(next(pieces))
                        if not ready:
                            return False
                        self.is_with_caller = True
                        yield ready.pop()  # so that only the caller holds it
                        self.is_with_caller = False
                return True

    def _checked(self, piece: Piece) -> list[Tensor]:
        """The frames, or none if they overflowed. This waits for the device."""
        latent, precision = self._latent[:, :, : piece.stop], self._engine.identity.precision
        if _finite.overflowed(piece.frames, latent, precision):
            return []
        for notice in _finite.mend(piece.frames, latent, precision, None):
            self._warn(notice)
        self._start = piece.stop
        return [piece.frames]

    def _plan(self, engine: Engine) -> Plan:
        with plain_mode(engine.identity.device), engine.switched():
            return engine.stream_fitter.plan(self._latent.shape)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start_s = time.perf_counter()
        with plain_mode(self._engine.identity.device), self._engine.switched():
            yield
        self._busy_s += time.perf_counter() - start_s

    def _report(self, report: Report, latent_frames: float) -> None:
        done = int(min(latent_frames, 1) + max(0, latent_frames - 1) * self._stretch)
        self._reported = max(self._reported, done)  # a retry does not take it back
        self.is_with_caller = True
        report(self._reported, self._total)
        self.is_with_caller = False

    def _warn(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            warnings.warn(notice, RuntimeWarning, stacklevel=1)
