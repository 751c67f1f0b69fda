"""`labkit run --against`: a run held to a baseline."""

import math
from collections import Counter

from labkit.bench.sweep import Here, Sweep, Workers
from labkit.cli.console import new_table, open_console
from labkit.errors import InputError
from labkit.results import formatting
from labkit.results.cases import Case, case_id
from labkit.results.compare.gate import THRESHOLD_PERCENT, Change, Gate
from labkit.results.result_rows import FAILED, Row
from labkit.results.store import run_index
from labkit.results.store.store import Store

_RERUNS = 2  # a neighbour's burst seldom lasts through three measurements


def threshold_percent(given: float | None) -> float:
    if given is not None and not 0 <= given < math.inf:
        raise InputError(f"--threshold is a percentage from 0 up, not {given}")
    return THRESHOLD_PERCENT if given is None else given


def stored_gate(
    store: Store, name: str, percent: float, workers: Workers, cases: list[Case]
) -> Gate:
    outline = workers.outline
    gate = Gate(run_index.baseline(store, name, outline.name), percent)
    devices = gate.devices(map(case_id, cases), outline.code_hashes)
    # A gate that compares nothing would always pass.
    if not devices:
        raise InputError(f"the baseline {name!r} has no time for any of these cases and variants")
    if isinstance(workers, Here) and outline.device not in devices:
        theirs = ", ".join(sorted(devices))
        raise InputError(f"the baseline {name!r} ran on {theirs}, and this is {outline.device}")
    return gate


class Against:
    def __init__(self, name: str, gate: Gate) -> None:
        self._name, self._gate = name, gate
        self._changes: dict[str, Change] = {}  # by the result's id
        self._suspects: list[Change] = []
        self._gains: set[tuple[str, str, str]] = set()

    def _is_gain(self, change: Change) -> bool:
        """A stored baseline did not alternate with this run, so no gain over it is claimed."""
        return False

    def confirm(self, sweep: Sweep) -> None:
        """Measure again each case that seems to have changed. One usual time clears a variant.

        A wrong or failed result is not measured again: nothing would clear it.
        """
        suspects: dict[tuple[str, str, str], Change] = {}
        measured = sweep.measured
        for attempt in range(_RERUNS + 1):
            if attempt:
                cases = {key[0]: change.row["params"] for key, change in suspects.items()}
                measured = list(sweep.measure(list(cases.values()), attempt))
            for change in (self._gate.judge(row) for rows in measured for row in rows):
                key = key_of(change.row)
                has_changed = change.regressed or self._is_gain(change)
                repeats = key in suspects and suspects[key].regressed == change.regressed
                if has_changed and change.row["status"] not in FAILED and (repeats or not attempt):
                    suspects[key] = change
                else:
                    suspects.pop(key, None)
        self._gains = {key for key, change in suspects.items() if not change.regressed}
        suspects = {key: change for key, change in suspects.items() if change.regressed}
        # In a fleet, a rerun may have gone to another kind of device, which clears nothing.
        for change in (self._gate.judge(row) for rows in sweep.measured for row in rows):
            if change.row["status"] in FAILED:
                suspects[key_of(change.row)] = change
            self._changes[change.row["id"]] = change._replace(
                regressed=key_of(change.row) in suspects
            )
        self._suspects = list(suspects.values())

    def require_a_comparison(self) -> None:
        if all(math.isnan(each.earlier_s) for each in self._changes.values()):
            unlike = next(iter(self._unlike()), "")
            why = f": {unlike}. Pin a new one" if unlike else ""
            raise InputError(f"no result could be compared with the baseline {self._name!r}{why}")

    def regressions(self) -> int:
        """Without those that are wrong or failed, which would fail any run."""
        return sum(change.row["status"] not in FAILED for change in self._suspects)

    def _unlike(self) -> Counter[str]:
        changes = self._changes.values()
        return Counter(each.unlike for each in changes if each.unlike and not each.regressed)

    def fields(self, row: Row) -> Row:
        change = self._changes[row["id"]]
        return {
            "against_s": change.earlier_s,
            "regressed": change.regressed,
            "not_compared": change.unlike,
        }

    def print(self) -> None:
        console = open_console()
        changes = [each for each in self._changes.values() if each.row["status"] != "skipped"]
        apart = sum(math.isnan(each.earlier_s) and not each.regressed for each in changes)
        compared = formatting.plural(len(changes) - apart, "result")
        text = (
            f"Against {self._name}: {len(self._suspects) or 'none'} of {compared} "
            f"failed or slowed by over {self._gate.percent:g}%."
        )
        console.print(text, style="bold", soft_wrap=True)
        unlike = self._unlike()
        if absent := apart - unlike.total():
            more = formatting.counted(absent, "more result", "has", "have")
            console.print(f"{more} no baseline on the same device.", style="yellow")
        for words, count in unlike.items():
            results = formatting.plural(count, "result")
            text = f"Not compared with {results} of other settings: {words}."
            console.print(text, style="yellow", soft_wrap=True)
        if doubtful := sum(change.doubtful for change in changes):
            more = formatting.counted(doubtful, "more result", "is", "are")
            text = f"{more} slower, but noise or a lower clock may be the cause."
            console.print(text, style="yellow")
        if self._suspects:
            grid = new_table(("regressed", "device", "time"), ())
            for change in self._suspects:
                cells = change.subject, change.row["device"], change.words
                grid.add_row(*cells, style="red")
            console.print(grid)


def key_of(row: Row) -> tuple[str, str, str]:
    return row["case"], row["variant"], row["device"]
