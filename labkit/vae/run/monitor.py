"""What a runner has done: the figures of `stats()`."""

import statistics
from collections import Counter, deque
from typing import Any

from labkit import fork
from labkit.vae.plan.planner import Plan

_RECENT_CALLS = 1000
_FAST_S, _SLOW_S = 0.1, 1.0  # what feels instant, and what interrupts a train of thought
_CACHES = ("weights", "plans", "graphs")


class Monitor:
    def __init__(self) -> None:
        self.fallback: str | None = None
        self.graph_error: str | None = None
        self.events = Counter[str]()
        self.misses_in_a_row = Counter[str]()  # by cache, up to the last lookup
        self._lock = fork.lock()  # stats are read while another thread works
        self._times_s = deque[float](maxlen=_RECENT_CALLS)
        self._plan: dict[str, Any] | None = None
        self._kernels: str | None = None
        self._peak_bytes = 0

    def looked_up(self, cache: str, hit: bool) -> None:
        self.events[f"{cache} lookups"] += 1
        self.events[f"{cache} hits"] += hit
        self.misses_in_a_row[cache] = 0 if hit else self.misses_in_a_row[cache] + 1

    def planned(self, plan: Plan, precision: str, kernels: str) -> None:
        schedule, chunks, self._kernels = plan.schedule, plan.chunks, kernels
        self._peak_bytes = max(self._peak_bytes, plan.size_bytes)
        self._plan = {
            "precision": precision,
            "batch": plan.batch,
            "tile": plan.tile,
            "chunk": chunks and chunks.length,
            "size_bytes": plan.size_bytes,
            "spilled_bytes": schedule.host_bytes if schedule else 0,
            "why": plan.why,
        }

    def called(self, time_s: float, fallback: str | None) -> None:
        with self._lock:
            self._times_s.append(time_s)
            self.events["calls"] += 1
            self.fallback = fallback
            if fallback is not None:
                self._plan = self._kernels = None

    def stats(self) -> dict[str, Any]:
        with self._lock:
            times_s, events = list(self._times_s), self.events
        return {
            "calls": events["calls"],
            "fallback": self.fallback,
            "kernels": self._kernels,
            "graph_error": self.graph_error,
            "time": _time_statistics(times_s),
            "plan": self._plan and dict(self._plan),
            "peak_bytes": self._peak_bytes,
            "retries": {cause: events[cause] for cause in ("overflow", "out_of_memory")},
            "caches": {
                "hit_rate": self._hit_rate(*_CACHES),
                **{cache: self._hit_rate(cache) for cache in _CACHES},
            },
        }

    def _hit_rate(self, *caches: str) -> float | None:
        hits, lookups = (
            sum(self.events[f"{cache} {what}"] for cache in caches) for what in ("hits", "lookups")
        )
        return hits / lookups if lookups else None


def _time_statistics(times_s: list[float]) -> dict[str, Any]:
    measures: dict[str, Any] = {
        "mean_s": statistics.fmean,
        "median_s": statistics.median,
        "min_s": min,
        "max_s": max,
        "std_s": statistics.pstdev,
    }
    fast = sum(time_s < _FAST_S for time_s in times_s)
    slow = sum(time_s >= _SLOW_S for time_s in times_s)
    figures = {name: measure(times_s) if times_s else None for name, measure in measures.items()}
    return {**figures, "fast": fast, "medium": len(times_s) - fast - slow, "slow": slow}
