"""`labkit.Lab`: a suite in a notebook, live or headless."""

import itertools
import os
from pathlib import Path

from IPython.display import HTML, display

from labkit import devices, text_files
from labkit.bench import reproduce
from labkit.bench.source.reload import Reloader
from labkit.bench.studies import steadiness
from labkit.bench.studies.replay import Replay
from labkit.bench.suite import Suite
from labkit.errors import InputError, switch
from labkit.profiles.profile import Profile
from labkit.results.history.series import History
from labkit.results.store.store import StoreLike, as_store
from labkit.suites import lookup, suite_options
from labkit.suites.convolution import workspace_query
from labkit.suites.convolution.conv import ConvSuite
from labkit.suites.vae import flicker, precisions
from labkit.suites.vae.image_models import Checkpoint
from labkit.suites.vae.photograph import Photograph, round_trips
from labkit.timing.timer import QUIET
from labkit.ui import cell_output, markup, worker
from labkit.ui.figures import charts, plotting
from labkit.ui.lab import new_cases, recorded
from labkit.ui.lab.board import Board
from labkit.ui.lab.live import LiveBrowser
from labkit.ui.lab.overviews import Overviews
from labkit.ui.studies import history_view, pictures, query_table, replay_view, scorecard_view


class Lab(Overviews):
    """A table of a suite's results, with a button to rerun each case.

    `suite` may be the path of a .py file that makes one. A rerun measures the code as it is then.
    `quick` takes its first two cases, and times them briefly.

    It opens on the latest results that `store` holds for this device, and on the shapes that were
    added to it. Where nobody can click, as under papermill, it measures the suite's cases at once,
    and shows static tables and figures instead. `headless` overrides that choice. There it also
    profiles every case, unless `profile` is False.
    """

    def __init__(
        self,
        suite: Suite | text_files.PathLike,
        *,
        store: StoreLike = None,
        headless: bool | None = None,
        profile: bool = True,
        quick: bool = False,
    ) -> None:
        if isinstance(suite, str | os.PathLike) and Path(suite).suffix.lower() == ".py":
            suite = lookup.find(str(text_files.as_path(suite)), quick=False)
        if not isinstance(suite, Suite):
            kind = type(suite).__name__
            raise InputError(f"Lab takes a labkit.Suite or the path of a .py file, not {kind}")
        adapt = lookup.quickened if switch("quick", quick) else lambda suite: suite
        self._edits, suite = Reloader(suite, adapt), adapt(suite)
        self._suite, self._headless, store = (
            suite,
            cell_output.is_headless(headless),
            as_store(store),
        )
        self._board = Board(store, list(suite.variants), suite.baseline, suite._note)
        self._board.command = lambda cases: reproduce.command(suite, cases, store)
        self._board.add_cases(suite.cases)
        if isinstance(suite, ConvSuite):
            self._board.is_solver_table, self._board.skipped = True, suite._skipped
        if not self._headless:  # a report is of the suite's own cases
            self._board.add_cases(new_cases.remembered(suite, store), by_user=True)
        self._board.load_results(suite, self._board.entries)
        self._board.follow(suite)
        self._live: LiveBrowser | None = None
        # Here, not when it is shown: IPython would swallow an error there, and the cell would pass.
        if self._headless:
            self._board.add_results(suite.run(store=store, profile=profile))

    @staticmethod
    def recorded(name: str) -> recorded.Recorded | HTML | Profile:
        """A suite's run on a GPU, or the "scorecard", the "replays" or a "model"'s profile."""
        return recorded.STUDIES.get(str(name), lambda: recorded.Recorded(name))()

    @staticmethod
    def replay(
        traces: suite_options.Traces | None = None,
        *,
        device: devices.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Show allocation traces against the pool's policies: by default, the shipped ones."""
        quick = switch("quick", quick)
        names = suite_options.trace_names(traces, quick=quick)
        # All the timing first, since both profiling and drawing would disturb it.
        replays = []
        with QUIET:
            for number, name in enumerate(names, 1):
                with cell_output.working(f"Replaying {name} ({number} of {len(names)})"):
                    replays.append(Replay(name, device, quick=quick))
            shown = [replay_view.outputs(replay, opened=replay is replays[0]) for replay in replays]
            for output in itertools.chain(*shown):
                display(output, raw=True)

    @staticmethod
    def scorecard(
        plan: text_files.PathLike = "decode",
        *,
        suite: Suite | None = None,
        store: StoreLike = None,
        quick: bool = False,
    ) -> None:
        """Measure an optimization plan, a shipped one or a TOML file, and judge its targets."""
        if suite is not None and not isinstance(suite, Suite):
            raise InputError(f"suite is a labkit.Suite, not {type(suite).__name__}")
        card = lookup.scorecard(plan, suite, quick=switch("quick", quick))
        with cell_output.working("Measuring each phase and each technique"):
            table = card.run(store)
        display(HTML(scorecard_view.tables(table)))

    @staticmethod
    def tiles(
        *,
        checkpoint: Checkpoint = None,
        device: devices.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Show a photograph decoded whole, in blended tiles and in labkit's, and what differs."""
        where, quick = devices.resolve(device), switch("quick", quick)
        with cell_output.working("Decoding the photograph"):
            html = pictures.tiles(Photograph(checkpoint, where, quick=quick))
        display(HTML(html))

    @staticmethod
    def round_trip(
        *,
        checkpoint: Checkpoint = None,
        dtype: str | None = None,
        device: devices.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Show a photograph encoded and decoded by diffusers and by labkit, and what differs."""
        where, quick = devices.resolve(device), switch("quick", quick)
        dtype = suite_options.dtype_name(dtype, where)
        with cell_output.working("Encoding and decoding the photograph"):
            study = round_trips(checkpoint, suite_options.torch_dtype(dtype), where, quick=quick)
        weights = "the demo VAE" if checkpoint is None else os.fspath(checkpoint)
        display(HTML(pictures.round_trip(*study, weights, dtype)))

    @staticmethod
    def precisions(
        *,
        size: str | None = None,
        family: str | None = None,
        checkpoint: Checkpoint = None,
        device: devices.DeviceLike = None,
        store: StoreLike = None,
        quick: bool = False,
    ) -> None:
        """Show each precision's speed, and its PSNR and largest error on a photograph.

        A seeded `family` gives only the speed, since quality takes trained weights.
        """
        where, quick = devices.resolve(device), switch("quick", quick)
        with cell_output.working("Measuring each precision"):
            study = precisions.study(size, checkpoint, where, store, quick, family)
        weights = "the demo VAE" if checkpoint is None else "the same weights"
        display(HTML(pictures.precisions(study, weights)))

    @staticmethod
    def flicker(
        *,
        size: str | None = None,
        chunk: int = 4,
        family: str | None = None,
        checkpoint: Checkpoint = None,
        device: devices.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Plot each frame's error in a clip that is decoded in chunks of so many latent frames."""
        where, quick = devices.resolve(device), switch("quick", quick)
        with cell_output.working("Decoding the clip"):
            study = flicker.study(size, chunk, family, checkpoint, where, quick)
        display(HTML(markup.style()))  # a figure needs it too
        display(plotting.bundle(charts.frame_errors(*study)), raw=True)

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
        history_view.show(history, by, cell_output.is_headless(None), quick=switch("quick", quick))

    def history(self, *, by: str = "time") -> None:
        """As `history_of`, for this suite on every device."""
        history = History(self._board.store, self._suite.name)
        history_view.show(history, by, self._headless, quick=False)

    def time_against_memory(self) -> None:
        """Plot each variant's time against its peak memory. With no results yet, it measures."""
        board = self._board
        with cell_output.working("Measuring every case"):
            if not any(map(board.timed, board.entries.values())):
                board.add_results(self._suite.run(store=board.store))
                if self._live is not None:
                    self._live.refresh()
        for entry in filter(board.timed, board.entries.values()):
            display(plotting.bundle(charts.time_against_memory(board, entry)), raw=True)

    def steadiness(self, reruns: int = 5) -> None:
        """Show how well reruns of the baseline agree, with and without stabilization."""
        if not self._headless:
            worker.let_browser_draw()
        cell_output.steadiness(steadiness.rerun(self._suite, reruns), recorded=False)

    def workspace_query(self) -> None:
        """For the conv suite: show what the query's skip saves, in itself and of a whole call."""
        suite = self._suite
        if not isinstance(suite, ConvSuite):
            raise InputError(f"only labkit.suites.conv has a workspace query, not {suite.name!r}")
        if not self._headless:
            worker.let_browser_draw()
        with QUIET:
            table = workspace_query.study(suite.cases, suite._device, suite._settings.max_time_s)
            display(HTML(query_table.table(table, devices.name(suite._device))))

    def _is_live(self) -> bool:
        return not self._headless

    def _ipython_display_(self) -> None:
        with QUIET:
            if self._headless:
                cell_output.static(self._board)
            else:
                display(self._browser().widget)
                self._show_unasked()

    def _browser(self) -> LiveBrowser:
        self._live = self._live or LiveBrowser(self._board, self._suite, self._edits)
        return self._live
