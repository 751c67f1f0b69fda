"""When a report runs: as a user writes it, as cron takes it, and as systemd does."""

import itertools
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from cronsim import CronSim, CronSimError

from labkit.errors import InputError
from labkit.text_files import quoted

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_DAY = re.compile(r"\b(sun|mon|tue|wed|thu|fri|sat)(?:s|day|sday|nesday|rs|rsday|urday)?s?\b")
_NAMED = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
}
_DAY_SETS = {"": "*", "daily": "*", "weekdays": "1-5", "weekends": "0,6"}
_CLOCK = re.compile(r"(?:(\S+) )?(?:at )?(\d{1,2}):(\d\d)(?::00)?")
_STAR = re.compile(r"\*(/\d+)?")
# Only what every cron reads alike: no L, W or #, and no star inside a list.
_FIELD = re.compile(r"\*(/\d{1,2})?|((\d{1,2}|[a-z]{3})(-(\d{1,2}|[a-z]{3}))?(/\d{1,2})?(,|$))+")
_MAX_CHARS = 200


class Recurrence:
    """In the machine's own time zone."""

    def __init__(self, text: str) -> None:
        typed = _fields(" ".join(text.lower().split())) if len(text) <= _MAX_CHARS else []
        try:
            if len(typed) != 5 or not all(map(_FIELD.fullmatch, typed)):
                raise CronSimError("it is of neither form")
            read: Any = CronSim(" ".join(typed), datetime.now())
        except CronSimError as error:
            raise InputError(
                f'cannot read the time {quoted(text)} ({str(error).lower()}): give "02:30", '
                '"mon-fri 02:30", "hourly", or cron\'s five fields'
            ) from None
        weekdays = {day % 7 for day in read.weekdays}
        self._sets = read.minutes, read.hours, read.days, read.months, weekdays
        self._needs_both_days = read.day_and
        # A star stays one: cron joins the two kinds of day by "or" unless one starts with it.
        self.cron = " ".join(
            field if _STAR.fullmatch(field) else _ranges(values, "-")
            for field, values in zip(typed, self._sets, strict=True)
        )

    def next(self) -> datetime:
        return next(CronSim(self.cron, datetime.now()))

    def calendars(self) -> list[str]:
        """For systemd's OnCalendar, whose days of the week and of the month must both hold."""
        minutes, hours, days, months = (
            "*" if len(values) == whole else _ranges(values, "..", width=2)
            for values, whole in zip(self._sets, (60, 24, 31, 12), strict=False)
        )
        names = ",".join(_DAYS[day].title() for day in sorted(self._sets[4]))
        weekdays = f"{names} " if len(self._sets[4]) < 7 else ""
        time = f"{hours}:{minutes}:00"
        if self._needs_both_days:
            return [f"{weekdays}*-{months}-{days} {time}"]
        return [f"{weekdays}*-{months}-* {time}", f"*-{months}-{days} {time}"]


def _fields(text: str) -> list[str]:
    text = _NAMED.get(text.removeprefix("@"), text)
    text = re.sub(r" ?([-,]) ?", r"\1", _DAY.sub(r"\1", text).replace("–", "-"))
    text = re.sub(r"(?<!sun)-sun", "-7", text)
    if match := _CLOCK.fullmatch(text):
        days = match[1] or ""
        return [match[3], match[2], "*", "*", _DAY_SETS.get(days, days)]
    return text.split()


def _ranges(values: Iterable[int], dash: str, width: int = 1) -> str:
    runs = itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0])
    ends = ([f"{value:0{width}}" for _, value in run] for _, run in runs)
    return ",".join(dash.join(dict.fromkeys((run[0], run[-1]))) for run in ends)
