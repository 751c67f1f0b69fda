"""A TOML file that a user wrote. A wrong type or an unknown key is an error that says where."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import text_files
from labkit.errors import InputError

_MAX_BYTES = 2**16


class Table:
    """Hands out its values by type, and then knows which nobody asked for."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{where} must be a table, not {text_files.quoted(values)}")
        self.rest, self.where = dict(values), where
        self._asked: list[str] = []

    def take(self, key: str, kind: Any, what: str, default: Any = None) -> Any:
        self._asked.append(key)
        value = self.rest.pop(key, default)
        is_stray_bool = isinstance(value, bool) and kind is not bool  # to Python, it is an int
        if value is not None and (not isinstance(value, kind) or is_stray_bool):
            raise InputError(
                f"{key} in {self.where} must be {what}, not {text_files.quoted(value)}"
            )
        return value

    def text(self, key: str, default: str | None = None) -> Any:
        value = self.take(key, str | int, "text", default)
        return None if value is None else str(value).replace("\xa0", " ").strip()

    def names(self, key: str) -> tuple[str, ...]:
        names = self.take(key, list, 'a list such as ["a", "b"]', [])
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{key} in {self.where} must hold names in quotes")
        return tuple(dict.fromkeys(name.strip() for name in names))

    def close(self) -> None:
        if self.rest:
            key = text_files.quoted(next(iter(self.rest)))
            raise InputError(
                f"{self.where} has no setting {key}; it takes {', '.join(self._asked)}"
            )


@contextlib.contextmanager
def reading(path: Path, where: str) -> Iterator[Table]:
    """An InputError raised inside gets the file's name put before it."""
    with text_files.reading(path, _MAX_BYTES) as text:
        try:
            try:
                values = tomllib.loads(text.stream.read())
            except ValueError as error:
                raise InputError(f"it is not valid TOML: {error}") from None
            yield Table(values, where)
        except RecursionError:
            raise InputError("it is nested too deeply") from None
