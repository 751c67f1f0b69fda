"""The suite that a command line or an optimization plan names."""

import copy
import dataclasses
import runpy
import sys
import traceback
from pathlib import Path

from labkit import _shipped, _text, suites
from labkit._errors import InputError, one_line
from labkit.bench._plan_file import read_plan
from labkit.bench._scorecard import Scorecard
from labkit.bench._suite import Suite
from labkit.suites import _options

_QUICK_CASES = 2


def find(name: str, *, quick: bool) -> Suite:
    if name in suites.__all__:
        return getattr(suites, name)(quick=quick)
    if not name.lower().endswith(".py"):
        raise InputError(
            f"there is no suite {name!r}: give {', '.join(suites.__all__)} or a .py file"
        )
    suite = _from_file(Path(name))
    return _quickened(suite) if quick else suite


def scorecard(plan: object, suite: Suite | None, *, quick: bool) -> Scorecard:
    """`plan` is a shipped name or a path. It names its suite, unless `suite` is given."""
    shipped = _shipped.plans()
    path = shipped[plan] if isinstance(plan, str) and plan in shipped else _text.as_path(plan)
    read = read_plan(path)
    if suite is not None:
        return Scorecard(read, _quickened(suite) if quick else suite)
    if read.suite is None:
        raise InputError(f'{path} names no suite: add suite = "my_suite.py", or pass a suite')
    name = str(path.parent / read.suite) if read.suite.lower().endswith(".py") else read.suite
    return Scorecard(read, find(name, quick=quick))


def _quickened(suite: Suite) -> Suite:
    suite = copy.copy(suite)
    suite.cases = suite.cases[:_QUICK_CASES]
    time_s = min(suite._settings.max_time_s, _options.max_time_s(quick=True))
    suite._settings = dataclasses.replace(suite._settings, max_time_s=time_s)
    return suite


def _from_file(path: Path) -> Suite:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` does, for its own imports
    try:
        names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {one_line(error)}") from error
    found = {name: value for name, value in names.items() if isinstance(value, Suite)}
    if "suite" in found or len(set(map(id, found.values()))) == 1:
        return found.get("suite") or next(iter(found.values()))
    if not found:
        raise InputError(f"{path} assigns no labkit.Suite to a variable")
    raise InputError(f"{path} has several suites ({', '.join(found)}): name one of them `suite`")
