"""A short hash of what a variant does. Comments, line numbers and file names do not enter it."""

import functools
import hashlib
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType


def code_hash(fn: object) -> str:
    return hashlib.sha256("\0".join(_parts(fn, set())).encode()).hexdigest()[:12]


def _parts(thing: object, seen: set[int]) -> Iterator[str]:
    if thing is None or isinstance(thing, bool | int | float | complex | str | bytes):
        yield repr(thing)
    elif isinstance(thing, frozenset):  # its order changes from one process to the next
        yield from sorted("".join(_parts(item, seen)) for item in thing)
    elif isinstance(thing, tuple):
        for item in thing:
            yield from _parts(item, seen)
    elif isinstance(thing, CodeType):
        yield from _parts((thing.co_code, thing.co_names, thing.co_consts), seen)
    elif not callable(thing):
        yield type(thing).__qualname__  # data, which may change from call to call
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield from _parts(_behaviour(thing), seen)


def _behaviour(fn: object) -> object:
    if isinstance(fn, functools.partial):
        return fn.func, fn.args, tuple(sorted(fn.keywords.items()))
    if isinstance(fn, MethodType):
        return fn.__func__
    if hasattr(fn, "__wrapped__"):
        return getattr(fn, "__code__", None), fn.__wrapped__
    if isinstance(fn, FunctionType):
        # Helpers beside the variant are part of it. A library's are covered by its version.
        helpers = tuple(
            value
            for value in map(fn.__globals__.get, _names(fn.__code__))
            if isinstance(value, FunctionType) and value.__module__ == fn.__module__
        )
        keywords = tuple(sorted((fn.__kwdefaults__ or {}).items()))
        closure = tuple(map(_contents, fn.__closure__ or ()))
        return fn.__code__, fn.__defaults__, keywords, closure, helpers
    if hasattr(fn, "__qualname__"):  # a builtin or a class
        return getattr(fn, "__module__", None), fn.__qualname__
    return type(fn).__qualname__, getattr(fn, "forward", type(fn).__call__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _names(constant)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
