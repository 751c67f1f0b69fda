"""However the work tree's package is found, the checkout's is imported."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, sys
from pathlib import Path
from labkit.bench.commits import redirection
redirection.install(*(Path(each).resolve() for each in ("work", "copies/checkout", "copies")))
if sys.argv[1] == "in a child":
    os.execv(sys.executable, [sys.executable, "-c", sys.argv[2]])
exec(sys.argv[2])
"""
IMPORTS = "import library, package.part; print(library.WHOSE, package.WHOSE, package.part.WHOSE)"
# The environment's own, which a child must still run.
SITECUSTOMIZE = "import site; site.addsitedir('work/.venv/site-packages')"
# As setuptools writes it for an editable install.
FINDER = """
import importlib.util, pathlib, sys
class Finder:
    def find_spec(name, path=None, target=None):
        home = pathlib.Path("work/src/package").resolve()
        files = {"package": "__init__.py", "package.part": "part.py"}
        if name in files:
            return importlib.util.spec_from_file_location(name, home / files[name])
sys.meta_path.append(Finder)
"""


def write(folder, whose, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"WHOSE = {whose!r}")


@pytest.fixture(params=["in the process", "in a child"])
def where(request):
    return request.param


@pytest.fixture(params=["a path", "a finder", "links", "a copy"])
def imported(request, tmp_path, where, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    work, files = tmp_path / "work", ("package/__init__.py", "package/part.py")
    installed = work / ".venv/site-packages"
    write(work / "src", "today", *files)
    write(installed, "installed", "library.py")
    if request.param == "a path":
        (installed / "package.pth").write_text(str(work / "src"))
    elif request.param == "a finder":
        (installed / "finder.py").write_text(FINDER)
        (installed / "package.pth").write_text("import finder")
    elif request.param == "links":
        (work / "build/links/package").mkdir(parents=True)
        for name in files:
            (work / "build/links" / name).symlink_to(work / "src" / name)
        (installed / "package.pth").write_text(str(work / "build/links"))
    else:
        write(installed, "today", *files)
        (info := installed / "package-1.dist-info").mkdir()
        (info / "direct_url.json").write_text(json.dumps({"url": work.as_uri(), "dir_info": {}}))
        (info / "RECORD").write_text("".join(f"{name},,\n" for name in files))

    def call(*names):
        write(tmp_path / "copies/checkout", "then", *names)
        command = sys.executable, "-c", PROGRAM, where, IMPORTS
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return (done.stdout or done.stderr).splitlines()[-1]

    return call


@pytest.mark.parametrize("folder", ["src/", ""], ids=["in the same place", "moved since"])
def test_the_commits_own_code_is_imported(imported, folder):
    files = f"{folder}package/__init__.py", f"{folder}package/part.py"
    assert imported(*files) == "installed then then"


@pytest.mark.parametrize("files", [["other.py"], ["src/package/__init__.py"]])
def test_what_the_commit_lacks_is_not_taken_from_today(imported, files):
    assert imported(*files).startswith("ModuleNotFoundError: No module named 'package")
