"""Which of an op's default arguments a function gets. Each variant has its own answer."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any

from labkit.bench.definition import Mixed
from labkit.bench.variants.variant import keywords_of, parameters_of

POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def with_defaults(fn: Callable[..., Any], given: Mixed, taken: Collection[str]) -> Mixed:
    """Those that it needs or names. Its parameters in `taken` get their values elsewhere."""
    if not (given.trailing or given.optional):
        return given
    inner = fn.func if isinstance(fn, functools.partial) else fn
    taken = {*taken, *given.keywords, *(fn.keywords if isinstance(fn, functools.partial) else ())}
    parameters = parameters_of(fn)
    if parameters is None or any(each.kind == each.VAR_POSITIONAL for each in parameters):
        names = [] if _is_pytorchs(inner) else list(given.trailing)
    else:
        free = [each for each in parameters if each.kind in POSITIONAL][len(given.positional) :]
        names = [each.name for each in free if each.default is inspect.Parameter.empty]
    wanted = itertools.takewhile(lambda n: n not in taken and n not in given.optional, names)
    filled = dict(zip(given.trailing, wanted, strict=False))
    positional = (*given.positional, *(given.trailing[name] for name in filled))
    named = keywords_of(fn, after=len(positional)) - taken - filled.keys()
    keywords = {n: value for n, value in (given.trailing | given.optional).items() if n in named}
    return Mixed(positional, given.keywords | keywords)


def _is_pytorchs(fn: object) -> bool:
    """Its functions have the defaults already. A method of Tensor has no module."""
    return (getattr(fn, "__module__", None) or "torch").partition(".")[0] == "torch"
