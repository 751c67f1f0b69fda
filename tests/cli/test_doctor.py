import contextlib
import importlib.metadata
import json
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import small_suite

from labkit import devices
from labkit.cli.handlers.doctor import device as checks

CUDA = torch.device("cuda", 0)


@pytest.fixture
def doctor(command):
    """Gives the exit status, and each check's status, finding and advice as one line."""

    def call(*more):
        status, out, _ = command("doctor --json", *more)
        return status, {row.pop("check"): " ".join(row.values()) for row in json.loads(out)}

    return call


@pytest.fixture
def card(monkeypatch):
    """Pretends that there is an NVIDIA card of some capability, on which Triton works."""

    def pretend(*capability):
        for home, name, value in (
            (devices, "resolve", CUDA),
            (devices, "current", contextlib.nullcontext()),
            (devices, "name", "A card"),
            (devices, "is_rocm", False),
            (devices, "fast_dtype", "bf16"),
            (torch.cuda, "get_device_capability", capability),
            (torch.cuda, "get_device_properties", SimpleNamespace(total_memory=2**33)),
            (checks, "open_card", mock.Mock(clock_mhz=lambda: 1500.0, driver=lambda: "580")),
            (checks, "_launch_fault", ""),
        ):
            monkeypatch.setattr(home, name, mock.Mock(return_value=value))
        for cached in (devices.has_triton, devices.is_hopper):
            monkeypatch.setattr(devices, cached.__name__, cached.__wrapped__)
        monkeypatch.setitem(sys.modules, "triton", mock.Mock(__version__="3.6"))

    monkeypatch.delenv("LABKIT_KERNELS", raising=False)
    return pretend


def test_this_machine_has_all_that_it_needs_and_nothing_is_written(command, tmp_path):
    status, out, err = command("doctor")
    assert (status, err, list(tmp_path.iterdir())) == (0, "", [])
    assert devices.name(devices.resolve(None)) in out and "broken" not in out
    assert all(name in out for name in ("Triton", "Clock", "jupyterlab", "Store"))


def test_the_store_is_counted_or_its_fault_is_named(doctor, tmp_path):
    small_suite().run()
    assert "holds 1 run." in doctor()[1]["Store"]
    (tmp_path / "notes").write_text("not a store")
    for path, cause in (("notes", "not a database"), ("notes/s.sqlite", "cannot write")):
        status, found = doctor("--store", path)
        assert status == 1 and found["Store"].startswith("broken") and cause in found["Store"]


def test_missing_packages_come_with_the_command_that_installs_them(doctor, monkeypatch):
    real = importlib.metadata.version
    absent = {"plotly": "absent-a", "papermill": "absent-b"}
    monkeypatch.setattr(importlib.metadata, "version", lambda name: real(absent.get(name, name)))
    status, found = doctor()
    assert status == 1 and found["Notebooks"].endswith("pip install plotly papermill")
    assert found["VAE packages"].startswith("ok")


@pytest.mark.parametrize(
    ("capability", "allowed", "speed", "clock"),
    [
        ((9, 0), "", "ok labkit runs its Triton kernels for Hopper", "ok"),
        ((8, 9), "", "ok labkit runs its portable", "ok"),
        ((9, 0), "portable", "limited labkit runs its portable", "ok"),
        ((7, 5), "", "limited labkit runs on PyTorch's own", "limited The clock rate is NVML's"),
    ],
)
def test_each_card_gets_its_kernels(card, doctor, monkeypatch, capability, allowed, speed, clock):
    card(*capability)
    monkeypatch.setenv("LABKIT_KERNELS", allowed)
    status, found = doctor()
    assert status == 0 and "A card, 8.00 GiB" in found["Device"]
    assert found["VAE speed"].startswith(speed) and found["Clock"].startswith(clock)
    assert ("Unset LABKIT_KERNELS" in found["VAE speed"]) == bool(allowed)


def test_a_card_without_triton_is_told_to_install_it(card, doctor, monkeypatch):
    card(8, 6)
    monkeypatch.setitem(sys.modules, "triton", None)
    status, found = doctor()
    assert status == 0 and "Install the triton that matches" in found["Triton"]
    assert found["VAE speed"].startswith("limited")


def test_a_triton_that_cannot_build_is_told_to_install_a_compiler(card, doctor, monkeypatch):
    card(8, 6)
    sys.modules["triton"].runtime.driver.active.get_current_target.side_effect = OSError("no cc")
    monkeypatch.setenv("CC", "absent-cc")
    found = doctor()[1]
    assert "fails with OSError: no cc" in found["Triton"]
    assert "absent-cc is not on the PATH" in found["C compiler"]


def test_a_triton_that_starts_but_runs_no_kernel_is_broken(card, doctor):
    card(8, 6)
    checks._launch_fault.return_value = "ptxas failed"
    status, found = doctor()
    assert status == 1 and found["Triton"].startswith("broken") and "ptxas" in found["Triton"]
    assert "VAE speed" not in found


@pytest.mark.parametrize(
    ("build", "warning", "said"),
    [(None, None, "Install a CUDA build"), ("13.0", "The driver is too old.", "driver is too old")],
)
def test_a_gpu_that_pytorch_cannot_use_is_explained(doctor, monkeypatch, build, warning, said):
    def is_available():
        if warning:
            warnings.warn(warning, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setitem(sys.modules, "pynvml", mock.Mock(nvmlDeviceGetCount=lambda: 1))
    found = doctor()[1]["Device"]
    assert found.startswith("limited") and said in found
