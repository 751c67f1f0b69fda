"""The browser with buttons that measure. Clicks only queue work; the worker does it."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import ipywidgets as widgets
from IPython import get_ipython

from labkit.bench.runner import Run, table
from labkit.bench.source.reload import Reloader
from labkit.bench.suite import Suite
from labkit.errors import InputError, one_line
from labkit.results.cases import Case, case_id, label, shape_hint
from labkit.results.formatting import plural
from labkit.suites.convolution.conv import ConvSuite
from labkit.ui import controls, markup, worker
from labkit.ui.lab import new_cases
from labkit.ui.lab.board import Board, Entry
from labkit.ui.lab.browser import Browser
from labkit.ui.lab.progress import Progress, Stopped
from labkit.ui.lab.summary import fill, verdict
from labkit.ui.studies import solver_table
from labkit.ui.studies.miopen_input import MiopenInput

_RERUN, _PROFILE = "Rerun", "Profile"


class _Task(NamedTuple):
    """A case that is not on the board yet gets its row once a variant has run on it."""

    key: str
    action: str
    case: Case


class LiveBrowser(Browser):
    _HAS_ACTIONS = True

    def __init__(self, board: Board, suite: Suite, edits: Reloader | None = None) -> None:
        self._suite, self._edits = suite, edits or Reloader(suite)
        self._added = new_cases.kept_in(board.store, suite)
        self._waiting: deque[_Task] = deque()
        self._typed: dict[str, str] = {}  # what the field held, by the id of its case
        self._run: Run | None = None
        self._done = 0
        self._removals, self._fills = controls.Clicks(), controls.Clicks()
        super().__init__(board)
        if (shell := get_ipython()) is not None:
            shell.events.register("post_run_cell", self._after_a_cell)

    def _controls(self) -> list[widgets.Widget]:
        run_all = controls.button(
            "Run all",
            lambda: self._enqueue(self._listed(self._pager.matching())),
            button_style="primary",
            tooltip="Every case, or those that the filter keeps",
        )
        self._progress = Progress()
        box = widgets.Text(placeholder=shape_hint(self._suite._like) or "name=value")
        self._field = controls.Field(box, "Add shape", self._add_typed)
        self._remove_all = controls.button(
            "Remove added",
            lambda: self._remove(self._pager.matching()),
            self._removals,
            tooltip="Every added case, or those that the filter keeps. Their results stay stored.",
        )
        adding = widgets.HBox([box, self._field.button]).add_class("lk-adding")
        self._field_problem = widgets.HTML().add_class("lk-refusal")
        self._held = widgets.HTML()
        bar = [run_all, *self._progress.widgets, self._remove_all, adding]
        parts = [widgets.HBox(bar).add_class("lk-toolbar"), self._field_problem, self._held]
        if isinstance(self._suite, ConvSuite):
            parts.append(MiopenInput(self._add_commands).widget)
        return parts

    def _actions(self, key: str) -> list[widgets.Widget]:
        def enqueue(action: str) -> None:
            self._enqueue(self._listed([key]), action)

        buttons = [
            controls.button(action, functools.partial(enqueue, action))
            for action in (_RERUN, _PROFILE)
        ]
        if self._board.entries[key].is_added:
            hint = "Take this row away. Its results stay stored."
            remove = functools.partial(self._remove, [key])
            button = controls.button("Remove", remove, self._removals, tooltip=hint)
            buttons.append(button.add_class("lk-remove"))
        return buttons

    def _filler(self, size_range: str) -> widgets.Button | None:
        if (offer := fill.offer(self._board, self._suite, size_range)) is None:
            return None
        return controls.button(offer.text, lambda: self._measure(offer.cases), self._fills)

    def _draw_page(self) -> None:
        super()._draw_page()
        added = sum(entry.is_added for entry in self._board.entries.values())
        controls.show(self._remove_all, added > 1)

    def _pick(self, key: str) -> None:
        self._look_for_undo()  # in a file, which runs no cell
        super()._pick(key)

    def _listed(self, keys: Iterable[str]) -> list[Case]:
        """A row may have been removed while its click waited."""
        entries = self._board.entries
        return [entries[key].case for key in keys if key in entries]

    def _add_commands(self, content: bytes, name: str) -> int:
        """They wait to be run, since a model's lines may take long. Gives the number of shapes."""
        assert isinstance(self._suite, ConvSuite)
        cases, self._board.skipped = self._suite._pasted(content, name)
        self._skipped.value = solver_table.skipped(self._board)
        self._add(cases)
        self._board.follow(self._suite)
        self._draw_page()
        self._summarize()
        return len(cases)

    def _add_typed(self, text: str) -> None:
        try:
            self._suite = self._suite if self._run else self._edits.latest()
            case = new_cases.typed(text, self._suite)
        except InputError as error:
            self._field_problem.value = markup.problem(one_line(error))
            return
        self._typed[case_id(case)] = text
        self._measure([case])

    def _add(self, cases: list[Case]) -> None:
        """With any results that the store has from before they were removed."""
        if new := {case_id(c): c for c in cases if case_id(c) not in self._board.entries}:
            self._added.add(new.values())
            self._board.add_cases(new.values(), by_user=True)
            self._board.load_results(self._suite, new)

    def _remove(self, keys: list[str]) -> None:
        entries = self._board.entries
        keys = [key for key in keys if key in entries and entries[key].is_added]
        try:
            self._added.remove(self._listed(keys))
        except InputError as error:
            self._field_problem.value = markup.problem(one_line(error))
            return
        self._board.remove_cases(keys)
        if self._waiting:  # or measuring one would add it again
            self._waiting = deque(task for task in self._waiting if task.key not in keys)
        self._drop_rows(keys)
        self._summarize()
        self._progress.say(f"Removed {plural(len(keys), 'case')}. No result was deleted.")

    def _measure(self, cases: list[Case]) -> None:
        """Ahead of any run, so that a refusal need not wait for its end."""
        self._field_problem.value = ""
        waiting = len(self._waiting)
        self._enqueue(cases)
        self._waiting.rotate(len(self._waiting) - waiting)

    def _enqueue(self, cases: Iterable[Case], action: str = _RERUN) -> None:
        queued = {(task.key, task.action) for task in self._waiting}
        tasks = (_Task(case_id(case), action, case) for case in cases)
        self._waiting.extend([task for task in tasks if (task.key, action) not in queued])
        if self._waiting and not self._progress.is_running:
            self._done = 0
            self._progress.begin()
            if self._board.is_long:
                self._verdict.value = verdict.notice("The verdict follows when the run ends.")
            worker.submit(self._measure_next)

    def _measure_next(self) -> None:
        """One case a job, so that clicks made meanwhile are served between cases."""
        if not self._waiting:  # the rest were removed
            self._end(f"Finished {self._done} of {self._done}")
            return
        task, total = self._waiting[0], self._done + len(self._waiting)
        doing = "Profiling" if task.action == _PROFILE else "Measuring"
        text = f"{doing} {label(task.case)} ({self._done + 1} of {total})"
        self._progress.advance(text, self._done, total)
        is_new = task.key not in self._board.entries
        try:
            self._progress.check()
            self._run = self._run or self._begin_run()
            worker.let_browser_draw()
            self._act(self._run, task)
        except Stopped:
            self._draw_row(task.key)  # it may have been measured for a profile
            self._end(f"Stopped after {self._done} of {total}")
            return
        except BaseException as error:  # such as a full disk, or a variant that calls exit()
            if task.key in self._board.entries:
                self._board.entries[task.key].failure = one_line(error)
            else:
                reason = f"Cannot add {label(task.case)}: {one_line(error)}"
                self._field_problem.value = markup.problem(reason)
        self._done += 1
        is_last, is_listed = len(self._waiting) == 1, task.key in self._board.entries
        if not is_last:
            self._waiting.popleft()
            worker.submit(self._measure_next)
        if is_listed:
            self._show(task.key, is_new=is_new, is_last=is_last)
        if is_last:
            is_refused = total == 1 and not is_listed
            self._end("" if is_refused else f"Finished {self._done} of {total}")

    def _act(self, run: Run, task: _Task) -> None:
        entry = self._board.entries.get(task.key) or Entry(task.case)
        # A profile is stored with a result, which must be of the same code.
        is_current = set(self._suite.variants) <= set(entry.latest) and not entry.outdated
        if task.action == _RERUN or entry.failure or not is_current:
            rows = run.rows(task.case, run._id, self._progress.check)
            if task.key not in self._board.entries:
                new_cases.require_a_result(rows)
                self._add([task.case])
            self._board.store._record(rows)
            self._board.add_results(self._suite._extended(table(rows)))
            entry.failure = ""
        if task.action == _PROFILE:
            rows, check = self._board.timed(entry), self._progress.check
            entry.failure = " ".join(
                run.profile(rows, check) if rows else ["Nothing ran to profile."]
            )

    def _show(self, key: str, *, is_new: bool, is_last: bool) -> None:
        """A case that has just been measured."""
        if is_new:
            self._draw_page()
        self._draw_row(key)
        if key in self._typed:
            self._field.clear(self._typed.pop(key))
            self._pager.reveal(key)
        if is_last or self._selected == key:
            self._select(key)
        if not is_last and not self._board.is_long:
            self._verdict.value = verdict.line(self._board)

    def _begin_run(self) -> Run:
        self._follow_edits()
        return Run(self._suite, self._board.store)

    def _end(self, text: str) -> None:
        try:
            if self._run is not None:
                self._run.close()
            self._summarize()  # only now, since it reads every case
        finally:
            self._run = None
            self._waiting.clear()
            self._typed.clear()
            self._progress.end(text, self._done)

    def _follow_edits(self) -> None:
        self._suite = self._edits.latest()
        self._held.value = markup.problem(self._edits.warning)
        self._board.follow(self._suite)
        self._draw_page()

    def _after_a_cell(self, _: object) -> None:
        if any(self._notes()):
            worker.submit(self._look_for_undo)

    def _look_for_undo(self) -> None:
        """Only while a row is marked, since it reads the user's files again."""
        if any(before := self._notes()) and not self._progress.is_running:
            with contextlib.suppress(InputError):  # half an edit, which a Rerun will report
                self._follow_edits()
            if self._notes() != before:
                self._summarize()

    def _notes(self) -> list[dict[str, str]]:
        return [entry.outdated for entry in list(self._board.entries.values())]
