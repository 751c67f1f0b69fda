"""`labkit.Lab`: a suite in a notebook, live or headless."""

import itertools
import os
from pathlib import Path

from IPython.display import HTML, display

from labkit import _device, _text
from labkit._errors import InputError, switch
from labkit.bench import _reproduce, _steadiness
from labkit.bench._edits import Edits
from labkit.bench._replay import Replay
from labkit.bench._suite import Suite
from labkit.results._history import History
from labkit.results._store import StoreLike, as_store
from labkit.suites import _conv_query, _find, _flicker, _options, _precisions
from labkit.suites._conv import ConvSuite
from labkit.suites._peers import Checkpoint
from labkit.suites._photograph import Photograph
from labkit.timing._timer import QUIET
from labkit.ui import (
    _figures,
    _history,
    _pictures,
    _plot,
    _query,
    _recorded,
    _replay,
    _scorecard,
    _show,
    _worker,
)
from labkit.ui._board import Board
from labkit.ui._live import Live
from labkit.ui._overviews import Overviews


class Lab(Overviews):
    """A table of a suite's results, with a button to rerun each case.

    `suite` may be the path of a .py file that makes one. A rerun measures the code as it is then.
    `quick` takes its first two cases, and times them briefly.

    It opens on the latest results that `store` holds for this device. Where nobody can click, as
    under papermill, it measures every case at once, and shows static tables and figures instead.
    `headless` overrides that choice. There it also profiles every case, unless `profile` is False.
    """

    def __init__(
        self,
        suite: Suite | _text.PathLike,
        *,
        store: StoreLike = None,
        headless: bool | None = None,
        profile: bool = True,
        quick: bool = False,
    ) -> None:
        if isinstance(suite, str | os.PathLike) and Path(suite).suffix.lower() == ".py":
            suite = _find.find(str(_text.as_path(suite)), quick=False)
        if not isinstance(suite, Suite):
            kind = type(suite).__name__
            raise InputError(f"Lab takes a labkit.Suite or the path of a .py file, not {kind}")
        adapt = _find.quickened if switch("quick", quick) else lambda suite: suite
        self._edits, suite = Edits(suite, adapt), adapt(suite)
        self._suite, self._headless, store = suite, _show.is_headless(headless), as_store(store)
        self._board = Board(store, list(suite.variants), suite.baseline, suite._note)
        self._board.command = lambda cases: _reproduce.command(suite, cases, store)
        self._board.add_cases(suite.cases)
        if isinstance(suite, ConvSuite):
            self._board.contest, self._board.skipped = True, suite._skipped
        recent = store._recent(suite.name, _device.name(suite._device), suite.baseline)
        self._board.add_results(suite._extended(recent[recent["case"].isin(self._board.entries)]))
        self._board.follow(suite)
        self._live: Live | None = None
        # Here, not when it is shown: IPython would swallow an error there, and the cell would pass.
        if self._headless:
            self._board.add_results(suite.run(store=store, profile=profile))

    @staticmethod
    def recorded(name: str) -> _recorded.Recorded | HTML:
        """A shipped suite's run on a GPU, or the "scorecard" or "replays", to browse anywhere."""
        studies = {"scorecard": _recorded.scorecard, "replays": _recorded.replays}
        return studies[str(name)]() if str(name) in studies else _recorded.Recorded(name)

    @staticmethod
    def replay(
        traces: _options.Traces | None = None,
        *,
        device: _device.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Show allocation traces against the pool's policies: by default, the shipped ones."""
        quick = switch("quick", quick)
        names = _options.trace_names(traces, quick=quick)
        # All the timing first, since both profiling and drawing would disturb it.
        replays = []
        with QUIET:
            for number, name in enumerate(names, 1):
                with _show.working(f"Replaying {name} ({number} of {len(names)})"):
                    replays.append(Replay(name, device, quick=quick))
            shown = [_replay.outputs(replay, opened=replay is replays[0]) for replay in replays]
            for output in itertools.chain(*shown):
                display(output, raw=True)

    @staticmethod
    def scorecard(
        plan: _text.PathLike = "decode",
        *,
        suite: Suite | None = None,
        store: StoreLike = None,
        quick: bool = False,
    ) -> None:
        """Measure an optimization plan, a shipped one or a TOML file, and judge its targets."""
        if suite is not None and not isinstance(suite, Suite):
            raise InputError(f"suite is a labkit.Suite, not {type(suite).__name__}")
        card = _find.scorecard(plan, suite, quick=switch("quick", quick))
        with _show.working("Measuring each phase and each technique"):
            table = card.run(store)
        display(HTML(_scorecard.tables(table)))

    @staticmethod
    def tiles(
        *,
        checkpoint: Checkpoint = None,
        device: _device.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Show a photograph decoded whole, in blended tiles and in labkit's, and what differs."""
        where, quick = _device.resolve(device), switch("quick", quick)
        with _show.working("Decoding the photograph"):
            html = _pictures.tiles(Photograph(checkpoint, where, quick=quick))
        display(HTML(html))

    @staticmethod
    def precisions(
        *,
        size: str | None = None,
        checkpoint: Checkpoint = None,
        device: _device.DeviceLike = None,
        store: StoreLike = None,
        quick: bool = False,
    ) -> None:
        """Show each precision's speed, and its PSNR and largest error on a photograph."""
        where, quick = _device.resolve(device), switch("quick", quick)
        with _show.working("Measuring each precision"):
            study = _precisions.study(size, checkpoint, where, store, quick)
        weights = "the demo VAE" if checkpoint is None else "the same weights"
        display(HTML(_pictures.precisions(study, weights)))

    @staticmethod
    def flicker(
        *,
        size: str | None = None,
        chunk: int = 4,
        family: str = "Wan 2.1",
        checkpoint: Checkpoint = None,
        device: _device.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Plot each frame's error in a clip that is decoded in chunks of so many latent frames."""
        where, quick = _device.resolve(device), switch("quick", quick)
        with _show.working("Decoding the clip"):
            study = _flicker.study(size, chunk, family, checkpoint, where, quick)
        display(_plot.bundle(_figures.frame_errors(*study)), raw=True)

    @staticmethod
    def history_of(
        store: StoreLike = None,
        *,
        suite: str | None = None,
        device: str | None = None,
        by: str = "time",
        quick: bool = False,
    ) -> None:
        """Show every case in a store by "time" or by "commit", and where it stepped."""
        history = History(as_store(store), suite, device=device)
        _history.show(history, by, _show.is_headless(None), quick=switch("quick", quick))

    def history(self, *, by: str = "time") -> None:
        """As `history_of`, for this suite on every device."""
        history = History(self._board.store, self._suite.name)
        _history.show(history, by, self._headless, quick=False)

    def time_against_memory(self) -> None:
        """Plot each variant's time against its peak memory. With no results yet, it measures."""
        board = self._board
        with _show.working("Measuring every case"):
            if not any(map(board.timed, board.entries.values())):
                board.add_results(self._suite.run(store=board.store))
                if self._live is not None:
                    self._live.refresh()
        for entry in filter(board.timed, board.entries.values()):
            display(_plot.bundle(_figures.time_against_memory(board, entry)), raw=True)

    def steadiness(self, reruns: int = 5) -> None:
        """Show how well reruns of the baseline agree, with and without stabilization."""
        if not self._headless:
            _worker.let_browser_draw()
        _show.steadiness(_steadiness.rerun(self._suite, reruns), recorded=False)

    def workspace_query(self) -> None:
        """For the conv suite: show what the query's skip saves, in itself and of a whole call."""
        suite = self._suite
        if not isinstance(suite, ConvSuite):
            raise InputError(f"only labkit.suites.conv has a workspace query, not {suite.name!r}")
        if not self._headless:
            _worker.let_browser_draw()
        with QUIET:
            table = _conv_query.study(suite.cases, suite._device, suite._settings.max_time_s)
            display(HTML(_query.table(table, _device.name(suite._device))))

    def _is_live(self) -> bool:
        return not self._headless

    def _ipython_display_(self) -> None:
        with QUIET:
            if self._headless:
                _show.static(self._board)
            else:
                self._live = self._live or Live(self._board, self._suite, self._edits)
                display(self._live.widget)
