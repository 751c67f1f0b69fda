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
    """It shows itself in a notebook. Times count from the profile's first event."""

    def __init__(
        self, title: str, source: Recording | dict[str, Any], window: Window | None = None
    ) -> None:
        """`source` may be what `_data` gave, which is all that a store keeps of a large profile."""
        self._title, self._source = title, source
        self._window = window or Window(0, source.end_ns if isinstance(source, Recording) else 0)

    @property
    def duration_us(self) -> float:
        return self._figures["duration_us"]

    @property
    def busy_us(self) -> float:
        """The time in which any stream was busy or, in a profile without streams, any thread."""
        return self._figures["busy_us"]

    @property
    def idle_us(self) -> float:
        return round(self.duration_us - self.busy_us, 3)

    @property
    def lanes(self) -> "pd.DataFrame":
        """A row for each stream and each thread."""
        return self._table("lanes", "lane", "kind", "spans", "busy_us", "idle_us")

    @property
    def gaps(self) -> "pd.DataFrame":
        """Each lane's longest idle gaps, with the `next` span and what the `host` was in."""
        return self._table("gaps", "lane", "start_us", "duration_us", "next", "host")

    def between(self, start_us: float, end_us: float) -> "Timeline":
        """A part, with its own figures, and with fewer spans merged."""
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
