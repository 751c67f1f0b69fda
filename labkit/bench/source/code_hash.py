"""A short hash of what a variant does. Comments, line numbers and file names do not enter it."""

import contextlib
import dis
import functools
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from labkit.bench.source.user_values import is_plain_value, is_record, is_users, is_users_class
from labkit.bench.variants.variant import Variant

Namespace = dict[str, Any]

_MOST_SETTINGS, _MOST_NESTING = 1000, 8  # a larger container holds data, and no settings
# By a container's id: its digest after the calls that filled it, and its digest before them.
_filled: dict[int, tuple[str, str]] = {}


class _Contents(NamedTuple):
    """A container's items or an object's attributes, which are settings, or else a cache."""

    owner: Any


def code_hash(fn: object) -> str:
    return hashlib.sha256("\0".join(_parts(fn, {})).encode(errors="replace")).hexdigest()[:12]


def reached(fn: object) -> list[object]:
    """The functions, classes and modules that enter its hash."""
    return [thing for thing in _reached(fn) if not isinstance(thing, _Contents)]


def captured(fn: object) -> dict[str, object]:
    """What it works with besides its arguments, by the name that its code uses."""
    named: list[tuple[str, object]] = []
    for thing in reached(fn):
        if isinstance(thing, functools.partial):
            named += [*(("a bound argument", each) for each in thing.args), *thing.keywords.items()]
        elif isinstance(thing, FunctionType):
            cells = map(_contents, thing.__closure__ or ())
            named += zip(thing.__code__.co_freevars, cells, strict=True)
            if is_users(names := thing.__globals__):
                named += [(n, names[n]) for n in _global_names(thing.__code__)[0] if n in names]
                named += [("a default", each) for each in thing.__defaults__ or ()]
                named += (thing.__kwdefaults__ or {}).items()
        elif not isinstance(owner := getattr(thing, "__self__", thing), type | ModuleType):
            named.append((type(owner).__name__, owner))
    found: dict[str, object] = {}
    for name, value in named:
        found[name if found.get(name, value) is value else f"{name} ({len(found)})"] = value
    return found


@contextlib.contextmanager
def keeping_hashes(functions: Iterable[object]) -> Iterator[None]:
    """While they run. What they put in a cache, a log or a counter meanwhile is no edit."""
    things = (thing for fn in functions for thing in _reached(fn))
    before = [(thing, _settled(thing, {})) for thing in things if isinstance(thing, _Contents)]
    try:
        yield
    finally:
        for contents, digest in before:
            if (now := _digest(contents, {}, 0)) != digest:
                _filled[id(contents.owner)] = now, digest


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, its comprehensions and its inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _reached(fn: object) -> list[object]:
    seen: dict[object, object] = {}
    for _ in _parts(fn, seen):
        pass
    return list(seen.values())


def _parts(first: object, seen: dict[object, object], depth: int = 0) -> Iterator[str]:
    stack = [first]  # a large project's calls go deeper than Python's recursion may
    while stack:
        thing = stack.pop()
        if is_plain_value(thing):
            yield repr(thing)
        elif isinstance(thing, frozenset):  # its order changes from one process to the next
            yield from sorted("".join(_parts(item, seen, depth)) for item in thing)
        elif isinstance(thing, _Contents):
            if (key := ("contents", id(thing.owner))) not in seen:
                seen[key] = thing
                yield _digest(thing, seen, depth) if depth else _settled(thing, seen)
        elif isinstance(thing, dict | list | set):
            stack.append(_Contents(thing))
        elif isinstance(thing, tuple):
            stack += reversed(thing)
        elif isinstance(thing, CodeType):
            stack.append((thing.co_code, thing.co_names, thing.co_consts))
        elif isinstance(thing, ModuleType) and is_users(vars(thing)):
            seen[id(thing)] = thing
            yield _binary_digest(thing)
        elif isinstance(thing, Variant):
            seen[id(thing)] = thing
            stack.append((thing.fn, thing.setup, *(tuple(each.items()) for each in thing.settings)))
        elif not callable(thing) and is_record(thing):
            stack += [type(thing), _Contents(thing)]
        elif not callable(thing) and not _is_kernel(thing):
            yield type(thing).__qualname__  # data, which may change from call to call
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            stack.append(_behaviour(thing))


def _settled(contents: _Contents, seen: dict[object, object]) -> str:
    """Its digest, less what calls have put in it. What it holds is added to `seen`."""
    inner: dict[object, object] = {}
    digest = _digest(contents, inner, 0)
    # Under keys of their own: what a cache holds must not hide anything from the rest of the hash.
    seen.update({("inside", key): x for key, x in inner.items() if not isinstance(x, _Contents)})
    after, before = _filled.get(id(contents.owner), ("", ""))
    return before if digest == after else digest


