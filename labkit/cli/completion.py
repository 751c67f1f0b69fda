"""What the shell offers for an argument that is a shipped name or a file."""

import glob
import os
from collections.abc import Callable, Iterable


def names_or_files(names: Iterable[str], *endings: str) -> Callable[[str], list[str]]:
    """Once an argument has suggestions of its own, the shell no longer adds files to them."""

    def complete(incomplete: str) -> list[str]:
        if not (named := [name for name in names if name.startswith(incomplete)]):
            return []  # the shell's own completion also knows folders and quoting
        paths = sorted(glob.glob(glob.escape(incomplete) + "*"))
        return named + [path for path in paths if os.path.splitext(path)[1] in endings]

    return complete
