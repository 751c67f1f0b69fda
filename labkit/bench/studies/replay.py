"""One allocation trace against every pool policy: the table of `labkit replay` and `Lab.replay`."""

import contextlib
import dataclasses
import functools
import gc
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from labkit import devices, text_files, units
from labkit.bench.trial import failure
from labkit.memory.planner import padded, peak_live_bytes
from labkit.memory.traces.play import ALL_CURES, BASELINE, POLICIES, PYTORCH, Player, PlayResult
from labkit.memory.traces.read import find_trace, read_trace
from labkit.profiles.capture import profile
from labkit.profiles.profile import Profile
from labkit.results.compare.verdict import judge
from labkit.results.result_rows import Row
from labkit.timing.timer import QUIET, round_order

_ROUNDS, _QUICK_ROUNDS = 18, 6  # whole turns of six policies; six rounds give a sign test
# For each policy, so that a slow one does not cost the others their rounds.
_BUDGET_S, _QUICK_BUDGET_S = 2.0, 0.5
_LEAST_SAVING = 0.02  # of reserved memory
_PROFILED_ALLOCATIONS = 2000  # each is about fifty calls in the profile
_TIMES = ("allocate", "whole")
_COUNTS = ("hit_rate", "fragmentation", "heaps_created", "missed_s", "largest_prefetch_bytes")


@dataclasses.dataclass
class Outcome:
    title: str
    facts: dict[str, Any]  # the trace's own
    rows: list[Row]  # one for each policy

    def heading(self) -> str:
        facts, size = self.facts, units.size
        text = (
            f"{facts['allocations']:,} allocations · {size(facts['peak_live_bytes'])} live at the "
            f"peak · a static plan needs {size(facts['planned_bytes'])}"
        )
        if units.known(facts["recorded_heaps"]):
            text += f" · GPGMM reserved {size(facts['recorded_peak_heap_bytes'])}"
        return text

    def remarks(self) -> list[str]:
        """What each of the pool's options gained, in words, and why a policy has no figures."""
        naive, *others = self.rows
        failed = [f"{row['policy']}: {row['reason']}" for row in self.rows if row["reason"]]
        if naive["reason"]:
            return failed
        variants = [row for row in others if row["policy"] != PYTORCH and not row["reason"]]
        return [f"{row['policy']}: {_gains_over_naive(row, naive)}" for row in variants] + failed


