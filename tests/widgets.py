"""A widget as a user meets it, through its real buttons and its real worker thread."""

import html
import re
import threading
from unittest import mock

import ipywidgets as widgets

from labkit.ui import controls, worker


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def buttons(live):
    return [part for part in parts(live.widget) if isinstance(part, widgets.Button)]


def click(live, name):
    """A single click, however soon it follows the last."""
    with mock.patch.object(controls, "_DOUBLE_CLICK_S", 0):
        next(button for button in buttons(live) if button.description == name).click()


def add_shape(live, typed):
    live._field.box.value = typed
    click(live, "Add shape")
    finish(live)


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def text(live):
    return " ".join(part.value for part in parts(live.widget) if isinstance(part, widgets.HTML))


def finish(live):
    while True:
        reached = threading.Event()
        worker.submit(reached.set)
        assert reached.wait(60)
        is_running = hasattr(live, "_progress") and live._progress.is_running
        if not is_running and worker._jobs.empty():
            return
