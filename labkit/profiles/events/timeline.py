"""`profile.timeline`: host threads and GPU streams over time."""

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any

from labkit import units
from labkit.errors import InputError
from labkit.profiles import flame_page
from labkit.profiles.events import idle
from labkit.profiles.events.boxes import boxes
from labkit.profiles.events.idle import Window
from labkit.profiles.events.recording import ONLY_A_SUMMARY, Recording

if TYPE_CHECKING:
    import pandas as pd


class Timeline:
    """What each host thread and each GPU stream did over time, as `Profile.timeline` returns it.

    As the last line of a notebook cell, it shows an interactive timeline. Each thread or stream is
    a *lane*. Times are in microseconds, counted from the profile's first event.
    """

    def __init__(
        self, title: str, source: Recording | dict[str, Any], window: Window | None = None
    ) -> None:
        # `source` may be what `_data` gave, which is all that a store keeps of a large profile.
        self._title, self._source = title, source
        self._window = window or Window(0, source.end_ns if isinstance(source, Recording) else 0)

    @property
    def duration_us(self) -> float:
        """The length of the timeline, in microseconds."""
        return self._figures["duration_us"]

    @property
    def busy_us(self) -> float:
        """The microseconds in which any GPU stream was busy, or any thread if there is no GPU."""
        return self._figures["busy_us"]

    @property
    def idle_us(self) -> float:
        """The microseconds of `duration_us` that are not part of `busy_us`."""
        return round(self.duration_us - self.busy_us, 3)

    @property
    def lanes(self) -> "pd.DataFrame":
        """A DataFrame with a row for each stream and each thread.

        The columns are `lane` (its name), `kind` ("stream" or "thread"), `spans` (the number of its
        events), `busy_us` and `idle_us`.
        """
        return self._table("lanes", "lane", "kind", "spans", "busy_us", "idle_us")

    @property
    def gaps(self) -> "pd.DataFrame":
        """A DataFrame of each lane's ten longest idle gaps, the longest first.

        The columns are `lane`, `start_us`, `duration_us`, `next` (the event that ends the gap) and
        `host` (what the host was running for at least half of the gap).
        """
        return self._table("gaps", "lane", "start_us", "duration_us", "next", "host")

    def between(self, start_us: float, end_us: float) -> "Timeline":
        """Return a part of the timeline, to look at it in more detail.

        Args:
            start_us: Where the part begins, in microseconds from the profile's first event.
            end_us: Where the part ends, in microseconds from the profile's first event.

        Returns:
            A `Timeline` whose busy time, lanes and gaps cover only that part.

        Raises:
            ValueError: If the part is empty, or if the profile came from a store that kept only a
                summary of it.
        """
        if not isinstance(self._source, Recording):
            raise InputError(f"this timeline cannot be cut: {ONLY_A_SUMMARY}")
        for time_us in (start_us, end_us):
            if not isinstance(time_us, numbers.Real) or math.isnan(time_us):
                raise InputError(f"between takes two times in microseconds, not {time_us!r}")
        first_ns, last_ns = self._window
        start_ns, end_ns = (
            round(min(max(us * 1000, first_ns), last_ns)) for us in (start_us, end_us)
        )
        if start_ns >= end_ns:
            raise InputError(
                f"no time lies between {start_us} and {end_us} µs in this timeline, which runs "
                f"from {first_ns / 1000} to {last_ns / 1000} µs"
            )
        return Timeline(self._title, self._source, Window(float(start_ns), float(end_ns)))

    def __repr__(self) -> str:
        return f"<Timeline {self._title!r}: {self._summary()}>"

    def _repr_html_(self) -> str:
        view = flame_page.OverTime(timeline=self._data(flame_page.MAX_BOXES))
        return flame_page.embedded_alone(self._title, view)

    def _summary(self) -> str:
        busy, whole = (units.seconds(us / 1e6) for us in (self.busy_us, self.duration_us))
        return f"the {self._figures['of']} is busy for {busy} of {whole}"

    @functools.cached_property
    def _figures(self) -> dict[str, Any]:
        source = self._source
        return idle.figures(source, self._window) if isinstance(source, Recording) else source

    def _table(self, key: str, *columns: str) -> "pd.DataFrame":
        import pandas as pd  # here, since `labkit flame` can do without it

        return pd.DataFrame(self._figures[key], columns=list(columns))

    def _data(self, max_boxes: int) -> dict[str, Any]:
        """What a page draws. Stores hold it too, so it may only ever gain keys."""
        if not isinstance(self._source, Recording):
            return self._source
        lanes = [lane["number"] for lane in self._figures["lanes"]]
        drawn = boxes(self._source, self._window, lanes, max_boxes)
        return self._figures | drawn | {"notes": self._figures["notes"] + drawn["notes"]}
