"""Which calls labkit.interpolate leaves to PyTorch, and that their gradients stay exact."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import labkit
from labkit import devices
from labkit.ops.interpolate import fallback
from labkit.ops.interpolate.axes import Resize, dense

without_triton = pytest.mark.parametrize(
    "path", ["cpu", pytest.param("gpu-without-triton", marks=pytest.mark.gpu)]
)


@pytest.mark.parametrize(
    ("mode", "shape", "scale", "expected"),
    [
        ("nearest", (1, 2, 12, 12), 1.5, []),
        ("nearest-exact", (1, 2, 4, 6, 6), 0.5, []),
        ("linear", (1, 2, 9), 1.1, []),
        ("bicubic", (1, 2, 12, 12), 2, []),
        ("nearest", (1, 1, 4), 2.05, ["gather"]),  # PyTorch's backward is not the transpose
        ("bicubic", (1, 1, 4, 4), 1.1, ["gather"]),  # nor here, where it may copy
    ],
)
def test_a_cpu_gathers_only_where_pytorch_is_wrong(own_kernels, mode, shape, scale, expected):
    x = torch.randn(shape, requires_grad=True)
    y, theirs = (fn(x, scale_factor=scale, mode=mode) for fn in (labkit.interpolate, F.interpolate))
    y.sum().backward()
    assert torch.equal(y, theirs) and own_kernels == expected
    assert (y.grad_fn.name() == theirs.grad_fn.name()) == (not expected)


@without_triton
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_nearest_gradient_counts_exactly_the_outputs_that_each_input_fed(
    device, own_kernels, mode, dtype
):
    rng, problems = random.Random(2), 200
    for _ in range(problems):
        rank, axis = rng.choice([(1, 0), (2, 0), (2, 1), (3, 0), (3, 2)])
        sides = [rng.randint(4, 120) if place == axis else 2 for place in range(rank)]
        places = torch.arange(sides[axis], device=device).view(-1, *[1] * (rank - axis - 1))
        x = places.to(dtype).expand(1, rng.choice([1, 4]), *sides)
        x = dense(x, last=rng.random() < 0.5).clone().requires_grad_()
        scale = rng.choice([0.3, 0.7, 1.01, 1.1, 1.2, 1.5, 2.01, 2.05, 3])
        factors = [scale if place == axis else 1.0 for place in range(rank)]
        size = [int(side * factor) for side, factor in zip(sides, factors, strict=True)]
        options = rng.choice([{"size": size}, {"scale_factor": factors}])
        y = labkit.interpolate(x, mode=mode, **options)
        y.sum().backward()
        chosen, counts = (z[0, 0].movedim(axis, -1).flatten(0, -1) for z in (y, x.grad))
        expected = chosen[: size[axis]].long().bincount(minlength=sides[axis])
        assert counts[: sides[axis]].tolist() == expected.tolist(), (x.shape, options)
    assert len(own_kernels) < problems / 2


@pytest.mark.parametrize(
    ("mode", "shape", "last", "scale", "expected"),
    [
        ("nearest", (2, 32, 51, 75), False, 2, True),
        ("bilinear", (2, 8, 21, 21), False, 2, True),
        ("bilinear", (8, 512, 6, 6), True, 2, True),
        ("bilinear", (8, 512, 6, 6), False, 2, False),  # one thread would take every plane
        ("bicubic", (2, 32, 51, 75), True, 2, False),
        ("nearest", (4, 64, 183, 267), False, 2, False),
        ("trilinear", (2, 32, 66, 102, 114), True, 0.125, False),  # it would copy the input
        ("linear", (1, 1, 2**25), False, 2**-10, False),  # fp32 cannot count that far
    ],
)
def test_which_gpu_forwards_count_as_short(mode, shape, last, scale, expected):
    outputs = tuple(int(side * scale) for side in shape[2:])
    resize = Resize(shape[2:], outputs, None, mode, False, last)
    assert fallback.forward_is_short(resize, *shape[:2]) == expected


@pytest.mark.parametrize("path", ["triton"])
def test_turning_triton_off_takes_effect_on_a_remembered_call(device, own_kernels, monkeypatch):
    x = torch.randn(1, 2, 4, 4, device=device)
    labkit.interpolate(x, 6)
    monkeypatch.setattr(devices, "runs_triton", lambda device: False)
    assert torch.equal(labkit.interpolate(x, 6), F.interpolate(x, 6))
    assert own_kernels == ["triton"]


@pytest.mark.gpu
def test_a_small_gpu_call_has_pytorchs_forward_and_labkits_backward(own_kernels):
    x = torch.randn(2, 8, 21, 21, device="cuda")
    expected = F.interpolate(x, 50, mode="bicubic")
    assert torch.equal(labkit.interpolate(x, 50, mode="bicubic"), expected)
    y = labkit.interpolate(x.requires_grad_(), 50, mode="bicubic")
    assert torch.equal(y, expected) and not own_kernels
    y.sum().backward()
    assert own_kernels == ["triton"]


@pytest.mark.gpu
def test_a_cuda_graph_gets_labkits_kernel_even_if_it_is_compiled_during_the_capture(own_kernels):
    x = torch.randn(1, 7, 3, 5, 9, device="cuda", dtype=torch.float16)
    labkit.interpolate(x, 11, mode="trilinear")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = labkit.interpolate(x, 11, mode="trilinear")
    x.normal_()
    graph.replay()
    assert_close(y, F.interpolate(x, 11, mode="trilinear"))
    assert own_kernels == ["triton"]


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["gpu-without-triton"])
def test_a_new_shape_that_needs_a_gradient_can_be_captured_without_triton(device):
    x = torch.randn(1, 2, 13, device=device, requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = labkit.interpolate(x, 977)
    graph.replay()
    assert torch.equal(y, F.interpolate(x, 977))
