"""How labkit names what went wrong."""

import numbers
from collections.abc import Collection

_MAX_REASON_CHARS = 300
# What a user's function may raise that fails only its own result. Ctrl-C is not among them.
FAILURES = (Exception, SystemExit)


class InputError(ValueError):
    """Something that the user gave is wrong. The command line prints it and exits 2."""


class Failure(Exception):
    """A command did its job, and what it found is bad. The command line prints it and exits 1."""


def one_line(error: BaseException) -> str:
    """An exception as a short line, fit for a table cell or a terminal."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError):
        return text
    # The name of a private class, or of one of labkit's own, would tell a user nothing.
    kind = next(
        kind.__name__
        for kind in type(error).__mro__
        if not kind.__name__.startswith("_") and not kind.__module__.startswith("labkit.")
    )
    text = shortened(text, _MAX_REASON_CHARS)
    if text and kind in ("Exception", "BaseException") and kind != type(error).__name__:
        return text
    return f"{kind}: {text}" if text else kind


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator and the vendors' libraries raise a plain RuntimeError."""
    words = "can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED"
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"  # by name: torch is slow to import
        or any(each in str(error) for each in words)
    )


def shortened(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[:max_chars] + "…"


def printable(text: str) -> str:
    """An escape code in a name or a note must not act on the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def switch(name: str, value: object) -> bool:
    """papermill hands `-p quick false` over as a string, which would count as true."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def positive_whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
    return int(value)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
