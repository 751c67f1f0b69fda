"""How well reruns of one function agree, by the way that it is timed."""

import contextlib
import functools
from collections.abc import Callable

import pandas as pd

from labkit import devices
from labkit.bench.check.arguments import Arguments
from labkit.bench.definition import Definition
from labkit.bench.source.code_hash import keeping_hashes
from labkit.bench.variants.variant import as_variant
from labkit.errors import InputError
from labkit.results.cases import label
from labkit.timing.timer import exclusive, measure

# For each rerun; do_bench takes 0.125 s. A CPU seldom converges, and would always use all of it.
_MAX_TIME_S = {"cuda": 0.6, "cpu": 0.3}


def rerun(suite: Definition, reruns: int) -> pd.DataFrame:
    """The baseline's median on each case, `reruns` times with each method."""
    if type(reruns) is not int or reruns < 2:
        raise InputError(f"reruns must be a whole number from 2 up, not {reruns!r}")
    rows, baseline = [], as_variant(suite.variants[suite.baseline])
    with exclusive(suite._device), keeping_hashes(suite._functions()):
        for case in suite.cases:
            with contextlib.closing(Arguments(suite, case)) as arguments:
                fn = arguments.prepared(baseline).bind(baseline)
                for method, median_s in _methods(suite).items():
                    rows += [(label(case), method, index, median_s(fn)) for index in range(reruns)]
    table = pd.DataFrame(rows, columns=["case", "method", "rerun", "median_s"])
    return table.assign(device=devices.name(suite._device))


def summarize(table: pd.DataFrame) -> pd.DataFrame:
    """By case and method: the median, and the range of the reruns as a share of it."""
    times = table.groupby(["case", "method"], sort=False)["median_s"]
    middle = times.median()
    return pd.DataFrame({"median_s": middle, "range": (times.max() - times.min()) / middle})


def _methods(suite: Definition) -> dict[str, Callable[[Callable[[], object]], float]]:
    def labkit_s(fn: Callable[[], object], filler: str, cache: str = "warm") -> float:
        time_s = min(_MAX_TIME_S[suite._device.type], suite._settings.max_time_s)
        return measure(fn, suite._device, filler=filler, cache=cache, max_time_s=time_s).median

    methods: dict[str, Callable[[Callable[[], object]], float]] = {
        "stabilized": functools.partial(labkit_s, filler="auto"),
        "unstabilized": functools.partial(labkit_s, filler="none"),
    }
    if devices.has_triton(suite._device):
        from triton.testing import do_bench

        # do_bench flushes the cache, so it gets a peer that does too.
        methods["stabilized, cold"] = functools.partial(labkit_s, filler="auto", cache="cold")
        methods["do_bench, cold"] = lambda fn: do_bench(fn, return_mode="median") / 1e3
    return methods