def _digest(contents: _Contents, seen: dict[object, object], depth: int) -> str:
    owner: Any = contents.owner
    if isinstance(owner, torch.nn.Module):
        items: Any = [item for layer in owner.modules() for item in _public_settings(layer)]
    elif isinstance(owner, type):
        items = [item for base in owner.__mro__ for item in _public_settings(base)]
    else:
        items = owner if isinstance(owner, dict | list | set) else vars(owner)
        if len(items) > _MOST_SETTINGS or depth > _MOST_NESTING:
            return "data"
        items = list(items.items()) if isinstance(items, dict) else items
    parts = _parts(frozenset(items) if isinstance(items, set) else tuple(items), seen, depth + 1)
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def _public_settings(owner: object) -> list[tuple[str, object]]:
    return [
        (name, value)
        for name, value in vars(owner).items()
        if not name.startswith("_")
        and (is_plain_value(value) or isinstance(value, tuple | dict | list) or is_record(value))
    ]


def _behaviour(fn: Any) -> object:
    if isinstance(fn, functools.partial):
        return fn.func, fn.args, tuple(sorted(fn.keywords.items()))
    if isinstance(fn, MethodType):
        owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
        return fn.__func__, _methods(owner), _attributes(fn.__self__)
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
        assigned = _global_names(fn.__code__)[1]
        cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        closure = tuple(_contents(cell) for name, cell in cells if name not in assigned)
        return fn.__code__, fn.__defaults__, keywords, closure, helpers, _used(fn, names, closure)
    if _is_kernel(fn):
        configs = tuple(map(str, getattr(fn, "configs", ())))
        return fn.fn, configs, tuple(getattr(fn, "values", {}).values())
    if type(fn).__name__ == "CustomOpDef":
        return fn._init_fn, tuple(fn._backend_fns), getattr(fn, "_backward_fn", None)
    if isinstance(fn, type) and ((methods := _methods(fn)) or is_users_class(fn)):
        return fn.__qualname__, methods, _attributes(fn)
    if hasattr(fn, "__qualname__"):  # a builtin or a class
        return getattr(fn, "__module__", None), fn.__qualname__
    layers = fn.modules() if isinstance(fn, torch.nn.Module) else [fn]
    own = tuple(map(_methods, dict.fromkeys(map(type, layers))))
    return type(fn).__qualname__, getattr(fn, "forward", type(fn).__call__), own, _attributes(fn)


def _attributes(owner: Any) -> tuple[object, ...]:
    if isinstance(owner, type):
        has_settings = is_users_class(owner) and any(map(_public_settings, owner.__mro__))
    else:
        has_settings = isinstance(owner, torch.nn.Module) or is_record(owner)
    return (_Contents(owner),) if has_settings else ()


def _used(fn: FunctionType, names: list[str], closure: tuple[object, ...]) -> tuple[object, ...]:
    """What else a user's function takes from its globals: constants, kernels and other files."""
    if not is_users(fn.__globals__):
        return ()
    loaded, changed = _global_names(fn.__code__)
    values = [(name, fn.__globals__[name]) for name in loaded if name in fn.__globals__]
    values += [("", value) for value in closure if isinstance(value, ModuleType)]
    found, modules = list[object](), set[ModuleType]()
    for name, value in values:  # it grows, for `package.module.function`
        if isinstance(value, ModuleType):
            if is_users(inner := vars(value)) and value not in modules:
                modules.add(value)
                found.append(value)
                values += [(n, inner[n]) for n in names if n in inner and n not in changed]
        elif type(value).__name__ == "constexpr":
            found.append(value.value)
        elif _is_setting(value) or _is_users_code(value):
            found.append(value)
        elif callable(value) and getattr(value, "__name__", name) != name:  # as `ACT = torch.relu`
            found.append(value.__name__)
    return tuple(found)


@functools.lru_cache(maxsize=2**14)
def _global_names(code: CodeType) -> tuple[list[str], set[str]]:
    """Those that it only reads, and those that it may assign, such as a counter."""
    steps = [step for each in nested(code) for step in dis.get_instructions(each)]
    changed = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    changed |= {step.argval for step in steps if step.opname == "STORE_DEREF"} & {*code.co_freevars}
    loaded = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return [name for name in loaded if name not in changed], changed


def _is_setting(value: object) -> bool:
    is_container = isinstance(value, tuple | frozenset | dict | list | set)
    is_class = isinstance(value, type) and is_users_class(value)
    return is_container or is_class or is_plain_value(value) or is_record(value)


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


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
