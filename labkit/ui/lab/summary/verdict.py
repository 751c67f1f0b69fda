"""A whole board in one line. What went wrong comes first, and no gain is claimed within noise."""

from collections import Counter
from html import escape

from labkit import units
from labkit.results.compare.comparison import Comparison
from labkit.results.compare.model_gain import direction
from labkit.results.compare.verdict import has_check_off, verdict_of
from labkit.results.formatting import counted, plural
from labkit.ui import markup
from labkit.ui.lab.board import Board

_FAULTS = {"wrong": "is wrong", "error": "failed", "oom": "ran out of memory"}
_MOST_NAMED = 3


def line(board: Board) -> str:
    faults, best = _faults(board), leader(board)
    if best is None:
        claims = [_without_a_ratio(board)]
    else:
        claims = _winners(board) if board.is_solver_table else _claims(board, best)
    first, *rest = [*claims, *_gaps(board, best)]
    text = f'<b class="lk-fault">{escape("; ".join(faults))}.</b> ' if faults else ""
    text += "; ".join([f"<b>{escape(first)}</b>", *map(escape, rest)]) + "."
    if best and best.warnings:
        text += " " + markup.tag(f"⚠ {plural(len(best.warnings), 'warning')} below", "caution")
    return f'<div class="lk-verdict">{text}</div>'


def notice(text: str) -> str:
    """In the verdict's place."""
    return f'<div class="lk-verdict">{escape(text)}</div>'


def leader(board: Board) -> Comparison | None:
    """The candidate that the verdict is about."""
    return max(_rivals(board), key=lambda each: each.geomean, default=None)


def _rivals(board: Board) -> list[Comparison]:
    """Those with a ratio in the most cases: a mean over a few easy ones must not take the lead."""
    every = list(board.comparisons().values())
    most = max(map(_timed_cases, every), default=0)
    return [each for each in every if _timed_cases(each) == most]


def _timed_cases(comparison: Comparison) -> int:
    return int((comparison.cases["reason"] == "").sum())


def _claims(board: Board, best: Comparison) -> list[str]:
    word, count = verdict_of(best.geomean_low, best.geomean_high), _timed_cases(best)
    if word in ("faster", "slower"):
        claim = f"is {units.speedup(best.geomean, word)} than"
    else:
        claim = "is as fast as" if word == "same" else "shows no clear difference from"
    rivals = len(_rivals(board))
    which = " with the most cases" if rivals < len(board.variants) - 1 else ""
    among = f", the best of {rivals} candidates{which}," if rivals > 1 else ""
    claims = [f"{best.candidate}{among} {claim} {best.baseline} over {plural(count, 'case')}"]
    verdicts = Counter(best.cases["verdict"])
    claims += [
        f"{counted(verdicts[other], 'case', 'is', 'are')} {other}"
        for other in ("slower", "faster")
        if other != word and verdicts[other]
    ]
    if units.known(best.weighted):
        claims.append(f"weighted by the model's calls it is {direction(best.weighted)}")
    if units.known(best.model_speedup):
        claims.append(f"the whole model would be an estimated {direction(best.model_speedup)}")
    return claims


def _winners(board: Board) -> list[str]:
    """No solver is meant for every shape, so what counts is where one beats the baseline."""
    current = [entry for entry in board.entries.values() if entry.latest and not entry.outdated]
    rows = (row for entry in current for row in entry.latest.values())
    wins = Counter(row["variant"] for row in rows if row["winner"] and row["verdict"] == "faster")
    shapes = plural(len(current), "shape")
    if not wins:
        return [f"No solver clearly wins against {board.baseline} on {shapes}"]
    claim = f"Another solver clearly wins against {board.baseline} on {wins.total()} of {shapes}"
    return [claim, *(f"{name} on {count}" for name, count in wins.most_common(_MOST_NAMED))]


def _without_a_ratio(board: Board) -> str:
    entries = board.entries.values()
    if not any(entry.latest for entry in entries):
        return "Nothing is measured yet"
    times_s = sorted(row["median_s"] for e in entries if not e.outdated for row in board.timed(e))
    if len(board.variants) > 1:
        return "No case has a speed-up"
    if not times_s:
        return "No case has a current time"
    span = " to ".join(dict.fromkeys(map(units.seconds, (times_s[0], times_s[-1]))))
    return f"{board.baseline} takes {span} over {plural(len(times_s), 'case')}"


def _statuses(board: Board) -> Counter[tuple[str, str]]:
    """By variant and status, of the current code."""
    return Counter(
        (name, row["status"])
        for entry in board.entries.values()
        for name, row in entry.latest.items()
        if name in board.variants and name not in entry.outdated and not has_check_off(row)
    )


def _faults(board: Board) -> list[str]:
    found = {key: count for key, count in _statuses(board).items() if key[1] in _FAULTS}
    if len(found) > _MOST_NAMED:
        variants = plural(len({name for name, _ in found}), "variant")
        return [f"{sum(found.values()):,} results of {variants} are wrong or failed"]
    return [
        f"{name} {_FAULTS[status]} in {plural(count, 'case')}"
        for (name, status), count in found.items()
    ]


def _gaps(board: Board, best: Comparison | None) -> list[str]:
    """The cases that the claim leaves out."""
    entries = board.entries.values()
    if not any(entry.latest for entry in entries):
        return []
    sides = {board.baseline, best.candidate} if best else set(board.variants)
    unchecked = (n for (name, status), n in _statuses(board).items() if status == "unchecked")
    counts = {
        "unchecked": max(unchecked, default=0),
        "outdated": sum(bool(sides & set(entry.outdated)) for entry in entries),
        "not measured": sum(not sides <= set(entry.latest) for entry in entries),
    }
    return [f"{counted(n, 'case', 'is', 'are')} {state}" for state, n in counts.items() if n]
