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
    """An interactive table of a suite's results, for a Jupyter notebook.

    Make it the last line of a cell. It opens with the latest recorded results for this device, and
    measures nothing until you press a button. Each case has buttons that rerun and profile it,
    using your code as it is at that moment.

    Where nobody can click, as under papermill or in a script, the Lab is *headless*. It then
    measures every case as soon as it is created, and shows static tables and figures.

    Args:
        suite: A `Suite`, or the path of a `.py` file that assigns one to a variable.
        store: Where the results are recorded, as a `Store` or the path of its file. None means the
            default store, which `Store` describes.
        headless: True measures at once and shows static output, and False shows the buttons. None
            detects whether anybody can click.
        profile: Whether a headless Lab also profiles every case.
        quick: If True, the Lab takes only the suite's first two cases, and times them briefly.

    Example:
        >>> lab = labkit.Lab(labkit.suites.matmul(quick=True))
        >>> lab  # shows the table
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
        profile = switch("profile", profile)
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
        """Open results that were measured on a GPU and come with labkit. No GPU is needed.

        Args:
            name: A suite's run, which is "chunks", "conv", "decode", "encode", "interpolate",
                "matmul", "tiling", "tuned softmax" or "video". It may also be "scorecard" for the
                shipped optimization plan, "replays" for the allocation traces, or "model" for a
                profile of GPT-2.

        Returns:
            An object that shows itself as the last line of a notebook cell. That is a `Recorded`
            for a suite's run, a `Profile` for "model", and HTML tables for the other two.
        """
        return recorded.STUDIES.get(str(name), lambda: recorded.Recorded(name))()

    @staticmethod
    def replay(
        traces: suite_options.Traces | None = None,
        *,
        device: devices.DeviceLike = None,
        quick: bool = False,
    ) -> None:
        """Replay allocation traces through `Pool` and PyTorch's allocator, and show how they do.

        It compares the time and the reserved memory with each of the pool's options. Nothing is
        recorded.

        Args:
            traces: One trace or a list of traces. Each is the path of a minimalloc CSV or a GPGMM
                capture, or the name of a shipped trace ("mobilenetv2", "resnet50v2", "esrgan" or
                "sd-decoder"). None means all the shipped traces.
            device: The device to allocate on, such as "cpu", "cuda:1" or a `torch.device`. None
                means the current GPU if there is one, and otherwise the CPU.
            quick: If True, each trace is replayed fewer times, and the default is "mobilenetv2"
                alone.
        """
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
        """Measure each phase of an optimization plan, and show whether it met its target.

        Args:
            plan: The path of the plan's TOML file, or "decode" for the plan that comes with labkit.
            suite: The `Suite` to measure. None means the suite that the plan names.
            store: Where the results are recorded, as a `Store` or the path of its file. None means
                the default store, which `Store` describes.
            quick: If True, fewer or smaller cases are measured, and each is timed briefly.
        """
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
        """Show a photograph decoded whole, in diffusers' blended tiles, and in labkit's tiles.

        It also shows how each tiled image differs from the whole decode. Nothing is recorded.

        Args:
            checkpoint: An image VAE, as a single file, a diffusers folder or a Hugging Face Hub id.
                None means the small demo VAE that comes with labkit.
            device: The device to decode on, such as "cpu", "cuda:1" or a `torch.device`. None means
                the current GPU if there is one, and otherwise the CPU.
            quick: If True, the photograph is reduced to a third of its width and height.
        """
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
        """Show a photograph after diffusers and labkit have each encoded and decoded it.

        It gives each image's PSNR against the original, and each latent's relative error against
        fp32. Nothing is recorded.

        Args:
            checkpoint: An image VAE, as a single file, a diffusers folder or a Hugging Face Hub id.
                None means the small demo VAE that comes with labkit.
            dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or
                fp16 if the GPU lacks bf16.
            device: The device to run on, such as "cpu", "cuda:1" or a `torch.device`. None means
                the current GPU if there is one, and otherwise the CPU.
            quick: If True, the photograph is reduced to a third of its width and height.
        """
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
        """Show the speed and the image quality of each `precision` of `Decoder`.

        The quality is the PSNR and the largest error on a photograph. That needs trained weights,
        so it always comes from `checkpoint` or from the small demo VAE that comes with labkit.

        Args:
            size: The image size to time, as width and height, such as "1024x1024". None means a
                size that suits the device.
            family: The architecture to time, with random weights. It is "SD", "Qwen-Image 2.1",
                "DC-AE" or "TAESD". None means the checkpoint's, or else SD on a GPU and the demo
                VAE on a CPU.
            checkpoint: An image VAE to use for both speed and quality, as a single file, a
                diffusers folder or a Hugging Face Hub id. None times `family`.
            device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None
                means the current GPU if there is one, and otherwise the CPU.
            store: Where the results are recorded, as a `Store` or the path of its file. None means
                the default store, which `Store` describes.
            quick: If True, the default size and the photograph are small, and timing is brief.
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
        """Plot each frame's error in a video that is decoded in chunks, to reveal any flicker.

        It compares labkit, which carries the convolutions' state from one chunk to the next, with
        decoding each chunk on its own. Errors are against diffusers in fp32. Nothing is recorded.

        Args:
            size: The clip's width, height and frames, such as "416x240x49". None means a size that
                suits the device.
            chunk: The number of latent frames in each chunk.
            family: The architecture, with random weights. It is "Wan 2.1", "Wan 2.2", "Qwen-Image",
                "LTX-Video", "LTX-2" or "HunyuanVideo 1.5". None means the checkpoint's, or else Wan
                2.1.
            checkpoint: A video VAE with your own weights, as a single file, a diffusers folder or a
                Hugging Face Hub id. None means random weights.
            device: The device to decode on, such as "cpu", "cuda:1" or a `torch.device`. None means
                the current GPU if there is one, and otherwise the CPU.
            quick: If True, the default size is tiny.
        """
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
        """Plot the recorded times of every case in a store, and mark where they changed.

        Args:
            store: A `Store`, or the path of its file. None means the default store, which `Store`
                describes.
            suite: The name of one suite. None means all suites.
            device: A device's name or a part of it, such as "H100". None means all devices.
            by: What the horizontal axis shows, "time" or "commit".
            quick: If True, headless output has at most two plots.
        """
        history = History(as_store(store), suite, device=device)
        history_view.show(history, by, cell_output.is_headless(None), quick=switch("quick", quick))

    def history(self, *, by: str = "time") -> None:
        """Plot this suite's recorded times on every device, and mark where they changed.

        Args:
            by: What the horizontal axis shows, "time" or "commit".
        """
        history = History(self._board.store, self._suite.name)
        history_view.show(history, by, self._headless, quick=False)

    def time_against_memory(self) -> None:
        """Plot each variant's time against its peak memory, with one plot for each case.

        If the Lab has no results yet, it first measures and records every case.
        """
        board = self._board
        with cell_output.working("Measuring every case"):
            if not any(map(board.timed, board.entries.values())):
                board.add_results(self._suite.run(store=board.store))
                if self._live is not None:
                    self._live.refresh()
        for entry in filter(board.timed, board.entries.values()):
            display(plotting.bundle(charts.time_against_memory(board, entry)), raw=True)

    def steadiness(self, reruns: int = 5) -> None:
        """Time the baseline repeatedly, and show how well the times agree.

        Each case is timed both with and without holding the clock steady. On a GPU with Triton, it
        is also timed with Triton's `do_bench`. Nothing is recorded.

        Args:
            reruns: How many times to measure each case with each method. It must be at least 2.
        """
        if not self._headless:
            worker.let_browser_draw()
        cell_output.steadiness(steadiness.rerun(self._suite, reruns), recorded=False)

    def workspace_query(self) -> None:
        """Show how long it takes to ask how much temporary memory a convolution needs.

        The query is timed with and without skipping the algorithms that never need any, and is
        compared with the time of a whole convolution call.

        Raises:
            ValueError: If the Lab's suite is not `labkit.suites.conv`.
        """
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

    def __repr__(self) -> str:
        return f"<labkit.Lab of {self._suite.name!r}>"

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
