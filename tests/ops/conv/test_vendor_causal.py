import pytest
import torch
from helpers import small_problem

from labkit import devices
from labkit.ops.conv import select
from labkit.ops.conv.database import Database
from labkit.ops.conv.registry import SOLVERS


@pytest.mark.parametrize(
    ("on_hopper", "inputs", "side", "name"),
    [
        (True, 96, 512, "vendor, stacked"),
        (True, 96, 64, "vendor, 3-D"),
        (True, 192, 512, "vendor, 3-D"),
        (False, 96, 512, "vendor, 3-D"),
    ],
)
def test_frames_are_stacked_only_to_avoid_cudnns_slow_kernel_and_in_no_more_memory(
    monkeypatch, on_hopper, inputs, side, name
):
    monkeypatch.setenv("LABKIT_KERNELS", "torch")
    monkeypatch.setattr(devices, "is_hopper", lambda device: on_hopper)
    if devices.is_rocm() or not torch.backends.cudnn.enabled:
        pytest.skip("the rule is for cuDNN")
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    problem = small_problem(
        device=torch.device("cuda", 0), dtype=torch.bfloat16, batch=4, height=side, width=side,
        inputs=inputs, outputs=inputs, taps=3, into=True, epilogue="rms",
    )  # fmt: skip
    solver = select.immediate(problem, Database(None))
    assert solver.name == name
    assert solver.workspace_bytes(problem) <= SOLVERS["vendor, 3-D"].workspace_bytes(problem)
