"""The suite that a command line or an optimization plan names."""

import copy
import dataclasses
import functools
import inspect
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from labkit import package_data, suites, text_files
from labkit.bench.definition import NoSuite
from labkit.bench.source.locations import naming_the_line
from labkit.bench.studies.plan_file import read_plan
from labkit.bench.studies.scorecard import Scorecard
from labkit.bench.suite import Suite
from labkit.errors import InputError, require_choice
from labkit.suites import suite_options

_QUICK_CASES = 2


def find(
    name: str,
    *,
    quick: bool,
    variants: Sequence[str] = (),
    parameters: Mapping[str, str] | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
) -> Suite:
    if is_file(name):
        if parameters:
            raise InputError("-p sets a shipped suite's options, and a file has none")
        suite, name = _from_file(Path(name)), os.path.abspath(name)
        suite = quickened(suite) if quick else copy.copy(suite)
        suite._folder = Path(name).resolve().parent
    else:
        suite = _shipped(name, parameters or {}, quick)
    suite._set_isolation(isolate, timeout_s)
    suite._keep(variants)
    suite._recipe = functools.partial(
        find, name, quick=quick, variants=variants, parameters=parameters
    )
    return suite


def is_file(name: str) -> bool:
    """Or else it is a shipped suite."""
    if name in suites.__all__:
        return False
    if not name.lower().endswith(".py"):
        raise InputError(
            f"there is no suite {name!r}: give {', '.join(suites.__all__)} or a .py file"
        )
    if not os.path.isfile(name):
        raise InputError(f"there is no file {name}")
    return True


def scorecard(plan: object, suite: Suite | None, *, quick: bool) -> Scorecard:
    """`plan` is a shipped name or a path. It names its suite, unless `suite` is given."""
    shipped = package_data.plans()
    path = shipped[plan] if isinstance(plan, str) and plan in shipped else text_files.as_path(plan)
    read = read_plan(path)
    if suite is not None:
        return Scorecard(read, quickened(suite) if quick else suite)
    if read.suite is None:
        raise InputError(f'{path} names no suite: add suite = "my_suite.py", or pass a suite')
    name = str(path.parent / read.suite) if read.suite.lower().endswith(".py") else read.suite
    return Scorecard(read, find(name, quick=quick))


def quickened(suite: Suite) -> Suite:
    suite = copy.copy(suite)
    suite.cases = suite.cases[:_QUICK_CASES]
    time_s = min(suite._settings.max_time_s, suite_options.max_time_s(quick=True))
    suite._settings = dataclasses.replace(suite._settings, max_time_s=time_s)
    if (recipe := suite._recipe) is not None:
        suite._recipe = lambda: quickened(recipe())  # type: ignore[arg-type]
    return suite


def _shipped(name: str, parameters: Mapping[str, str], quick: bool) -> Suite:
    build = getattr(suites, name)
    options = inspect.signature(build).parameters
    for key in parameters:
        require_choice(f"an option of {name}", key, options)
    given = {key: text_files.typed(value) for key, value in parameters.items()}
    return build(**{"quick": quick} | given)


def _from_file(path: Path) -> Suite:
    folder, filename = str(path.resolve().parent), os.path.abspath(path)
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)  # as `python FILE` does, for its own imports
    with naming_the_line(filename, path):
        names = runpy.run_path(filename)
    found = {name: value for name, value in names.items() if isinstance(value, Suite)}
    if "suite" in found or len(set(map(id, found.values()))) == 1:
        return found.get("suite") or next(iter(found.values()))
    if not found:
        raise NoSuite(f"{path} assigns no labkit.Suite to a variable")
    raise InputError(f"{path} has several suites ({', '.join(found)}): name one of them `suite`")
