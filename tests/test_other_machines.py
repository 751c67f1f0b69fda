"""Windows and GeForce cards, as nearly as any machine can stand in for them."""

import contextlib
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from helpers import ROOT, TOLERANCES, relative_error, run, small_vae

import labkit
from labkit import devices
from labkit.ops import attention
from labkit.ui.launch import launch

CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Pretends to a compute capability."""

    def pretend(*capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(devices, "is_rocm", lambda: False)
        for cached in (devices.has_triton, devices.is_hopper):
            monkeypatch.setattr(devices, cached.__name__, cached.__wrapped__)

    monkeypatch.delenv("LABKIT_KERNELS", raising=False)
    return pretend


@pytest.mark.parametrize(
    ("allowed", "capability", "dtype", "kernels"),
    [
        ("", (9, 0), torch.bfloat16, "hopper"),
        ("", (9, 0), torch.float32, "portable"),
        ("Portable ", (9, 0), torch.bfloat16, "portable"),
        ("torch", (9, 0), torch.bfloat16, "torch"),
        ("auto", (12, 0), torch.float16, "portable"),
        ("portable", (7, 5), torch.float16, "torch"),
    ],
)
def test_the_kernels_of_each_card(card, monkeypatch, allowed, capability, dtype, kernels):
    card(*capability)
    monkeypatch.setitem(sys.modules, "triton", mock.Mock())
    monkeypatch.setenv("LABKIT_KERNELS", allowed)
    assert devices.kernels(CUDA, dtype) == kernels


def test_a_change_of_kernels_shows_in_the_next_decode(device, monkeypatch):
    vae, latent = small_vae((16,)).to(device), torch.randn(1, 4, 2, 2, device=device)
    decoder, expected = labkit.Decoder(vae, "fp16"), vae.decode(latent).sample
    for allowed in ("portable", "auto", "torch"):
        monkeypatch.setenv("LABKIT_KERNELS", allowed)
        assert relative_error(decoder(latent), expected) < 0.01
        assert decoder.stats()["kernels"] == devices.kernels(device, torch.float16)
    monkeypatch.setenv("LABKIT_KERNELS", "triton")
    with pytest.raises(ValueError, match="LABKIT_KERNELS must be one of auto, portable, torch"):
        decoder(latent)


def test_without_triton_a_notice_names_its_windows_build(card, monkeypatch):
    card(8, 9)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="triton-windows"):
        assert devices.kernels(CUDA, torch.float16) == "torch"


@pytest.mark.parametrize(("capability", "widens"), [((7, 5), True), ((8, 6), False)])
def test_before_ampere_bf16_scores_come_from_an_fp32_matmul(card, capability, widens):
    card(*capability)
    assert attention.widens_tokens(CUDA, torch.bfloat16) == widens
    assert not attention.widens_tokens(CUDA, torch.float16)


def test_fp16_accumulation_is_off_for_attention_and_on_again_after(device, monkeypatch, request):
    matmul, seen, real = torch.backends.cuda.matmul, [], torch.bmm
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, True
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", before))
    monkeypatch.setenv("LABKIT_KERNELS", "portable")
    monkeypatch.setattr(
        torch, "bmm", lambda *a, **k: seen.append(matmul.allow_fp16_accumulation) or real(*a, **k)
    )
    queries, tokens = torch.randn(2, 1, 40, 32, device=device).half()
    exact = (queries.double() @ tokens.double().mT).softmax(-1) @ tokens.double()
    assert (
        relative_error(attention.attend(queries, tokens, queries.clone(), 40), exact)
        < TOLERANCES[torch.float16]
    )
    assert seen == [False] and matmul.allow_fp16_accumulation


def test_on_windows_the_lab_starts_from_a_path_with_a_space(tmp_path, monkeypatch):
    pytest.importorskip("jupyterlab")
    python = r"C:\Program Files\Python\python.exe"
    with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", python)
        patch.setattr(signal, "signal", mock.Mock())
        patch.setattr(subprocess, "call", call := mock.Mock(return_value=0))
        launch(tmp_path / "my notebooks", [])
    line = subprocess.list2cmdline(call.call_args.args[0])
    assert line.startswith(f'"{python}" -m jupyterlab "--ServerApp.root_dir=')


def test_a_decode_needs_no_module_or_function_that_windows_lacks():
    program = """if True:
        import helpers, mmap, os, sys, torch
        vae, latent = helpers.small_vae(), torch.randn(1, 4, 2, 2)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "triton"]))
        for name in [name for name in sys.modules if name.startswith("labkit")]:
            del sys.modules[name]
        del os.register_at_fork, os.fork, mmap.MAP_PRIVATE, mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED
        import labkit.cli.app
        handle = labkit.accelerate(vae)
        print(list(vae.decode(latent).sample.shape), handle.stats()["fallback"])
    """
    done = run("-c", program, command=[sys.executable], cwd=ROOT / "tests")
    assert done.stdout == "[1, 3, 4, 4] None\n", done.stderr
