"""The browser with buttons that measure. Clicks only queue work; the worker does it."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable

import ipywidgets as widgets

from labkit.bench.runner import Run, table
from labkit.bench.source.reload import Reloader
from labkit.bench.suite import Suite
from labkit.errors import InputError, one_line
from labkit.results.cases import Case, case_id, label, parse, shape_hint
from labkit.suites.convolution.conv import ConvSuite
from labkit.ui import markup, worker
from labkit.ui.lab.board import Board, Entry
from labkit.ui.lab.browser import Browser
from labkit.ui.studies import solver_table
from labkit.ui.studies.miopen_input import MiopenInput

_RERUN, _PROFILE = "Rerun", "Profile"


class _Stopped(BaseException):
    """Not an Exception, which the runner would record as a variant's failure."""


class LiveBrowser(Browser):
    _ACTIONS = (_RERUN, _PROFILE)

    def __init__(self, board: Board, suite: Suite, edits: Reloader | None = None) -> None:
        self._suite, self._edits = suite, edits or Reloader(suite)
        self._waiting: deque[tuple[str, str]] = deque()  # a case's id, and an action
        self._run: Run | None = None
        self._done = 0
        self._stop = threading.Event()
        super().__init__(board)

    def _controls(self) -> list[widgets.Widget]:
        run_all = _button("Run all", lambda: self._enqueue(self._pager.matching()), "primary")
        run_all.tooltip = "Every case, or those that the filter keeps"
        self._stop_button = widgets.Button(
            description="Stop", disabled=True, layout={"width": "84px"}
        )
        self._stop_button.on_click(lambda _: self._stop.set())  # at once, ahead of the queue
        self._progress = widgets.IntProgress(layout={"width": "120px", "visibility": "hidden"})
        self._status = widgets.HTML().add_class("lk-grow")
        hint = shape_hint(self._suite._like) or "name=value"
        self._field = widgets.Text(
            placeholder=hint, continuous_update=False, layout={"width": "170px"}
        )
        # The field reports on Enter, and on losing focus, which a click on the button causes.
        self._field.observe(lambda _: worker.submit(self._add), "value")
        add = _button("Add shape", self._add)
        self._field_problem = widgets.HTML(layout={"align_self": "flex-end"})
        self._held = widgets.HTML()
        bar = [run_all, self._stop_button, self._progress, self._status, self._field, add]
        controls = [widgets.HBox(bar).add_class("lk-toolbar"), self._field_problem, self._held]
        if isinstance(self._suite, ConvSuite):
            controls.append(MiopenInput(self._add_commands).widget)
        return controls

    def _add_commands(self, content: bytes, name: str) -> int:
        """They wait to be run, since a model's lines may take long. Gives the number of shapes."""
        assert isinstance(self._suite, ConvSuite)
        cases, self._board.skipped = self._suite._pasted(content, name)
        self._skipped.value = solver_table.skipped(self._board)
        self._board.add_cases(cases)
        self._draw_page()
        self._summarize()
        return len(cases)

    def _measurer(self) -> Callable[[list[Case]], None]:
        return self._add_and_measure

    def _actions(self, key: str) -> list[widgets.Widget]:
        buttons = [
            _button(action, functools.partial(self._enqueue, [key], action))
            for action in self._ACTIONS
        ]
        for button in buttons:
            button.add_class("lk-action").layout.width = None
        return buttons

    def _add(self) -> None:
        if not self._field.value.strip():
            return
        try:
            case = parse(self._field.value, self._suite._like)
        except InputError as error:
            self._field_problem.value = markup.problem(one_line(error))
            return
        self._field.value = self._field_problem.value = ""
        self._add_and_measure([case])

    def _add_and_measure(self, cases: list[Case]) -> None:
        self._board.add_cases(cases)
        self._draw_page()
        if self._board.is_long:
            self._pager.reveal(case_id(cases[0]))
        self._enqueue(map(case_id, cases))

    def _enqueue(self, keys: Iterable[str], action: str = _RERUN) -> None:
        idle = not self._waiting
        self._waiting.extend([(key, action) for key in keys if (key, action) not in self._waiting])
        if idle and self._waiting:
            self._done = 0
            self._stop.clear()
            worker.submit(self._measure_next)

    def _measure_next(self) -> None:
        """One case a job, so that clicks made meanwhile are served between cases."""
        (key, action), total = self._waiting[0], self._done + len(self._waiting)
        entry = self._board.entries[key]
        doing = "Profiling" if action == _PROFILE else "Measuring"
        self._show_progress(f"{doing} {label(entry.case)} ({self._done + 1} of {total})", total)
        try:
            self._check_stop()
            self._run = self._run or self._begin_run()
            worker.let_browser_draw()
            self._act(self._run, entry, action)
        except _Stopped:
            self._waiting.clear()
            self._end_run()
            self._draw_row(key)  # it may have been measured for a profile
            self._summarize()
            self._show_progress(f"Stopped after {self._done} of {total}", total)
            return
        except BaseException as error:  # such as a full disk, or a variant that calls exit()
            entry.failure = one_line(error)
        self._waiting.popleft()
        self._done += 1
        if self._waiting:
            worker.submit(self._measure_next)
        self._draw_row(key)
        if not self._waiting:
            self._end_run()
            self._summarize()  # only now, since it reads every case
            self._select(key)
            self._show_progress(f"Finished {self._done} of {total}", total)
        elif self._selected == key:
            self._select(key)

    def _act(self, run: Run, entry: Entry, action: str) -> None:
        # A profile is stored with a result, which must be of the same code.
        if action == _RERUN or entry.problem or set(self._suite.variants) - set(entry.latest):
            rows = run.measure(entry.case, self._check_stop)
            self._board.add_results(self._suite._extended(table(rows)))
            entry.failure = ""
        if action == _PROFILE:
            rows = self._board.timed(entry)
            failures = run.profile(rows, self._check_stop) if rows else ["Nothing ran to profile."]
            entry.failure = " ".join(failures)

    def _begin_run(self) -> Run:
        self._suite = self._edits.latest()
        self._held.value = markup.problem(self._edits.warning)
        self._board.follow(self._suite)
        self._draw_page()
        return Run(self._suite, self._board.store)

    def _end_run(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise _Stopped

    def _show_progress(self, text: str, total: int) -> None:
        self._stop_button.disabled = not self._waiting
        self._progress.max, self._progress.value = total, self._done
        self._progress.layout.visibility = "visible"
        self._status.value = markup.muted(text)


def _button(text: str, job: Callable[[], None], style: str = "") -> widgets.Button:
    button = widgets.Button(description=text, button_style=style, layout={"width": "92px"})
    button.on_click(lambda _: worker.submit(job))
    return button
