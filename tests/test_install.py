"""An installed labkit, away from the checkout."""

import json
import shutil
import site
import subprocess
import sys
import urllib.request
import venv
import zipfile

import numpy
from helpers import ROOT, jupyter_lab, run
from PIL import Image

OPTIONS = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile"


def call(*command, cwd=None):
    done = run(command=list(map(str, command)), cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_wheel(tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    return next(tmp_path.glob("*.whl"))


def as_repository(tmp_path):
    """Of the working tree, so that uncommitted changes are tested too."""
    repository = tmp_path / "repository"
    files = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), files.split("\0")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        subprocess.run(["git", *step], cwd=repository, check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


def test_a_repository_installs_what_the_wheel_holds(tmp_path):
    target, source = tmp_path / "target", as_repository(tmp_path)
    call(sys.executable, "-m", "pip", "install", *OPTIONS, "--target", target, source, cwd=tmp_path)
    installed = (path for path in (target / "labkit").rglob("*") if path.is_file())
    with zipfile.ZipFile(as_wheel(tmp_path)) as wheel:
        held = {name for name in wheel.namelist() if name.startswith("labkit/")}
    assert "labkit/py.typed" in held
    assert {path.relative_to(target).as_posix() for path in installed} == held


def test_an_installed_labkit_runs_a_decode_a_report_and_the_lab(tmp_path, monkeypatch):
    # A new environment borrows this one's libraries, but not its editable labkit: a folder that a
    # .pth file names is not searched for further .pth files.
    venv.create(tmp_path / "env", symlinks=True)
    python, labkit = tmp_path / "env/bin/python", [str(tmp_path / "env/bin/labkit")]
    (packages,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    monkeypatch.setenv("JUPYTER_PATH", f"{sys.prefix}/share/jupyter")
    monkeypatch.setenv("JUPYTERLAB_DIR", f"{sys.prefix}/share/jupyter/lab")
    call(python, "-m", "pip", "install", *OPTIONS, as_wheel(tmp_path), cwd=tmp_path)
    away = tmp_path / "away"
    away.mkdir()
    assert str(packages) in call(python, "-c", "import labkit; print(labkit.__file__)", cwd=away)

    numpy.save(away / "z.npy", numpy.zeros((1, 16, 2, 3), "float32"))
    vae = packages / "labkit/_files/data/demo-vae"
    call(*labkit, "decode", "z.npy", "--vae", vae, "--scaling", "none", "-o", "z.png", cwd=away)
    with Image.open(away / "z.png") as image:
        assert image.size == (24, 16)

    parameters = ["-p", "quick", "True", "-p", "shapes", "8x8x8", "-p", "reruns", "2"]
    call(*labkit, "report", "matmul", *parameters, "-o", "r.html", cwd=away)
    html = (away / "r.html").read_text()
    assert "8×8×8" in html and "Recorded 20" in html
    with (
        jupyter_lab(away, labkit) as (address, token),
        urllib.request.urlopen(f"{address}/api/contents?token={token}") as reply,
    ):
        listed = {entry["name"] for entry in json.load(reply)["content"]}
    assert listed == {path.name for path in (ROOT / "notebooks").glob("*.ipynb")}
