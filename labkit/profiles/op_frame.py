"""The DataFrame of `profile.ops`, which a notebook shows with a button on each row."""

from importlib import import_module
from typing import Any, Self

import pandas as pd


class OpFrame(pd.DataFrame):
    """Whatever is made from it, such as its `head()`, is a plain DataFrame."""

    _profile: Any = None

    @classmethod
    def of(cls, profile: object, ops: pd.DataFrame) -> Self:
        frame = cls(ops)
        frame._profile = profile
        return frame

    def _ipython_display_(self) -> None:
        # Imported by name, since widgets are layers above.
        import_module("labkit.ui.studies.op_table").show(self._profile, pd.DataFrame(self))
