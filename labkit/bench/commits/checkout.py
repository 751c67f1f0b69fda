"""A commit's files in a temporary folder, built, and with today's suite file among them."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from labkit import git, processes
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.watch import CODE_SUFFIXES
from labkit.errors import InputError


class DoesNotRun(InputError):
    """The reason why a commit cannot be measured."""


class Checkout(NamedTuple):
    work_tree: Path
    root: Path
    scratch: Path  # a temporary folder of its own, which holds a commit's `root`
    directory: Path  # to work in
    file: Path  # today's suite file
    own_file: Path | None  # the commit's version of it, which is `file` if they are the same
    names_code: bool = False  # whether today's file names a source of the commit's, such as a .cu

    @classmethod
    def of_work_tree(cls, repository: Repository, file: Path, scratch: Path) -> "Checkout":
        return cls(repository.root, repository.root, scratch, Path.cwd(), file, file)

    @property
    def is_work_tree(self) -> bool:
        return self.root == self.work_tree

    def plainly(self, text: str) -> str:
        """Without the temporary folder's name, which tells a reader nothing."""
        if self.own_file is not None:
            text = text.replace(self.file.name, self.own_file.name)
        return text.replace(f"{self.root}{os.sep}", "")


def check_out(
    repository: Repository, commit: str, root: Path, file: Path, build: str | None
) -> Checkout:
    try:
        repository.check_out(commit, root)
    except InputError as error:
        raise DoesNotRun(str(error)) from None
    if build is not None:
        _build(build, root)

    def moved(path: Path) -> Path:
        is_inside = path.is_relative_to(repository.root)
        return root / path.relative_to(repository.root) if is_inside else path

    here, own = Path.cwd().resolve(), moved(file)
    todays, has_own, named = own, own != file and own.is_file(), _named_paths(file, here)
    try:
        if has_own and own.read_bytes() != file.read_bytes():
            todays = own.with_suffix(".today.py")
        _inside(root, moved(here), here)
        _inside(root, own.parent, file.parent)
        if not os.path.lexists(todays):
            shutil.copyfile(file, todays)
        for data in named:
            if not os.path.lexists(moved(data)) and os.path.exists(data) and not _has_code(data):
                _inside(root, moved(data).parent, data.parent)
                moved(data).symlink_to(data)
    except OSError as error:  # such as a file where today has a folder
        raise DoesNotRun(f"the suite does not fit among its files: {error.strerror}") from None
    sources = (moved(path) for path in named if path != file and moved(path) != path)
    names_code = any(os.path.isfile(path) and _has_code(path) for path in sources)
    own_file = own if has_own else None
    return Checkout(repository.root, root, root.parent, moved(here), todays, own_file, names_code)


def _inside(root: Path, folder: Path, original: Path) -> None:
    """Makes the folder, unless a link of the commit's would put it outside the checkout."""
    if folder != original and not folder.resolve().is_relative_to(root):
        raise DoesNotRun(f"{folder.relative_to(root)} is a link out of the repository")
    folder.mkdir(parents=True, exist_ok=True)


def _build(command: str, root: Path) -> None:
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=root,
        env=git.environment(),
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,
        start_new_session=True,  # Ctrl-C is this process's to answer
    )
    try:
        status = process.wait()
    finally:
        processes.kill(process)
    if status:
        raise DoesNotRun(f"the build {processes.ending(status)}")


def _named_paths(file: Path, here: Path) -> list[Path]:
    """What the suite's file may name, such as its cases or its weights. Outer folders first."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # running it will say what is wrong
        return []
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    folders = here, file.parent
    return sorted({Path(os.path.normpath(folder / text)) for text in texts for folder in folders})


def _has_code(path: Path) -> bool:
    files = [path, *path.iterdir()] if path.is_dir() else [path]
    return any(CODE_SUFFIXES.intersection(each.suffixes) for each in files)
