"""What runs inside a version's process: loading the suite there, and making its rows."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable

from labkit import git
from labkit.bench.commits import imports, redirection
from labkit.bench.commits.checkout import Checkout
from labkit.bench.definition import Definition, NoSuite
from labkit.bench.runner import Station
from labkit.bench.source.code_hash import reached
from labkit.bench.source.user_values import is_users_class
from labkit.bench.sweep import Outline, outline_of
from labkit.errors import InputError
from labkit.results.cases import Case
from labkit.results.result_rows import Row

Loader = Callable[[str], Definition]  # from a file's path

_NOTHING_OF_ITS_OWN = "it has no such suite, and today's uses none of its code"


def load(loader: Loader, checkout: Checkout, variants: list[str], time_share: float) -> Definition:
    sys.dont_write_bytecode = True
    os.chdir(checkout.directory)
    redirection.install(checkout.work_tree, checkout.root, checkout.scratch)
    if checkout.is_work_tree:
        suite = loader(str(checkout.file))
    else:
        for name in os.environ.keys() - git.environment().keys():
            del os.environ[name]
        # PyTorch builds an extension under its name alone, and would overwrite today's.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(checkout.scratch / ".extensions")
        suite = _at_commit(loader, checkout)
        variants = [name for name in variants if name in suite.variants] or variants
    suite._keep(variants)
    time_s = suite._settings.max_time_s * time_share
    suite._settings = dataclasses.replace(suite._settings, max_time_s=time_s)
    suite._isolate, suite._folder = False, checkout.root  # this process is its isolation
    return suite


def outline(suite: Definition, begin: object) -> Outline:
    return outline_of(suite)


def rows(
    suite: Definition,
    begin: object,
    checkout: Checkout,
    outcomes: dict[str, Row],
    case: Case,
    run: str,
) -> list[Row]:
    station = _station(suite)
    if not checkout.is_work_tree:
        station.environment["dirty"] = False  # whatever the build has changed
        is_timed = any(outcome.get("n") for outcome in outcomes.values())
        if is_timed and (reason := _why_not_the_commits(checkout)):
            outcomes = {name: {"status": "error", "reason": reason} for name in outcomes}
    found = station.rows_of(outcomes, case, run)
    return [row | {"reason": checkout.plainly(row["reason"])} for row in found]


_station = functools.cache(Station)


def _at_commit(loader: Loader, checkout: Checkout) -> Definition:
    """Today's cases, inputs and reference, with the commit's code wherever the file holds code."""
    if checkout.own_file in (None, checkout.file):
        return loader(str(checkout.file))
    try:
        suite = loader(str(checkout.file))
    except InputError:  # such as an import that came later
        return loader(str(checkout.own_file))
    uses_commit = _uses_code_of(checkout)
    try:
        own = loader(str(checkout.own_file))  # last, so that the ops that it registers count
    except NoSuite:
        if not uses_commit:
            raise InputError(_NOTHING_OF_ITS_OWN) from None
        return suite
    if not uses_commit:
        suite.variants, suite.baseline = own.variants, own.baseline
    suite.variants = {name: own.variants.get(name, fn) for name, fn in suite.variants.items()}
    # A model whose class is in the file reaches the variants through `inputs`.
    if any(map(_is_defined_in_suite_file, reached(suite.inputs))):
        suite.inputs = own.inputs
    return suite


def _is_defined_in_suite_file(thing: object) -> bool:
    kind = thing if isinstance(thing, type) else type(thing)
    return is_users_class(kind) and kind.__module__ not in sys.modules


def _why_not_the_commits(checkout: Checkout) -> str:
    """Asked after a trial, since a variant may import or load its code when it is first called."""
    if reasons := redirection.strays(checkout.scratch):
        return reasons[0]
    for file in redirection.loaded_files(checkout.scratch):
        if imports.is_code_of(checkout.work_tree, file, but_not=checkout.scratch):
            return f"it loads today's {os.path.relpath(file, checkout.work_tree)}"
    return "" if checkout.own_file or _uses_code_of(checkout) else _NOTHING_OF_ITS_OWN


def _uses_code_of(checkout: Checkout) -> bool:
    files = redirection.loaded_files(checkout.scratch)
    return checkout.names_code or any(imports.is_code_of(checkout.root, file) for file in files)
