"""Asking git, without changing the repository that is asked."""

import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from labkit.errors import InputError

# A hook sets these, and they would point every command at the hook's repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_TIMEOUT_S = 10
_SHOWN_CHARS = 7


def short(digest: str) -> str:
    return digest[:_SHOWN_CHARS]


def environment() -> dict[str, str]:
    """For a process that works in another repository than its parent may."""
    return {name: value for name, value in os.environ.items() if name not in _LOCATIONS}


def run(
    folder: Path | None,
    *arguments: str | Path,
    given: str = "",
    timeout_s: float | None = None,
    **variables: str,
) -> str:
    """What git prints. `given` is its standard input."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            input=given.encode(),
            capture_output=True,
            timeout=timeout_s,
            env=environment() | {"GIT_OPTIONAL_LOCKS": "0"} | variables,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise InputError(f"cannot run git: {error}") from None
    if done.returncode:
        raise InputError(f"git failed: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def ask(folder: Path | None, *arguments: str | Path, given: str = "") -> str | None:
    """None if git has no quick answer, as outside a repository."""
    try:
        return run(folder, *arguments, given=given, timeout_s=_TIMEOUT_S, GIT_NO_LAZY_FETCH="1")
    except InputError:
        return None


def ancestry(folder: Path | None, commits: Iterable[str]) -> dict[str, tuple[int, int]]:
    """For each commit that the repository has, a key that sorts it after all its ancestors.

    It is the latest commit time among them, and the length of the longest line of them. The time
    alone would not do: commits can share a second, and a clock can be wrong.
    """
    wanted = list(filter(_HASH.fullmatch, commits))
    options = "--ignore-missing", "--topo-order", "--reverse", "--timestamp", "--parents", "--stdin"
    listing = ask(folder, "rev-list", *options, given="\n".join(wanted) + "\n") if wanted else None
    keys: dict[str, tuple[int, int]] = {}
    for line in (listing or "").splitlines():
        time_s, commit, *parents = line.split()
        earlier = [(int(time_s), 0), *(keys[parent] for parent in parents)]
        keys[commit] = max(key[0] for key in earlier), 1 + max(key[1] for key in earlier)
    return {commit: keys[commit] for commit in wanted if commit in keys}
