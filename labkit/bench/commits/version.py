"""One version of the user's code, which measures its suite in a process of its own."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import labkit
from labkit import processes
from labkit.bench.commits import imports, inside
from labkit.bench.commits.checkout import Checkout, DoesNotRun, check_out
from labkit.bench.commits.repository import Repository
from labkit.bench.isolation import serialize
from labkit.bench.isolation.child_process import CannotLoad, Isolated
from labkit.bench.sweep import Outline
from labkit.errors import InputError
from labkit.results.cases import Case
from labkit.results.result_rows import Row


class Version:
    """After `close`, the next measurement starts a new process."""

    def __init__(
        self, checkout: Checkout, loader: inside.Loader, variants: list[str], time_share: float
    ) -> None:
        self._checkout, self.folder = checkout, checkout.root
        recipe = functools.partial(inside.load, loader, checkout, variants, time_share)
        self._isolated = Isolated(serialize.dumps(recipe))
        with self._loading():
            self.outline: Outline = self._isolated.ask(inside.outline)

    def rows(self, case: Case, run: str = "") -> list[Row]:
        with self._loading():
            outcomes = self._isolated.run_trial(case)
            return self._isolated.ask(
                inside.rows, checkout=self._checkout, outcomes=outcomes, case=case, run=run
            )

    def close(self) -> None:
        self._isolated.close()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except CannotLoad as error:
            raise DoesNotRun(self._checkout.plainly(error.reason)) from None


class Versions:
    """Makes the versions of one suite. On leaving, their processes and their files are gone."""

    def __init__(
        self,
        repository: Repository,
        file: Path,
        loader: inside.Loader,
        variants: list[str],
        build: str | None,
    ) -> None:
        if imports.is_code_of(repository.root, labkit.__file__):
            raise InputError(
                f"labkit itself runs from {repository.root}, and cannot be two versions at once: "
                "pin a run as the baseline"
            )
        self.repository, self.variants, self.build = repository, variants, build
        self._file, self._loader = file.resolve(), loader
        self._checkouts: dict[str, Checkout] = {}

    def __enter__(self) -> Self:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(processes.exiting_on_sigterm())
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="labkit-commits-"))
        self._folder = Path(folder).resolve()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self, commit: str | None, time_share: float = 1.0) -> Version:
        """None is the work tree. A commit is checked out and built only the first time."""
        if commit is None:
            checkout = Checkout.of_work_tree(self.repository, self._file, self._folder)
        elif commit in self._checkouts:
            checkout = self._checkouts[commit]
        else:
            self.discard(commit)  # what a failed build has left
            root = self._folder / commit / (self.repository.root.name or "checkout")
            checkout = check_out(self.repository, commit, root, self._file, self.build)
            self._checkouts[commit] = checkout
        version = Version(checkout, self._loader, self.variants, time_share)
        self._stack.callback(version.close)
        return version

    def discard(self, commit: str) -> None:
        self._checkouts.pop(commit, None)
        shutil.rmtree(self._folder / commit, ignore_errors=True)
