"""`labkit.Suite`."""

import warnings

import pandas as pd

from labkit.bench import reproduce
from labkit.bench.definition import Definition
from labkit.bench.runner import Run, table
from labkit.notices import LabkitWarning
from labkit.results.result_rows import with_command
from labkit.results.store.store import StoreLike, as_store


class Suite(Definition):
    """A benchmark that checks and times several implementations on several inputs.

    Each implementation is a *variant*, and each set of parameters, such as a shape and a dtype, is
    a *case*. Every variant is checked against a reference and timed on every case. Call `run` to
    measure the suite, or pass the suite to `Lab` in a notebook.

    Args:
        name: The name under which the results are recorded.
        cases: The parameters of each case. Give a list of dicts of JSON values, a dict of lists
            that stands for every combination, or the path of a CSV file with a column for each
            parameter.
        inputs: A function that builds the variants' arguments, called as `inputs(**case)`. It
            returns a tuple of arguments, a dict of keyword arguments, or a single argument. The
            random number generators are seeded before it is called.
        variants: A dict from each variant's name to its function, or to a `Variant`.
        baseline: The name of the variant that speed-ups are measured against. None means the first
            variant.
        reference: A function that takes the variants' arguments and returns the correct output.
            Outputs, changed arguments and gradients are all checked against it. None means the
            baseline.
        tolerance: The relative error that is allowed, or a function `tolerance(**case)` that
            returns it. None follows the dtype of the reference's output, with 1e-9 for fp64, 1e-4
            for fp32, 5e-3 for fp16, 2e-2 for bf16 and 0 for integers.
        check: True compares with the reference within `tolerance`, and False compares nothing. A
            function `check(got, want)` takes the place of the tolerance, and rejects a result by
            returning False or raising `AssertionError`.
        backward: If True, each call is a forward pass and a backward pass, and the gradients are
            checked too.
        work: A function `work(**case)` that returns `(flops, bytes, dtype)`, which are the
            floating-point operations of one call, the bytes that it must read and write, and the
            dtype of its arithmetic. They give the throughput and the roofline. An optional fourth
            value is the smaller number of operations that an algorithm such as Winograd's needs.
            None leaves throughput and the roofline out.
        metric: "device" compares device times on a GPU, and "wall" compares wall times. On a CPU,
            all times are wall times.
        note: Text that is recorded and shown with the results.
        device: The device that the variants run on, such as "cpu", "cuda:1" or a `torch.device`.
            None means the current GPU if there is one, and otherwise the CPU.
        filler: The work that runs between samples, outside the timed span, to keep the device's
            clock steady. "spin" is a busy loop, "heavy" is matrix multiplications, and "none" runs
            nothing. "auto" tries all three once in each process, and takes the best.
        cache: "warm" leaves the device's cache alone. "cold" flushes it before each call.
        max_time_s: How long to take samples for, in seconds, for each variant of each case.
        isolate: If True, the variants run in another process. A variant that crashes, hangs or
            breaks the CUDA context then fails alone, and the others are still measured.
        timeout_s: With `isolate`, the seconds that one step may take before it counts as a hang. A
            step is building the inputs, warming a variant up, or one round of samples. None means
            600 seconds.

    Attributes:
        name: The suite's name.
        cases: The cases, as a list of dicts.
        variants: The dict of variants.
        baseline: The name of the baseline.

    Example:
        >>> suite = labkit.Suite(
        ...     "silu",
        ...     cases={"n": [10_000, 1_000_000]},
        ...     inputs=lambda n: torch.randn(n),
        ...     variants={"PyTorch": torch.nn.functional.silu, "mine": lambda x: x * x.sigmoid()},
        ...     device="cpu",
        ... )
        >>> table = suite.run()
    """

    def run(self, *, store: StoreLike = None, profile: bool = False) -> pd.DataFrame:
        """Check and time every variant on every case, and record each case as it finishes.

        A variant that is wrong or raises an error does not stop the run. Its row says what
        happened.

        Args:
            store: Where the results are recorded, as a `Store` or the path of its file. None means
                the default store, which `Store` describes.
            profile: If True, each variant is also profiled after all the timing is done.
                `Store.profiles` returns those profiles.

        Returns:
            A DataFrame with a row for each case and variant, and the columns of `Store.results`.
        """
        store = as_store(store)
        with Run(self, store) as run:
            measured = [run.measure(case) for case in self.cases]
            # After all the timing: a profiler may leave hooks in the GPU's driver.
            for rows in measured if profile else []:
                for failure in run.profile(rows):
                    warnings.warn(failure, LabkitWarning, stacklevel=2)
        results = self._extended(table([row for rows in measured for row in rows]))
        return with_command(results, reproduce.command(self, self.cases, store))

    def __repr__(self) -> str:
        return f"<Suite {self.name!r}: {len(self.cases)} cases × {list(self.variants)}>"
