"""A forked child has none of its parent's other threads, so what they held must be let go."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_Owner = TypeVar("_Owner")
_RESETS = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()


def in_child(owner: _Owner, reset: Callable[[_Owner], None]) -> _Owner:
    """Calls `reset(owner)` after every fork, for as long as `owner` lives."""
    _RESETS[owner] = reset
    return owner


def lock() -> "threading.RLock":
    """A re-entrant lock that a child never finds held by a thread that it lacks."""
    return in_child(threading.RLock(), _free)


def _free(held: Any) -> None:
    if not held._is_owned():  # the thread that forked goes on, and releases its own
        held._at_fork_reinit()


def _reset_all() -> None:
    for owner, reset in list(_RESETS.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_reset_all)
