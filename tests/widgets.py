"""A widget as a user meets it, through its real buttons and its real worker thread."""

import threading

import ipywidgets as widgets

from labkit.ui import worker


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def click(live, name):
    next(part for part in parts(live.widget) if getattr(part, "description", "") == name).click()


def text(live):
    return " ".join(part.value for part in parts(live.widget) if isinstance(part, widgets.HTML))


def finish(live):
    while True:
        reached = threading.Event()
        worker.submit(reached.set)
        assert reached.wait(60)
        if not getattr(live, "_waiting", None):
            return
