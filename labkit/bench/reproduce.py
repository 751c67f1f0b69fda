"""The shell command that measures a suite again, for whoever doubts a table."""

import ast
import functools
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from labkit.bench.definition import Definition, Origin
from labkit.results.cases import Case
from labkit.results.store.store import Store

_P = ParamSpec("_P")
_S = TypeVar("_S", bound=Definition)

_STORE = "runs.sqlite"
_LONGEST_PROGRAM = 4000


def reproducible(build: Callable[_P, _S]) -> Callable[_P, _S]:
    """For a function in `labkit.suites`: its suite remembers how it was asked for."""

    @functools.wraps(build)
    def remembering(*args: _P.args, **options: _P.kwargs) -> _S:
        suite, defaults = build(*args, **options), build.__kwdefaults__ or {}
        given = {key: _plain(value) for key, value in options.items() if value is not defaults[key]}
        suite._origin = Origin(build.__name__, given, list(suite.cases), dict(suite.variants))
        return suite

    return remembering


def command(suite: Definition, cases: Sequence[Case], store: Store) -> str:
    """Up to the two names. A suite that no command can build is read back from its store."""
    origin = suite._origin
    if origin is None or origin.variants != suite.variants:
        return store._command(suite.name)
    if origin.cases == cases and origin.options in ({}, {"quick": True}):
        return of_shipped(f"{origin.function} --quick" if origin.options else origin.function)
    options = ", ".join(f"{key}={_literal(value)}" for key, value in origin.options.items())
    steps = ["import labkit", f"suite = labkit.suites.{origin.function}({options})"]
    if origin.cases != cases:
        steps.append(f"suite.cases = {_literal(list(cases))}")
    program = "; ".join([*steps, f'suite.run(store="{_STORE}")'])
    try:
        ast.literal_eval(_literal([origin.options, *cases]))
    except (ValueError, SyntaxError):  # such as a model, given as the checkpoint
        return store._command(suite.name)
    if len(program) > _LONGEST_PROGRAM:
        return store._command(suite.name)
    return f"python -c {shlex.quote(program)}\nlabkit compare {_STORE}"


def of_shipped(arguments: str) -> str:
    return f"labkit run {arguments} --store {_STORE}\nlabkit compare {_STORE}"


def _plain(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike | torch.device) else value


def _literal(value: Any) -> str:
    """With double quotes where that is safe, since the shell's are single."""
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')