class Replay(Outcome):
    """Making one measures it. `timelines` are each policy's bytes by event."""

    def __init__(
        self, name: text_files.PathLike, device: devices.DeviceLike, *, quick: bool
    ) -> None:
        self._trace = trace = read_trace(name)
        self.device = devices.resolve(device)
        self.title = find_trace(name).stem
        blocks = padded(trace.buffers, trace.alignment)
        heaps, heap_bytes = trace.recorded_heaps or (None, None)
        self.facts = {
            "allocations": len(trace.buffers),
            "requested_bytes": sum(buffer.size_bytes for buffer in trace.buffers),
            "aligned_bytes": sum(buffer.size_bytes for buffer in blocks),
            "peak_live_bytes": peak_live_bytes(trace.buffers),
            "peak_aligned_bytes": peak_live_bytes(blocks),
            "planned_bytes": sum(layout.size_bytes for layout in trace.layouts()),
            "recorded_heaps": heaps,
            "recorded_peak_heap_bytes": heap_bytes,
            "device": devices.name(self.device),
            "warnings": trace.warnings,
        }
        self.timelines: dict[str, list[tuple[int, float]]] = {}
        self._plays: dict[str, list[PlayResult]] = {policy: [] for policy in POLICIES}
        self._failures: dict[str, Row] = {}
        with QUIET, devices.current(self.device):
            self._measure(*((_QUICK_ROUNDS, _QUICK_BUDGET_S) if quick else (_ROUNDS, _BUDGET_S)))
        self.rows = [self._row(policy) for policy in POLICIES]

    def profiles(self) -> list[Profile]:
        """Of the naive pool and the cured one, over the trace's start. None if either failed."""
        if self._failures.keys() & {BASELINE, ALL_CURES}:
            return []
        start = {
            name: getattr(self._trace, name)[:_PROFILED_ALLOCATIONS]
            for name in ("buffers", "kinds")
        }
        player = Player(dataclasses.replace(self._trace, **start), self.device)
        return [
            profile(functools.partial(player.play, policy), self.device, warmup=0, python=True)
            for policy in (BASELINE, ALL_CURES)
        ]

    def _measure(self, rounds: int, budget_s: float) -> None:
        with self._failing(*POLICIES):
            player = Player(self._trace, self.device)
            expected = player.expected_stamps()
        # Untimed, since watching takes time. It also loads what a first call would.
        for policy in self._active():
            with self._failing(policy):
                timeline: list[tuple[int, float]] = []
                played = player.play(policy, timeline.append)
                self.timelines[policy] = timeline
                if not torch.equal(played.stamps, expected):
                    reason = "a tensor was overwritten while it was live"
                    self._failures[policy] = {"status": "wrong", "reason": reason}
        gc.collect()
        for done in range(rounds):
            for policy in round_order(self._active(), done):
                if sum(played.whole_s for played in self._plays[policy]) < budget_s:
                    with self._failing(policy):
                        self._plays[policy].append(player.play(policy))

    def _active(self) -> list[str]:
        return [policy for policy in POLICIES if policy not in self._failures]

    @contextlib.contextmanager
    def _failing(self, *policies: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            self._failures.update(dict.fromkeys(policies, failure(error)))

    def _row(self, policy: str) -> Row:
        outcome = self._failures.get(policy, {"status": "ok", "reason": ""})
        plays = [] if policy in self._failures else self._plays[policy]
        row: Row = {"policy": policy, **outcome, "rounds": len(plays)}
        for what in _TIMES:
            mine, naive = self._timed(policy, what), self._timed(BASELINE, what)
            judged = judge(naive, mine) if mine and naive and policy != BASELINE else None
            row[f"{what}_s"] = mine.get("median_s", math.nan)
            row[f"{what}_speedup"] = judged.speedup if judged else math.nan
            row[f"{what}_verdict"] = judged.verdict if judged else ""
        reserved = [each for _, each in self.timelines.get(policy, [])] if plays else []
        peak_bytes = row["peak_reserved_bytes"] = max(reserved, default=math.nan)
        row["efficiency"] = self.facts["peak_aligned_bytes"] / (peak_bytes or math.nan)
        for name in _COUNTS:
            counts = [played.counts[name] for played in plays if name in played.counts]
            row[name] = statistics.median_low(counts) if counts else math.nan
        return row

    def _timed(self, policy: str, what: str) -> Row:
        if policy in self._failures:
            return {}
        samples = [getattr(played, f"{what}_s") for played in self._plays[policy]]
        return {
            "measurement": "",
            "median_s": statistics.median(samples),
            "samples_s": samples,
            "rounds": list(range(len(samples))),
        }


def _gains_over_naive(row: Row, naive: Row) -> str:
    gains, costs = [], []
    for what, words in zip(_TIMES, ("allocation", "the whole replay"), strict=True):
        speedup, verdict = row[f"{what}_speedup"], row[f"{what}_verdict"]
        if verdict == "faster":
            gains.append(f"{words} is {units.times(speedup)} as fast")
        elif verdict == "slower":
            costs.append(f"{words} takes {units.times(1 / speedup)} as long")
    more_bytes = row["peak_reserved_bytes"] - naive["peak_reserved_bytes"]
    if abs(more_bytes) > _LEAST_SAVING * naive["peak_reserved_bytes"]:
        text = f"it reserves {units.size(abs(more_bytes))} {'more' if more_bytes > 0 else 'less'}"
        (costs if more_bytes > 0 else gains).append(text)
    if not gains:
        rounds = min(row["rounds"], naive["rounds"])
        shown = "one round" if rounds == 1 else f"{rounds} rounds"
        return "; ".join([f"buys nothing here that {shown} can show", *costs]) + "."
    return ", and ".join(gains) + (f"; but {', and '.join(costs)}." if costs else ".")
