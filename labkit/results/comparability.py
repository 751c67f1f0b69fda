"""Whether two results measured the same thing, and if not, what differs, in words.

A setting that either did not record, as in an imported result, is no difference.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from labkit.results.result_rows import Row

Settings = Mapping[str, Any]

_OF_A_CASE = ("inputs", "data", "tolerance")
_MOST_GROUPS = 50  # that a result is held against, so that the time stays linear
_CODE = " code"
_INPUTS_CODE = "inputs" + _CODE


def settings_of(row: Row) -> Settings:
    """A row without settings of its own still tells its cache, and for wall time its threads."""
    if isinstance(settings := row.get("settings"), dict) and settings:
        return settings
    environment, cache = row.get("environment"), row.get("cache")
    known = environment if isinstance(environment, dict) and row.get("metric") != "device" else {}
    told = {"cache": cache if isinstance(cache, str) else None, "threads": known.get("threads")}
    return {name: value for name, value in told.items() if value}


def differences(old: Settings, new: Settings) -> list[str]:
    """Between two results of one case, such as "threads 2 → 1".

    Edited code is no difference here, since its effect is what two runs are compared for. Other
    data is one only if `inputs` was edited, since data from an unseeded source differs every time.
    """
    changed = _changed(old, new)
    names = [name for name in changed if name != "data" and not name.endswith(_CODE)]
    if "inputs" not in changed and "data" in changed and _INPUTS_CODE in changed:
        return [*(_in_words(name, old, new) for name in names), "inputs now gives other data"]
    return [_in_words(name, old, new) for name in names]


def why_outdated(row: Row, code_hash: str, current: Settings) -> str:
    """Whether a result of any case is of the code and the settings that count now."""
    if row.get("code_hash") != code_hash:
        return "the code has changed"
    old = settings_of(row)
    names = [name for name in _changed(old, current) if name not in _OF_A_CASE]
    words = ", ".join(_in_words(name, old, current) for name in names)
    return words and f"the settings have changed ({words})"


def groups(history: Sequence[Settings]) -> list[str]:
    """For one case's results, oldest first: a name that those alike share, such as "cache cold".

    All the names are empty if all the results are alike.
    """
    latest: list[Settings] = []  # of each group
    places = []
    for settings in history:
        recent = reversed(range(max(0, len(latest) - _MOST_GROUPS), len(latest)))
        place = next((at for at in recent if not differences(latest[at], settings)), len(latest))
        latest[place : place + 1] = [settings]
        places.append(place)
    names = [_apart(settings, latest[-_MOST_GROUPS:]) for settings in latest]
    return [names[place] for place in places]


def _apart(settings: Settings, others: Sequence[Settings]) -> str:
    unlike = [other for other in others if differences(other, settings)]
    changes = [[n for n in _changed(other, settings) if not n.endswith(_CODE)] for other in unlike]
    names = {name for each in changes for name in each if name != "data" or len(each) == 1}
    return ", ".join(f"{name} {value}" for name, value in settings.items() if name in names)


def _changed(old: Settings, new: Settings) -> list[str]:
    return [name for name in new if name in old and old[name] != new[name]]


def _in_words(name: str, old: Settings, new: Settings) -> str:
    if name.endswith(_CODE):
        return f"{name.removesuffix(_CODE)} was edited"
    return f"{name} {old[name]} → {new[name]}"
