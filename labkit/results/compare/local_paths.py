"""Text that is to leave this machine, without the names of its folders."""

import os
import re
from pathlib import Path

_ROOT = re.compile(r"(?<![\w/\\.:~)\]])(?:[A-Za-z]:[\\/]|/)")
_SEPARATOR = re.compile(r"""[\\/](?=[^\s'"])""")  # one at the end leaves a folder its own name
_MOST_CHARS = 1000


def without_folders(text: str) -> str:
    """A path within the working directory becomes relative, and any other only its last name.

    The file system is asked, since a folder's name may hold spaces, and "/v1/users" is no path.
    """
    kept = ""
    while root := _ROOT.search(text):
        kept, text = kept + text[: root.start()], text[root.start() :]
        end = len(root[0])
        for separator in _SEPARATOR.finditer(text, end, _MOST_CHARS):
            if not os.path.isdir(text[: separator.end()]):
                break
            end = separator.end()
        folder, text = text[:end], text[end:]
        kept += _relative(folder) if folder != root[0] else folder
    return kept + text


def _relative(folder: str) -> str:
    path, here = Path(folder), Path.cwd()
    is_inside = here.parent != here and here in path.parents
    return f"{path.relative_to(here).as_posix()}/" if is_inside else ""
