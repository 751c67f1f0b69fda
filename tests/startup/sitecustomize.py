"""For every Python that a test starts. Importing torch and diffusers makes a million objects that
last, and by default the collector's walks over them take as long as the import."""

import gc
import os
import sys
from importlib.machinery import PathFinder

gc.set_threshold(100_000)

# No test asserts a speed, so the programs that tests start need not wait for precise times.
HURRIED = {
    "labkit.timing.stabilize": {"_MAX_SETTLE_S": 0.0, "_TRIAL_SAMPLES": 4},
    "labkit.timing.roofline": {
        "_MAX_TIME_S": 0.02,
        "_UNCACHED_BYTES": {"cpu": 2**24, "cuda": 2**30},
    },
    "labkit.suites.vae.decode": {
        "_QUICK_SIZES": {"cpu": ((32, 32), (48, 32)), "cuda": ((256, 256),)},
        "_SD_CPU_TIME_S": 0.02,
    },
    "labkit.suites.suite_options": {"_QUICK_TIME_S": 0.02},
}


class Hurrying:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in HURRIED or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            assert HURRIED[name].keys() <= vars(module).keys()
            vars(module).update(HURRIED[name])

        spec.loader.exec_module = exec_module
        return spec


if "PYTEST_CURRENT_TEST" in os.environ:  # not pytest's own workers
    sys.meta_path.insert(0, Hurrying)
    # An optional check of URLs in jsonschema, which takes two seconds to build its grammar.
    sys.modules["rfc3987_syntax"] = None
