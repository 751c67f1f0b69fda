import ctypes
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from helpers import is_gone, small_suite

import labkit
from labkit.bench.runner import Run
from labkit.bench.source.code_hash import code_hash


def test_a_crash_a_hang_and_a_broken_device_cost_a_row_each():
    calls = []

    def crashes_while_timed(x):
        calls.append(0)
        return ctypes.string_at(0) if len(calls) > 12 and len(x) == 8 else x + x

    def poisons(x):
        def faulted(device):
            raise RuntimeError("CUDA error: an illegal memory access\nmore")

        if len(x) == 8:  # what a CPU cannot do to itself
            sys.modules["labkit.devices"].synchronize = faulted
        return x + x

    def as_in_the_caller(x):
        assert not torch.is_grad_enabled()
        return x + x

    variants = {
        "add": as_in_the_caller,
        "hangs": lambda x: threading.Event().wait() if len(x) == 8 else x + x,
        "poisons": poisons,
        "crashes": crashes_while_timed,
        "mul": lambda x: 2 * x,
    }
    with torch.no_grad():
        table = small_suite(variants, isolate=True, timeout_s=3).run()
    assert list(table["status"]) == ["ok", "error", "error", "error"] + ["ok"] * 6
    assert list(table["reason"][1:4]) == [
        "it timed out after 3 s",
        "it left the GPU unusable: CUDA error: an illegal memory access",
        "its process died of SIGSEGV",
    ]
    assert table["speedup"][4] > 0 and not calls and len(labkit.Store().results()) == 10
    assert list(table["code_hash"][:5]) == list(map(code_hash, variants.values()))


def test_without_isolation_a_broken_device_is_named_and_no_variant_is_blamed(monkeypatch):
    def faulted(_):
        raise RuntimeError("CUDA error: an illegal memory access\nmore")

    def poisons(x):
        monkeypatch.setattr("labkit.devices.synchronize", faulted)
        faulted(x)

    variants = {"add": lambda x: x + x, "raises": lambda x: 1 / 0, "poisons": poisons, "v": faulted}
    reasons = small_suite(variants, [{"n": 8}]).run()["reason"]
    assert reasons[1] == "ZeroDivisionError: division by zero"
    assert set(reasons[2:]) == {
        "something left the GPU unusable until Python restarts; --isolate or isolate=True finds it "
        "(CUDA error: an illegal memory access)"
    }


def test_isolation_handles_profiles_a_crash_in_inputs_and_stopping(tmp_path):
    def inputs(n):
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(1000 * (n == 2))
        return os._exit(3) if n == 1 else torch.randn(n)

    def stop():
        if (tmp_path / "pid").exists() and (tmp_path / "pid").read_text():
            raise KeyboardInterrupt

    store = labkit.Store()
    with Run(small_suite(inputs=inputs, isolate=True), store) as run:
        assert run.profile(run.measure({"n": 8})) == []
        assert "aten::mul" in set(store.profiles()["profile"][1].frames["name"])
        reasons = {row["reason"] for row in run.measure({"n": 1})}
        assert reasons == {"building the inputs failed: its process exited with status 3"}
        (tmp_path / "pid").unlink()
        with pytest.raises(KeyboardInterrupt):
            run.measure({"n": 2}, stop)
        assert is_gone(int((tmp_path / "pid").read_text())) and len(store.results()) == 4


def test_a_suite_that_cannot_be_pickled_says_what_to_do():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot pickle.*put it in a \.py file"):
        small_suite({"v": lambda x: lock.locked()}, isolate=True).run()


@pytest.mark.gpu
def test_a_device_side_assertion_costs_one_row():
    variants = {
        "add": lambda x: x + x,
        "out of range": lambda x: x[torch.full_like(x, 1000, dtype=torch.long)],
        "mul": lambda x: 2 * x,
    }
    options = {"device": "cuda", "inputs": lambda n: torch.randn(n, device="cuda")}
    table = small_suite(variants, isolate=True, **options).run()
    assert list(table["status"]) == ["ok", "error", "ok"] * 2
    assert "left the GPU unusable" in table["reason"][1]
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.gpu
def test_a_kernel_that_outlasts_the_timeout_costs_one_row():
    def spins(x):
        torch.cuda._sleep(10**11)  # cycles: about a minute, though the launch returns at once
        return x + x

    variants = {"add": lambda x: x + x, "spins": spins, "mul": lambda x: 2 * x}
    options = {"device": "cuda", "inputs": lambda n: torch.randn(n, device="cuda")}
    table = small_suite(variants, [{"n": 8}], isolate=True, timeout_s=10, **options).run()
    assert list(table["status"]) == ["ok", "error", "ok"]
    assert table["reason"][1] == "it timed out after 10 s"


@pytest.mark.gpu
def test_a_run_that_breaks_the_gpu_ends_and_points_to_isolation(tmp_path):
    (tmp_path / "op.py").write_text(
        """
import torch, labkit
far = lambda x: x[torch.full_like(x, 1000, dtype=torch.long)]
variants = {"add": lambda x: x + x, "far": far, "mul": lambda x: 2 * x}
suite = labkit.Suite("op", [{"n": 8}, {"n": 9}], lambda n: torch.randn(n, device="cuda"), variants)
"""
    )
    command = [sys.executable, "-m", "labkit", "run", tmp_path / "op.py", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    assert ["--isolate" in row["reason"] for row in json.loads(done.stdout)] == [True] * 6
    assert done.returncode == 1
