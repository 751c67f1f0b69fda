"""A suite as its code stands now, for a Rerun after its cell or its file was edited."""

import copy
import sys
from collections.abc import Callable

from labkit.bench.suite import Suite


class Reloader:
    def __init__(self, suite: Suite, adapt: Callable[[Suite], Suite] = lambda suite: suite) -> None:
        """`adapt` is applied to each version."""
        self._suite, self._adapt = suite, adapt
        # A shipped suite has nothing to edit, and a second one under its name has other options.
        homes = (
            [suite._sources.home, vars(sys.modules["__main__"])] if suite._origin is None else []
        )
        self._variables = [
            (home, name)
            for home in filter(None, homes)
            for name, value in list(home.items())
            if isinstance(value, Suite)
            and value._serial == suite._serial
            and not name.startswith("_")  # IPython keeps outputs under those
        ]
        self.warning = ""

    def latest(self) -> Suite:
        self._take_successor()
        self._suite._sources.reload(self._suite._functions())
        self._take_successor()
        suite, sources = copy.copy(self._suite), self._suite._sources
        suite.variants = {name: sources.latest(fn) for name, fn in suite.variants.items()}
        for role in ("inputs", "_reference", "_tolerance", "_check", "_work"):
            setattr(suite, role, sources.latest(getattr(suite, role)))
        # A new version may use a file that the first did not.
        sources.reload(suite._functions())
        held = (
            f"{variant} still runs the old {', '.join(names)}: make the suite again."
            for variant, fn in suite.variants.items()
            if (names := sources.outdated(fn))
        )
        self.warning = " ".join(held)
        return self._adapt(suite)

    def _take_successor(self) -> None:
        """A suite of the same name, which the cell or the file put in the same variable."""
        for home, name in self._variables:
            new, old = home.get(name), self._suite
            if (
                isinstance(new, Suite)
                and (new.name, new._device) == (old.name, old._device)
                and new._serial > old._serial
            ):
                new._recipe = new._recipe or old._recipe
                new._folder = old._folder
                self._suite = new
