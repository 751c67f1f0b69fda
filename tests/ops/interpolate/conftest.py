import interpreter
import pytest
import torch

from labkit import devices
from labkit.ops.interpolate import fallback, functional, resize_plan

_GPU_PATHS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-without-triton")]


@pytest.fixture(autouse=True)
def _fresh_plans():
    """A plan keeps the limits that it was made under, and tests change those."""
    functional._PLANS.clear()
    resize_plan.cached_plan.cache_clear()


@pytest.fixture(params=["cpu", "gather", "triton", *_GPU_PATHS])
def path(request):
    """Small tensors mostly go to PyTorch, so "gather" and "triton" force labkit's own code."""
    return request.param


@pytest.fixture
def device(path, monkeypatch):
    """Without a GPU, the kernel runs under Triton's interpreter."""
    if path in ("cpu", "gather"):
        if path == "gather":
            monkeypatch.setattr(fallback, "backward_serves", lambda *arguments: False)
        return torch.device("cpu")
    if path == "gpu-without-triton":
        monkeypatch.setattr(devices, "runs_triton", lambda device: False)
    elif path == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr(fallback, "forward_is_short", lambda *arguments: False)
        if not torch.cuda.is_available():
            monkeypatch.setattr(devices, "runs_triton", lambda device: True)
            interpreter.quicken()
    return devices.resolve(None)


@pytest.fixture
def own_kernels(monkeypatch):
    """The names of labkit's own kernels, in the order that they ran."""
    ran = []

    def spy(owner, attribute, name):
        real = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *a, **k: ran.append(name) or real(*a, **k))

    spy(resize_plan.Plan, "_launch", "triton")
    spy(resize_plan.gather, "transposed", "gather")
    return ran
