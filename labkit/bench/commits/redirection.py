"""Points this process, and the processes that it starts, at a checkout's code."""

import importlib.metadata
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from labkit.bench.commits import imports, watch


def install(work_tree: Path, checkout: Path, scratch: Path) -> None:
    """The work tree is redirected to itself, so that its children take as long to start."""
    installed = {} if checkout == work_tree else _installed_from(work_tree)
    arguments = str(work_tree), str(checkout), installed
    redirect = imports.Redirect(*arguments)
    redirect.install()
    startup = _startup(scratch)
    startup.mkdir(exist_ok=True)
    places = str(startup), str(work_tree), str(checkout)
    watch.Watch(*places, redirect.is_todays).install()
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (imports, watch))
    calls = (
        f"redirect = Redirect(*{arguments!a})\n"
        f"Watch(*{places!a}, redirect.is_todays).install()\n"
        "start_child(redirect)\n"
    )
    (startup / "sitecustomize.py").write_bytes(sources + calls.encode())
    for record in (imports.LOADED, watch.STRAYS):
        (startup / record).write_bytes(b"")
    sys.path.insert(0, str(startup))  # some launchers make their PYTHONPATH from this
    paths = str(startup), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["PATH"] = os.pathsep.join(redirect.checkout_first(os.get_exec_path()))


def loaded_files(scratch: Path) -> set[str]:
    """By this process, and by its children that have ended."""
    listed = os.fsdecode((_startup(scratch) / imports.LOADED).read_bytes())
    return imports.loaded_files().union(listed.split("\0")[:-1])


def strays(scratch: Path) -> list[str]:
    """How this process and its children, running or not, have left the checkout's code."""
    return os.fsdecode((_startup(scratch) / watch.STRAYS).read_bytes()).splitlines()


def _startup(scratch: Path) -> Path:
    return scratch / ".startup"


def _installed_from(work_tree: Path) -> dict[str, str]:
    """The files that pip built from the work tree and put elsewhere, and their projects."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        project = Path(url2pathname(url.path))
        if url.scheme == "file" and project.is_dir() and imports.is_code_of(work_tree, project):
            found |= {str(file.locate()): str(project) for file in distribution.files or ()}
    return found
