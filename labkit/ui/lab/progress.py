"""A run's Stop button, its bar and its line of status."""

import threading

import ipywidgets as widgets

from labkit.ui import markup


class Stopped(BaseException):
    """Not an Exception, which the runner would record as a variant's failure."""


class Progress:
    """Its methods are for the worker. Only Stop acts at once, ahead of the worker's queue."""

    def __init__(self) -> None:
        self.is_running = self._is_stopping = False
        self._lock = threading.Lock()  # so that "Stopping…" cannot outlast the run
        self._stop = widgets.Button(description="Stop", disabled=True).add_class("lk-button")
        self._stop.on_click(self._ask_to_stop)
        self._bar = widgets.IntProgress(layout={"width": "120px", "visibility": "hidden"})
        self._status = widgets.HTML().add_class("lk-grow").add_class("lk-status")
        self.widgets = [self._stop, self._bar, self._status]

    def begin(self) -> None:
        with self._lock:
            self.is_running, self._is_stopping, self._stop.disabled = True, False, False
        self._bar.layout.visibility = "visible"

    def advance(self, text: str, done: int, total: int) -> None:
        self._bar.max, self._bar.value = total, done
        self.say(text)

    def say(self, text: str) -> None:
        with self._lock:
            if not self._is_stopping:
                self._status.value = markup.muted(text)

    def check(self) -> None:
        if self._is_stopping:
            raise Stopped

    def end(self, text: str, done: int) -> None:
        with self._lock:
            self.is_running, self._is_stopping, self._stop.disabled = False, False, True
        self._bar.value = done
        self._bar.layout.visibility = "visible" if text else "hidden"
        self.say(text)

    def _ask_to_stop(self, _: object) -> None:
        with self._lock:
            if self.is_running:
                self._is_stopping = self._stop.disabled = True
                self._status.value = markup.muted("Stopping… The call under way must end first.")
