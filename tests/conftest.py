import functools
import gc
import os
import sys
from pathlib import Path

import interpreter
import pytest
import torch
from hypothesis import HealthCheck, settings

from labkit import devices
from labkit.cli import app

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import

_PATHS = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fp16-accumulation", action="store_true", help="as ComfyUI's --fast sets it")


def pytest_configure(config):
    if config.getoption("--fp16-accumulation"):
        torch.backends.cuda.matmul.allow_fp16_accumulation = True


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # or each suite's own collections would walk every library imported so far
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_STORE", str(tmp_path / "default.sqlite"))
    monkeypatch.setenv("LABKIT_SOLVERS", str(tmp_path / "solvers.sqlite"))
    monkeypatch.setenv("LABKIT_LOCKS", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that fp32 means fp32
    torch.manual_seed(0)


@pytest.fixture(params=["pytorch", "triton"])
def device(request, monkeypatch):
    """Both paths of every op. Without a GPU, the kernels run under Triton's interpreter."""
    if request.param == "pytorch":
        return torch.device("cpu")
    pytest.importorskip("triton")
    if HAS_GPU:
        return torch.device("cuda", 0)
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)
    interpreter.quicken()
    return torch.device("cpu")


@pytest.fixture(params=list(devices.DTYPES))
def dtype(request, device):
    if request.param == "bf16" and device.type == "cpu" and devices.runs_triton(device):
        pytest.skip("the interpreter has no bf16 arithmetic; those kernels are compiled instead")
    return devices.DTYPES[request.param]


@pytest.fixture
def quick_compile(monkeypatch):
    """Without a GPU, torch.compile only traces: its C++ would take a minute to build."""
    if not HAS_GPU:
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `labkit` in this process and in tmp_path. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, *more):
        monkeypatch.setattr(sys, "argv", ["labkit", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stopped:
            app.main()
        return stopped.value.code or 0, *capfd.readouterr()

    return call


@pytest.fixture
def page():
    """A Chromium page that may reach only this machine. `page.blocked` lists other requests."""
    from helpers import browser_page

    with browser_page() as opened:
        yield opened
