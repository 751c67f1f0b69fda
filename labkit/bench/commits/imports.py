"""Makes a process import a checkout's code wherever it would have imported the work tree's.

A copy of this file starts every Python that the user's code starts, so it imports nothing slow, and
nothing of labkit's.
"""

import atexit
import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

LOADED = "loaded"  # the file in which child processes list what they ran
_PYTHON = Path(sysconfig.get_path("stdlib")).resolve()
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_SOURCE_FOLDERS = ("", "src", "python", "lib")  # where a project may keep its packages


@functools.cache  # it is asked about every loaded module, after each trial
def is_code_of(root: Path, file: str | Path, *, but_not: Path | None = None) -> bool:
    """A virtual environment inside the repository is no part of it."""
    path = Path(os.path.realpath(file))
    return (
        path.is_relative_to(root)
        and not (but_not and path.is_relative_to(but_not))
        and not _LIBRARY_FOLDERS.intersection(path.relative_to(root).parts)
        and not (_PYTHON.is_relative_to(root) and path.is_relative_to(_PYTHON))
    )


def loaded_files() -> set[str]:
    """Of modules, and on Linux of compiled libraries, apart from those that are installed."""
    # Not by getattr, which would wake a lazy module.
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    if sys.platform == "linux":  # psutil's list of them takes a tenth of a second
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        files += (line.split(maxsplit=5)[-1] for line in lines if ".so" in line)
    own = (file for file in files if isinstance(file, str) and f"-packages{os.sep}" not in file)
    return {file for file in own if not file.startswith(str(_PYTHON)) and os.path.isabs(file)}


class Redirect:
    """An import finder. It asks the others first, so it works for every kind of editable install.

    What the commit lacks is not found. To fall back on today's code would give its time to the
    commit.
    """

    def __init__(self, work_tree: str, checkout: str, installed: dict[str, str]) -> None:
        self._work_tree, self._checkout = Path(work_tree), Path(checkout)
        self._installed = installed

    def install(self) -> None:
        sys.path[:] = self.checkout_first(sys.path)
        sys.meta_path.insert(0, self)

    def checkout_first(self, folders: Iterable[str]) -> list[str]:
        entries = ((self._moved(e), e) if self.is_todays(e) else (e,) for e in folders)
        return [str(entry) for each in entries for entry in each]

    def is_todays(self, file: str | Path) -> bool:
        return is_code_of(self._work_tree, file, but_not=self._checkout.parent)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if each is not self)
        found = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        if self.is_todays(spec.origin):
            project, moved = self._checkout, self._moved(spec.origin)
            if moved.is_file() and not self.is_todays(moved):
                return importlib.util.spec_from_file_location(name, moved)
            beside = [moved.parents[spec.submodule_search_locations is not None]]
        elif (installed := self._installed.get(spec.origin)) is not None:
            project, beside = self._moved(installed), []
        else:
            return spec
        # The package may have moved since, or have been a module then.
        homes = [*beside, *(project / folder for folder in _SOURCE_FOLDERS)]
        spec = self._first(name, homes if path is None else map(Path, path))
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return spec

    def _first(self, name: str, folders: Iterable[Path]) -> ModuleSpec | None:
        own = [str(folder) for folder in folders if is_code_of(self._checkout, folder)]
        return PathFinder.find_spec(name, own)

    def _moved(self, file: str | Path) -> Path:
        return self._checkout / Path(os.path.realpath(file)).relative_to(self._work_tree)


def start_child(redirect: Redirect) -> None:
    """Runs as `sitecustomize`, before the child's own code."""
    redirect.install()
    folder, script = Path(__file__).parent, os.path.abspath(sys.argv[0])
    # The commands that pip writes only import a package and call it.
    is_script = os.path.isfile(script) and os.path.dirname(script) != sysconfig.get_path("scripts")

    @atexit.register
    def list_loaded() -> None:
        files = loaded_files() | ({script} if is_script else set())
        with (folder / LOADED).open("ab") as record:
            record.write(b"".join(os.fsencode(file) + b"\0" for file in files))

    # The environment may have a sitecustomize of its own, which this one hides.
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != str(folder)])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
