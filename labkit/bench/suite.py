"""`labkit.Suite`."""

import warnings

import pandas as pd

from labkit.bench import reproduce
from labkit.bench.definition import Definition
from labkit.bench.runner import Run, table
from labkit.results.result_rows import with_command
from labkit.results.store.store import StoreLike, as_store


class Suite(Definition):
    """Cases × variants.

    `cases` are dicts, a dict of lists for every combination, or the path of a CSV with a column for
    each parameter. `inputs(**case)` builds the arguments of every variant: a tuple, a dict of
    keywords, or a single value. Speed-ups are against `baseline`, by default the first variant.
    A variant is a function, or a `Variant`, which adds a setup and settings to tune.

    Outputs, changed arguments and gradients are checked against `reference(*arguments)`, by default
    the baseline, within `tolerance`: a relative error, or a function of the case that gives one.
    `check` may be False, or a function `check(got, want)` that judges in its place. With
    `backward`, each call is a forward and a backward pass.

    `work(**case)` gives the FLOP, the bytes moved and the dtype, for throughput and the roofline.
    `metric` is "device" or "wall". `note` is shown with the results. The other options are those of
    `measure`.

    With `isolate`, the variants run in another process. One that crashes, breaks the GPU's context
    or takes over `timeout_s` for a step then costs only its row.
    """

    def run(self, *, store: StoreLike = None, profile: bool = False) -> pd.DataFrame:
        """Measure every case, record each as it ends, and return a row per case and variant.

        With `profile`, each variant is then profiled, and `Store.profiles` has the profiles.
        """
        store = as_store(store)
        with Run(self, store) as run:
            measured = [run.measure(case) for case in self.cases]
            # After all the timing: a profiler may leave hooks in the GPU's driver.
            for rows in measured if profile else []:
                for failure in run.profile(rows):
                    warnings.warn(failure, stacklevel=2)
        results = self._extended(table([row for rows in measured for row in rows]))
        return with_command(results, reproduce.command(self, self.cases, store))

    def __repr__(self) -> str:
        return f"<Suite {self.name!r}: {len(self.cases)} cases × {list(self.variants)}>"
