"""`labkit run --against REF`: before and after, as Markdown for a pull request."""

import math

from labkit import git, units
from labkit.cli.console import say
from labkit.cli.handlers.against import Against, key_of
from labkit.errors import InputError
from labkit.results import formatting, result_rows
from labkit.results.compare import export
from labkit.results.compare.gate import Change, Gate, paired
from labkit.results.result_rows import Row


class AgainstCommit(Against):
    def __init__(self, name: str, gate: Gate, commit: str) -> None:
        super().__init__(name, gate)
        self._commit = commit

    def _is_gain(self, change: Change) -> bool:
        return self._gate.has_improved(change)

    def require_a_comparison(self) -> None:
        if all(math.isnan(each.earlier_s) for each in self._changes.values()):
            why = self._why_apart(next(iter(self._changes.values())))
            raise InputError(f"no result could be compared with {self._name}: {why}")

    def fields(self, row: Row) -> Row:
        change = self._changes[row["id"]]
        apart = self._why_apart(change) if math.isnan(change.earlier_s) else ""
        more = {"against_commit": self._commit, "improved": key_of(row) in self._gains}
        return super().fields(row) | more | {"not_compared": apart}

    def print(self) -> None:
        changes = [each for each in self._changes.values() if each.row["status"] != "skipped"]
        if not changes:
            return
        short = git.short(self._commit)
        name = short if self._commit.startswith(self._name) else f"{self._name} ({short})"
        title = (
            f"Against {name}: {len(self._gains)} faster, and {len(self._suspects)} slower or "
            f"failed, of {formatting.plural(len(changes), 'result')}"
        )
        headings = "case", "before", "after", "speed-up", "95%", "verdict"
        method = (
            f"{formatting.conditions(changes[0].row)}. The two versions were measured in turn, "
            f"and a change of over {self._gate.percent:g}% counts if it came three times."
        )
        parts = [
            f"**{export.escaped(title)}**",
            export.grid(headings, map(self._cells, changes), aligned=True),
            export.escaped(method),
        ]
        say("\n\n".join(parts))

    def _cells(self, change: Change) -> list[str]:
        row, ratio, spread = change.row, units.MISSING, units.MISSING
        if change.earlier is not None:
            judged = paired(change.earlier, row)
            ratio = units.times(judged.speedup)
            spread = formatting.speedup_spread(judged._asdict()) or units.MISSING
        times = map(units.seconds, (change.earlier_s, row["median_s"]))
        return [change.subject, *times, ratio, spread, self._verdict(change)]

    def _verdict(self, change: Change) -> str:
        row, percent = change.row, self._gate.percent
        if row["status"] not in result_rows.TIMED or (change.regressed and not change.earlier):
            return formatting.STATUS.get(row["status"], "failed")
        if math.isnan(change.earlier_s):
            return f"not compared: {self._why_apart(change, with_reason=False)}"
        if change.regressed or key_of(row) in self._gains:
            return "slower" if change.regressed else "faster"
        is_near = abs(math.log1p(change.share)) <= math.log1p(percent / 100)
        return f"within {percent:g}%" if is_near else "unclear"

    def _why_apart(self, change: Change, *, with_reason: bool = True) -> str:
        """A reason may hold a path of this machine, which a pull request should not."""
        if change.unlike:
            return change.unlike
        if reason := self._gate.earlier_failure(change.row):
            return f"it failed there ({reason})" if with_reason else "it failed there"
        return "it was not measured there"
