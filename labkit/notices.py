"""labkit's warnings, and how a command tells them from those of the libraries that it uses."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from labkit import package_data
from labkit.errors import printable


class LabkitWarning(UserWarning):
    """labkit did something other than was asked, such as leaving out a column."""


class LabkitRuntimeWarning(RuntimeWarning):
    """A computation went wrong, as by an overflow."""


@contextlib.contextmanager
def sent_to(take: Callable[[str], object]) -> Iterator[None]:
    """`take` gets labkit's warnings, and those that point at a user's own file, each as one line.

    The others are between two libraries, where a user can change nothing. They are shown only
    if Python was given `-W` or `PYTHONWARNINGS`.
    """

    def sort(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: str | None = None,
    ) -> None:
        text = " ".join(str(message).split())
        if issubclass(category, LabkitWarning | LabkitRuntimeWarning):
            take(text)
        elif sys.warnoptions or _is_users(filename):
            take(f"{filename}, line {lineno}: {text}")

    with warnings.catch_warnings():
        warnings.showwarning = sort
        yield


def show(text: str) -> None:
    print(f"labkit: {printable(text)}", file=sys.stderr, flush=True)


def _is_users(filename: str) -> bool:
    return Path(filename).is_file() and not package_data.is_library_file(filename)
