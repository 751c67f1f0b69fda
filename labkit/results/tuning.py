"""A tuned variant's settings in words, the same in a terminal as in a notebook.

A row's `tuning` has an *attempt* for each setting: the `setting`, its `status` and `reason`, and
its times in the search if it has any.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from labkit.results.cases import case_id
from labkit.results.formatting import STATUS, plural
from labkit.results.result_rows import TIMED, Row

_MOST_NAMED = 3
_VERBS = {"wrong": "is wrong with", "error": "fails with", "oom": "runs out of memory with"}


def setting_label(setting: Mapping[str, Any]) -> str:
    """Such as "block=64 num_warps=4"."""
    return " ".join(case_id({name: value}) for name, value in setting.items()) or "default"


def best_setting(row: Row) -> str:
    """Such as "block=64, best of 4 (1 wrong)". Empty unless a setting was chosen."""
    if row["status"] not in TIMED or not row["tuning"]:
        return ""
    statuses = [attempt["status"] for attempt in row["tuning"]]
    lost = ", ".join(f"{statuses.count(s)} {STATUS[s]}" for s in _VERBS if s in statuses)
    label = setting_label(row["best_setting"])
    return f"{label}, best of {len(statuses)}" + (f" ({lost})" if lost else "")


def losses(attempts: Sequence[Row]) -> list[str]:
    """A sentence for each way in which settings lost, the wrong ones first."""
    sentences = []
    for status, verb in _VERBS.items():
        if lost := [attempt for attempt in attempts if attempt["status"] == status]:
            names = [setting_label(attempt["setting"]) for attempt in lost]
            shown = "; ".join(names[:_MOST_NAMED])
            if len(names) > _MOST_NAMED:
                shown += f"; and {plural(len(names) - _MOST_NAMED, 'other setting')}"
            first = ". With the first" if len(names) > 1 else ""
            sentences.append(f"It {verb} {shown}{first}: {lost[0]['reason']}")
    return sentences
