"""The versions of the suite file that a command names."""

import functools
import re
from pathlib import Path

from labkit.bench.commits.checkout import DoesNotRun
from labkit.bench.commits.repository import Repository
from labkit.bench.commits.version import Version, Versions
from labkit.errors import InputError
from labkit.suites import lookup

_INSTALLS = re.compile(
    r"\bpip[\d.]*\s+(-\S+\s+)*install\b|setup\.py\s+(-\S+\s+)*(install|develop)\b"
)


def versions_of(
    name: str, *, quick: bool, variants: list[str], build: str | None, timeout_s: float | None
) -> Versions:
    if not lookup.is_file(name):
        raise InputError(f"only a suite in a .py file can be measured at other commits, not {name}")
    if build and _INSTALLS.search(build) and "--target" not in build:
        raise InputError(
            "--build must not install: your environment would be left with an old commit. "
            "Build in place, as `python setup.py build_ext --inplace` does"
        )
    if (repository := Repository.around(Path(name))) is None:
        raise InputError(f"neither {name} nor the working directory is in a git repository")
    loader = functools.partial(lookup.find, quick=quick, isolate=True, timeout_s=timeout_s)
    return Versions(repository, Path(name), loader, variants, build)


def start(versions: Versions, commit: str, name: str, time_share: float) -> Version:
    """For a commit that the command cannot do without."""
    try:
        return versions.start(commit, time_share)
    except DoesNotRun as reason:
        needs_build = versions.build is None and "No module named" in str(reason)
        advice = ". If that is a compiled extension, give --build" if needs_build else ""
        raise InputError(f"the suite does not run at {name}: {reason}{advice}") from None
