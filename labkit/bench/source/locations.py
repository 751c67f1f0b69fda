"""Where a suite's functions were written: under which names, and in which files."""

import contextlib
import functools
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from labkit.bench.source.code_hash import Namespace, code_hash, nested, reached
from labkit.bench.source.user_values import is_users
from labkit.bench.variants.variant import Variant
from labkit.errors import InputError, one_line

_CONTENT = "__labkit_source__"  # in a file's namespace: what the file held when it was run


class Sources:
    """Noted when the suite is made: later, an older `f` may be there on purpose, as a baseline."""

    def __init__(self, functions: Iterable[object] = (), home: Namespace | None = None) -> None:
        self.home = home
        # The functions that a name still meant, each with that name's namespace.
        self._named: dict[int, tuple[object, Namespace, str]] = {}
        functions = list(functions)
        for thing in (each for fn in functions for each in reached(fn)):
            inner = inspect.unwrap(getattr(thing, "_init_fn", thing))  # type: ignore[arg-type]
            inner = thing.fn if isinstance(thing, Variant) else inner
            for namespace in filter(None, (home, getattr(inner, "__globals__", None))):
                name = _name_of(thing, inner, namespace)
                if is_users(namespace) and namespace.get(name) is thing:
                    self._named.setdefault(id(thing), (thing, namespace, name))
        for namespace in filter(_is_file, self._namespaces(functions)):
            namespace.setdefault(_CONTENT, _content(namespace))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Sources, ()  # another process has no use for a whole notebook

    def latest(self, fn: Any) -> Any:
        """What the name of `fn` means now."""
        if isinstance(fn, functools.partial) and (func := self.latest(fn.func)) is not fn.func:
            return functools.partial(func, *fn.args, **fn.keywords)
        if id(fn) in self._named:
            _, namespace, name = self._named[id(fn)]
            now = namespace.get(name)
            if callable(now) or (isinstance(fn, Variant) and isinstance(now, Variant)):
                fn = now
        if isinstance(fn, Variant):
            newer = self.latest(fn.fn), self.latest(fn.setup)
            if newer[0] is not fn.fn or newer[1] is not fn.setup:
                return fn.replaced(fn=newer[0], setup=newer[1])
        return fn

    def reload(self, functions: Iterable[object]) -> None:
        """Run again each file that was edited, the imported ones first."""
        namespaces = self._namespaces(functions)
        for namespace in reversed(list(filter(_is_file, namespaces))):
            content = _content(namespace)
            if content is not None and namespace.setdefault(_CONTENT, content) != content:
                before = dict(namespace)
                with naming_the_line(namespace["__file__"]):
                    linecache.checkcache(namespace["__file__"])  # Triton reads a kernel from there
                    exec(
                        compile(content, namespace["__file__"], "exec", dont_inherit=True),
                        namespace,
                    )
                namespace[_CONTENT] = content
                _renew_imports(before, namespace, [*namespaces, vars(sys.modules["__main__"])])

    def outdated(self, fn: object) -> list[str]:
        """The names of edited functions that `fn` still holds, as `torch.compile(f)` does."""
        names = []
        for thing in reached(fn):
            if (new := self.latest(thing)) is not thing:
                if id(thing) in self._named and code_hash(new) != code_hash(thing):
                    names.append(self._named[id(thing)][2])
            elif isinstance(thing, FunctionType) and _is_gone_from_its_file(thing):
                names.append(thing.__name__)
        return list(dict.fromkeys(names))

    def _namespaces(self, functions: Iterable[object]) -> list[Namespace]:
        found = [self.home]
        for thing in (each for fn in functions for each in reached(fn)):
            if isinstance(thing, FunctionType | ModuleType):
                found.append(vars(thing) if isinstance(thing, ModuleType) else thing.__globals__)
        return list({id(each): each for each in found if each and is_users(each)}.values())


def callers_namespace() -> Namespace | None:
    """Of the code that is making a suite, unless that is labkit's own."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__init__" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals if is_users(frame.f_globals) else None


@contextlib.contextmanager
def naming_the_line(filename: str, shown: object = None) -> Iterator[None]:
    """For running a user's file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == filename]
        raise InputError(f"{shown or filename}{''.join(lines[-1:])}: {one_line(error)}") from error


def _name_of(thing: object, inner: object, namespace: Namespace) -> str:
    """A Variant has no name but its variable's. IPython keeps outputs under names with `_`."""
    if not isinstance(thing, Variant):
        return getattr(inner, "__name__", "")
    names = (name for name, value in list(namespace.items()) if value is thing)
    return min(names, key=lambda name: name.startswith("_"), default="")


def _is_file(namespace: Namespace) -> bool:
    """Not the running script, which would start over."""
    return (
        str(namespace.get("__file__")).endswith(".py") and namespace.get("__name__") != "__main__"
    )


def _content(namespace: Namespace) -> bytes | None:
    try:
        return Path(namespace["__file__"]).read_bytes()
    except OSError:
        return None


def _renew_imports(before: Namespace, after: Namespace, others: list[Namespace]) -> None:
    """`from file import f` made a second name for the old function."""
    newer = {
        id(old): after[name]
        for name, old in before.items()
        if after.get(name, old) is not old and _holds_code(old)
    }
    for namespace in others:
        for name, value in list(namespace.items()):
            # Under its own name only: `old = f` keeps a version on purpose.
            if namespace is not after and id(value) in newer and before.get(name) is value:
                namespace[name] = newer[id(value)]


def _holds_code(value: object) -> bool:
    """A function, a Triton autotuner or a suite."""
    return callable(value) or hasattr(value, "fn") or hasattr(value, "_sources")


def _is_gone_from_its_file(fn: FunctionType) -> bool:
    content = fn.__globals__.get(_CONTENT)
    if not content or fn.__code__.co_filename != fn.__globals__.get("__file__"):
        return False
    return code_hash(fn.__code__) not in _hashes_in(content)


@functools.lru_cache(maxsize=16)
def _hashes_in(content: bytes) -> set[str]:
    try:
        return set(map(code_hash, nested(compile(content, "", "exec", dont_inherit=True))))
    except SyntaxError:
        return set()
