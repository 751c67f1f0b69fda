"""`labkit.Store`: recorded runs in one SQLite file. Rows are only ever added."""

import os
import shlex
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import platformdirs

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.profiles.formats import stored
from labkit.profiles.profile import Profile
from labkit.results import result_rows
from labkit.results.compare.verdict import with_speedups
from labkit.results.history.series import History
from labkit.results.importers import benchmark_json
from labkit.results.result_rows import Row
from labkit.results.store import dump, merging, run_index
from labkit.results.store.database import ORDER, StoreFile, default_path, suite_filter

_PROFILE_COLUMNS = ("suite", "case", "variant", "profile", "profiled_at", "result", "environment")
_SELECT_PROFILES = """
    SELECT profiles.*, suite, "case", variant FROM results
    JOIN profiles ON results.id = result JOIN runs ON runs.id = run"""


class Store(StoreFile):
    """A SQLite file of recorded results and profiles.

    Every run of a suite adds to a store, and nothing is overwritten. The file is created when it is
    first written to.

    Args:
        path: The store's file. None means the default store. That is the file that the environment
            variable `LABKIT_STORE` names, or else `results.sqlite` in your data folder
            (`~/.local/share/labkit` on Linux).

    Attributes:
        path: The absolute path of the file.

    Raises:
        ValueError: If the file exists but is not a store, or has a newer format.

    Example:
        >>> results = labkit.Store().results("silu")
        >>> times = results[["case", "variant", "median_s", "speedup"]]
    """

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def results(self, suite: str | None = None) -> pd.DataFrame:
        """Read the recorded results.

        Args:
            suite: The name of one suite. None means all suites.

        Returns:
            A DataFrame with a row for each measurement of a variant on a case, oldest first. The
            manual's page on the store lists every column, and these are the main ones.

            - `suite`, `case`, `params`, `variant` and `device` say what was measured.
            - `status` is "ok", "wrong", "unchecked", "error", "oom" (out of memory) or "skipped",
              and `reason` explains it.
            - `median_s` is the median time in seconds, `low_s` and `high_s` are its 95% confidence
              interval, and `samples_s` has the samples.
            - `speedup` and `verdict` compare the variant with the baseline.
            - `error` is the relative error, and `peak_bytes` is the peak memory of one call.
        """
        table = with_speedups(result_rows.frame(self._select(*suite_filter(suite))))
        return result_rows.with_command(table, self._command(suite))

    def profiles(self, suite: str | None = None) -> pd.DataFrame:
        """Read the recorded profiles.

        Args:
            suite: The name of one suite. None means all suites.

        Returns:
            A DataFrame with a row for each profile, oldest first. The columns are `suite`, `case`,
            `variant`, `profile` (the `Profile` itself), `profiled_at`, `result` (the `id` of the
            result that it belongs to) and `environment`.
        """
        where, values = suite_filter(suite)
        rows = sorted(self._profiles(where, values), key=lambda r: (r["profiled_at"], r["seq"]))
        return pd.DataFrame(rows, columns=list(_PROFILE_COLUMNS))

    def runs(self, suite: str | None = None) -> pd.DataFrame:
        """List the recorded runs.

        Args:
            suite: The name of one suite. None means all suites.

        Returns:
            A DataFrame with a row for each run, oldest first. The columns are `run` (its id),
            `started_at`, `suite`, `devices`, `commit`, `results` (their number), `failed` (how many
            of them failed) and `pins` (the names that `pin` gave the run).
        """
        return run_index.runs(self, suite)

    def steps(self, suite: str | None = None) -> pd.DataFrame:
        """Find the runs at which a case became slower or faster, and stayed so.

        Such a step is a change of at least 2% that noise does not explain.

        Args:
            suite: The name of one suite. None means all suites.

        Returns:
            A DataFrame with a row for each step, newest first. These are its columns.

            - `suite`, `case`, `variant`, `device` and `settings` say what was measured.
            - `before_s` and `after_s` are the median times in seconds on either side, and `change`
              is the relative change, so that 0.05 means 5% slower.
            - `run`, `measured_at` and `commit` belong to the first run after the step, and
              `commit_before` to the last run before it.
            - `changed` names what else changed there, such as the code or the driver.
        """
        return History(self, suite).steps

    def pin(
        self, name: str = run_index.DEFAULT_PIN, *, run: str | None = None, suite: str | None = None
    ) -> str:
        """Give a run a name, so that `labkit run --against NAME` can compare with it.

        Args:
            name: The name to give. If it is in use, it moves to this run for the cases that this
                run has, and stays where it is for the others.
            run: The run's id from `runs`, or at least its first four characters. None means the
                latest run.
            suite: The name of the suite whose runs to choose from. None means all suites.

        Returns:
            The id of the run.

        Raises:
            ValueError: If the store has no such run.
        """
        return run_index.pin(self, name, run, suite)

    def merge(self, other: "Store | text_files.PathLike") -> int:
        """Add the results, profiles and pins that another store has and this one lacks.

        Args:
            other: The other `Store`, or the path of its file. It is not changed.

        Returns:
            The number of results that were added.
        """
        return merging.merge(
            self, other.path if isinstance(other, Store) else text_files.as_path(other)
        )

    def import_json(
        self,
        path: text_files.PathLike,
        *,
        suite: str | None = None,
        device: str | None = None,
        commit: str | None = None,
    ) -> int:
        """Add the results in a JSON report from Google Benchmark, pytest-benchmark or nvbench.

        Importing the same report a second time adds nothing.

        Args:
            path: The report's file, of up to 256 MiB.
            suite: The suite name to record the results under. None takes it from the report.
            device: The device name to record. None takes it from the report.
            commit: The git commit to record. None takes it from the report, if that has one.

        Returns:
            The number of results that were added.
        """
        return self._append_new(
            benchmark_json.rows(text_files.as_path(path), suite, device, commit)
        )

    def export(self, path: text_files.PathLike, *, suite: str | None = None) -> int:
        """Write the results to a CSV or Parquet file.

        Args:
            path: The file to write, which ends in `.csv` or `.parquet`. Only Parquet includes the
                samples.
            suite: The name of one suite. None means all suites.

        Returns:
            The number of results that were written.

        Raises:
            ValueError: If the extension is another one, or if there are no results to write.
        """
        return dump.dump(self, text_files.as_path(path), suite)

    def _command(self, suite: str | None) -> str:
        """The start of the command that compares these results."""
        path = self.path
        if suite is not None and path == default_path():
            return f"labkit compare --suite={shlex.quote(suite)}"
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        only = "" if suite is None else f" --suite={shlex.quote(suite)}"
        return f"labkit compare {shlex.quote(str(path))}{only}"

    def _recent(self, suite: str, device: str, baseline: str) -> pd.DataFrame:
        """Each case's latest measurement, and without its samples the one before."""
        newest_first = f"""
            SELECT json_group_array(seq) AS seqs, row_number() OVER (
                PARTITION BY "case" ORDER BY max({ORDER}) DESC, max(seq) DESC) AS place
            FROM results NOT INDEXED JOIN runs ON runs.id = run
            WHERE (suite, device, baseline) = (?, ?, ?) GROUP BY "case", measurement"""
        wanted = f"seq IN (SELECT value FROM ({newest_first}), json_each(seqs) WHERE place = ?)"
        earlier = self._select(wanted, (suite, device, baseline, 2), samples=False)
        latest = self._select(wanted, (suite, device, baseline, 1))
        return with_speedups(result_rows.frame(earlier + latest))

    def _record(self, rows: Sequence[Row]) -> None:
        """One case's rows. If the disk has filled, they are kept on another, where there is one."""
        try:
            self._append_new(rows, are_latest=True)
        except InputError as error:
            for folder in (platformdirs.user_cache_path("labkit"), None, "/dev/shm"):
                if spare := _kept_in(folder, rows):
                    merge = shlex.join(["merge", spare, "--store", str(self.path)])
                    advice = f"The last case is kept elsewhere. Add it with: labkit history {merge}"
                    raise InputError(f"{error}. {advice}") from error
            raise

    def _last_profiles(self, like: Row) -> list[Row]:
        """Of this variant, case and device: the newest, and the one before."""
        return self._profiles(
            '(suite, "case", variant, device) = (?, ?, ?, ?) '
            "ORDER BY profiled_at DESC, profiles.seq DESC LIMIT 2",
            [like[name] for name in ("suite", "case", "variant", "device")],
        )

    def _profiles(self, where: str, values: Sequence[object]) -> list[Row]:
        rows = self._query(f"{_SELECT_PROFILES} WHERE {where}", values, needs="profiles")
        try:
            for row in rows:
                row["profile"] = stored.from_json(row["tree"], row["variant"], row["warnings"])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"a profile in {self.path} is damaged: {one_line(error)}") from error
        return rows

    def _append_profile(self, result: str, profile: Profile, environment: Row) -> None:
        if not self._query("SELECT seq FROM results WHERE id = ?", [result]):
            raise InputError(f"{self.path} no longer holds the result that was profiled")
        fields = {
            "id": uuid.uuid4().hex,
            "result": result,
            "profiled_at": result_rows.now(),
            "environment": environment,
            "warnings": profile.warnings,
            "tree": stored.to_json(profile),
        }
        self._add("profiles", fields)


StoreLike = Store | str | os.PathLike[str] | None


def as_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else Store(store)


def _kept_in(folder: text_files.PathLike | None, rows: Sequence[Row]) -> str | None:
    try:
        handle, path = tempfile.mkstemp(".sqlite", "labkit-unsaved-", folder)
        os.close(handle)
    except OSError:
        return None
    try:
        StoreFile(path)._append(rows)
    except InputError:
        os.unlink(path)
        return None
    return path
