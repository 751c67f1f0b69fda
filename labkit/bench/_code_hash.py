"""A short hash of what a variant does. Comments, line numbers and file names do not enter it."""

import dis
import functools
import hashlib
import os
import site
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

Namespace = dict[str, Any]

_CONSTANT = bool | int | float | complex | str | bytes | None
_LIBRARIES = ("labkit", "torch", "triton", "numpy")  # even where they are built from source


def code_hash(fn: object) -> str:
    return hashlib.sha256("\0".join(_parts(fn, {})).encode(errors="replace")).hexdigest()[:12]


def reached(fn: object) -> list[object]:
    """The functions, classes and modules that enter its hash."""
    seen: dict[int, object] = {}
    for _ in _parts(fn, seen):
        pass
    return list(seen.values())


def is_users(namespace: Mapping[str, Any]) -> bool:
    """A notebook, or a file that is not installed. A library is covered by its version."""
    if str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES:
        return False
    path = namespace.get("__file__")
    if path is None:
        return namespace.get("__spec__") is None  # or it is built in
    return not _is_installed(str(path))


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, its comprehensions and its inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _parts(first: object, seen: dict[int, object]) -> Iterator[str]:
    stack = [first]  # a large project's calls go deeper than Python's recursion may
    while stack:
        thing = stack.pop()
        if isinstance(thing, _CONSTANT):
            yield repr(thing)
        elif isinstance(thing, frozenset):  # its order changes from one process to the next
            yield from sorted("".join(_parts(item, seen)) for item in thing)
        elif isinstance(thing, tuple):
            stack += reversed(thing)
        elif isinstance(thing, CodeType):
            stack.append((thing.co_code, thing.co_names, thing.co_consts))
        elif isinstance(thing, ModuleType) and is_users(vars(thing)):
            seen[id(thing)] = thing
            yield _binary_digest(thing)
        elif not callable(thing) and not _is_kernel(thing):
            yield type(thing).__qualname__  # data, which may change from call to call
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            stack.append(_behaviour(thing))


def _behaviour(fn: Any) -> object:
    if isinstance(fn, functools.partial):
        return fn.func, fn.args, tuple(sorted(fn.keywords.items()))
    if isinstance(fn, MethodType):
        owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
        return fn.__func__, _methods(owner)
    if hasattr(fn, "__wrapped__"):
        return getattr(fn, "__code__", None), fn.__wrapped__
    if isinstance(fn, FunctionType):
        # Helpers beside the variant are part of it.
        names = [name for code in nested(fn.__code__) for name in code.co_names]
        helpers = tuple(
            value
            for value in map(fn.__globals__.get, names)
            if isinstance(value, FunctionType) and value.__module__ == fn.__module__
        )
        keywords = tuple(sorted((fn.__kwdefaults__ or {}).items()))
        closure = tuple(map(_contents, fn.__closure__ or ()))
        return fn.__code__, fn.__defaults__, keywords, closure, helpers, _used(fn, names, closure)
    if _is_kernel(fn):
        configs = tuple(map(str, getattr(fn, "configs", ())))
        return fn.fn, configs, tuple(getattr(fn, "values", {}).values())
    if type(fn).__name__ == "CustomOpDef":
        return fn._init_fn, tuple(fn._backend_fns), getattr(fn, "_backward_fn", None)
    if isinstance(fn, type) and (methods := _methods(fn)):
        return fn.__qualname__, methods
    if hasattr(fn, "__qualname__"):  # a builtin or a class
        return getattr(fn, "__module__", None), fn.__qualname__
    layers = fn.modules() if isinstance(fn, torch.nn.Module) else [fn]
    own = tuple(map(_methods, dict.fromkeys(map(type, layers))))
    return type(fn).__qualname__, getattr(fn, "forward", type(fn).__call__), own


def _used(fn: FunctionType, names: list[str], closure: tuple[object, ...]) -> tuple[object, ...]:
    """What else a user's function takes from its globals: constants, kernels and other files."""
    if not is_users(fn.__globals__):
        return ()
    loaded, changed = _global_names(fn.__code__)
    values = [fn.__globals__[name] for name in loaded if name in fn.__globals__]
    values += [value for value in closure if isinstance(value, ModuleType)]
    found, modules = list[object](), set[ModuleType]()
    for value in values:  # it grows, for `package.module.function`
        if isinstance(value, ModuleType):
            if is_users(inner := vars(value)) and value not in modules:
                modules.add(value)
                found.append(value)
                values += [inner[name] for name in names if name in inner and name not in changed]
        elif type(value).__name__ == "constexpr":
            found.append(value.value)
        elif isinstance(value, _CONSTANT | tuple) or _is_users_code(value):
            found.append(value)
    return tuple(found)


@functools.lru_cache(maxsize=2**14)
def _global_names(code: CodeType) -> tuple[list[str], set[str]]:
    """Those that it only reads, and those that it may assign, such as a counter."""
    steps = [step for each in nested(code) for step in dis.get_instructions(each)]
    changed = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    loaded = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return [name for name in loaded if name not in changed], changed


def _is_users_code(value: Any) -> bool:
    if isinstance(value, functools.partial) or type(value).__name__ == "CustomOpDef":
        return True
    if not callable(value) and not _is_kernel(value):
        return False
    while _is_kernel(value) or hasattr(value, "__wrapped__"):
        value = value.fn if _is_kernel(value) else value.__wrapped__
    if isinstance(value, FunctionType | MethodType):
        return is_users(getattr(value, "__globals__", {"__name__": "labkit"}))
    kind = value if isinstance(value, type) else type(value)
    return isinstance(value, torch.nn.Module) or bool(_methods(kind))


def _is_kernel(value: object) -> bool:
    """Triton's, or its autotuner or heuristics around one. By name, since Triton is optional."""
    return type(value).__module__.startswith("triton.") and hasattr(value, "fn")


def _methods(kind: type) -> tuple[FunctionType, ...]:
    """Those that a user wrote."""
    members = (each for base in kind.__mro__ for each in vars(base).values())
    functions = (
        each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in members
    )
    return tuple(
        fn for fn in functions if isinstance(fn, FunctionType) and is_users(fn.__globals__)
    )


@functools.cache
def _binary_digest(module: ModuleType) -> str:
    """For an extension, such as one of `load_inline`. Once, since it cannot be loaded again."""
    path = Path(vars(module).get("__file__") or "")
    if path.suffix not in (".so", ".pyd") or not path.is_file():
        return "module"
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def _is_installed(path: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(map(Path(path).resolve().is_relative_to, map(os.path.realpath, folders)))


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
