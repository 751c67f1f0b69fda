"""A box to paste MIOpenDriver command lines into, or to upload a file of them."""

from collections.abc import Callable

import ipywidgets as widgets

from labkit.errors import InputError, one_line
from labkit.results.formatting import plural
from labkit.ui import controls, markup, worker

_EXAMPLE = "MIOpenDriver convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1"


class MiopenInput:
    def __init__(self, add: Callable[[bytes, str], int]) -> None:
        """`add` takes the content and its name, and gives the number of shapes in it."""
        self._add = add
        box = widgets.Textarea(placeholder=_EXAMPLE, rows=1).add_class("lk-grow")
        self._field = controls.Field(box, "Add lines", self._take_text)
        self._upload = widgets.FileUpload(description="Upload", layout={"width": "110px"})
        self._outcome = widgets.HTML()
        self._upload.observe(lambda _: worker.submit(self._take_files), "value")
        bar = widgets.HBox([box, self._field.button, self._upload]).add_class("lk-toolbar")
        self.widget = widgets.VBox([bar, self._outcome])

    def _take_text(self, text: str) -> None:
        if self._take(text.encode(errors="replace"), "the pasted lines"):
            self._field.clear(text)  # otherwise it stays, to be corrected

    def _take_files(self) -> None:
        files, self._upload.value = self._upload.value, ()  # so that the same file can come again
        for file in files:
            self._take(bytes(file["content"]), file["name"])

    def _take(self, content: bytes, name: str) -> bool:
        try:
            count = self._add(content, name)
        except InputError as error:
            self._outcome.value = markup.problem(one_line(error))
            return False
        shapes = plural(count, "shape")
        self._outcome.value = markup.muted(
            f"Read {shapes} from {name}. Rerun or Run all measures them."
        )
        return True
