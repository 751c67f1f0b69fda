"""Buttons, fields and folds that act once, on the worker, and only when they are meant to."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from labkit.ui import worker

_DOUBLE_CLICK_S = 0.5  # the default of Windows and macOS
_TEXT_DELAY_S = 0.3  # how long a field's text may take to follow its Enter key


class Clicks:
    """Tells a double click's second half from a new click.

    Buttons share one where the first click may put another of them under the pointer.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._last_s = -math.inf

    def is_new(self) -> bool:
        if (now_s := time.monotonic()) - self._last_s < _DOUBLE_CLICK_S:
            return False
        self._last_s = now_s
        return True


def button(
    text: str, job: Callable[[], None], clicks: Clicks | None = None, **traits: Any
) -> widgets.Button:
    made, counted = widgets.Button(description=text, **traits), clicks or Clicks()

    def clicked(_: object) -> None:
        if counted.is_new():
            worker.submit(job)

    made.on_click(clicked)
    return made.add_class("lk-button")


def show(widget: widgets.Widget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


class Field:
    """A box for text, and a button that hands it to `take`. So does Enter in a box of one line.

    Leaving the box does nothing.
    """

    def __init__(
        self, box: widgets.Text | widgets.Textarea, action: str, take: Callable[[str], None]
    ) -> None:
        self.box, self._take, self._clicks = box, take, Clicks()
        self._entered: list[str] = []  # the text at the last Enter, and any that followed it
        self._due_s = -math.inf
        # Otherwise the front end holds keys back from a busy kernel, and Enter overtakes them.
        box.continuous_update = False
        box.observe(self._changed, "value")
        box.on_msg(self._told)
        self.button = widgets.Button(description=action).add_class("lk-button")
        self.button.on_click(self._clicked)

    def clear(self, text: str) -> None:
        """Unless the user has typed something else since."""
        if self.box.value == text:
            self.box.value = ""

    def _changed(self, change: dict[str, Any]) -> None:
        if time.monotonic() < self._due_s:
            self._entered.append(change["new"])
            self._due_s = -math.inf
        if change["new"]:
            self._clicks.forget()

    def _clicked(self, _: object) -> None:
        if self._clicks.is_new():
            text = self.box.value
            worker.submit(lambda: self._hand_over(text))

    def _told(self, _: object, content: dict[str, Any], __: object) -> None:
        """The front end tells of Enter first, and only then of the text, if that has changed."""
        if content.get("event") != "submit":
            return
        self._entered = texts = [self.box.value]
        self._due_s = due_s = time.monotonic() + _TEXT_DELAY_S

        def take_the_latest() -> None:
            time.sleep(max(0.0, due_s - time.monotonic()))
            self._hand_over(texts[-1])

        worker.submit(take_the_latest)

    def _hand_over(self, text: str) -> None:
        if text.strip() and self.box.value:  # an empty box has been taken since, or erased
            self._take(text)


class Fold:
    """As HTML's `details`, but around widgets. Call its methods only on the worker."""

    def __init__(self, title: str, inner: Sequence[widgets.Widget]) -> None:
        self.is_open = False
        self.button = button(title, self._toggle).add_class("lk-fold")
        self._inner = widgets.VBox(list(inner), layout={"display": "none"})
        self.widget = widgets.VBox([self.button, self._inner])

    def _toggle(self) -> None:
        self.is_open = not self.is_open
        show(self._inner, self.is_open)
        (self.button.add_class if self.is_open else self.button.remove_class)("lk-open")
