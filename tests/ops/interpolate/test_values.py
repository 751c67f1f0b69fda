"""What labkit.interpolate computes, by every path."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.ops.interpolate import tiling
from labkit.ops.interpolate.axes import RANKS, TAPS, Axis, dense

KINDS = [(mode, rank) for mode, ranks in RANKS.items() for rank in ranks]
ON_GPU = torch.cuda.is_available()
kinds = pytest.mark.parametrize(("mode", "rank"), KINDS)
layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def gradient(x, grad, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(labkit.interpolate(x, **options), x, grad)[0]


def dot(a, b):
    return (a.double() * b.double()).sum().item()


def check(x, **options):
    """The forward is PyTorch's, and the backward is its adjoint."""
    y, expected = labkit.interpolate(x, **options), F.interpolate(x, **options)
    assert all(
        ours == theirs or size == 1
        for ours, theirs, size in zip(y.stride(), expected.stride(), y.shape, strict=True)
    )
    assert relative_error(y, expected) <= (1e-5 if TAPS[options["mode"]] > 1 else 0), options
    grad = torch.randn_like(y)
    scale = (y.norm() * grad.norm()).item()
    assert abs(dot(gradient(x, grad, **options), x) - dot(grad, y)) < 1e-6 * scale, options


def draw(rng, mode, rank, sides, device):
    shape = [rng.choice([1, 2]), rng.choice([1, 3, 4]), *rng.choices(sides, k=rank - 2)]
    x = dense(torch.randn(shape, device=device), last=rng.random() < 0.5)
    options = {"mode": mode, "align_corners": rng.random() < 0.3 if TAPS[mode] > 1 else None}
    if rng.random() < 0.4:
        return x, options | {"size": rng.choices([*sides, 3 * max(sides)], k=rank - 2)}
    scales = [0.3, 0.5, 0.77, 1.0, 1.1, 1.5, 1.75, 2.0, 2.01, 2.05, 3.3]
    chosen = [rng.choice([s for s in scales if s * side >= 1]) for side in shape[2:]]
    return x, options | {"scale_factor": chosen, "recompute_scale_factor": rng.random() < 0.2}


@kinds
@pytest.mark.parametrize(
    "path", ["cpu", "gather", pytest.param("gpu-without-triton", marks=pytest.mark.gpu)]
)
def test_random_problems_without_triton(device, mode, rank):
    rng = random.Random(0)
    for _ in range(150):
        x, options = draw(rng, mode, rank, [1, 2, 4, 7, 9, 70 if rank < 5 else 12], device)
        check(x, **options)


@kinds
@pytest.mark.parametrize("path", ["triton", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_random_problems_in_the_kernel(device, mode, rank):
    rng = random.Random(1)
    for _ in range(12 if ON_GPU else 6):
        sides = [1, 2, 9, 37, 150 if rank < 5 else 20] if ON_GPU else [1, 3, 5]
        x, options = draw(rng, mode, rank, sides, device)
        if mode == "nearest" and not ON_GPU:  # some of PyTorch's CPU kernels take shortcuts
            options["recompute_scale_factor"] = "size" not in options
        check(x, **options)


@layouts
@pytest.mark.parametrize(("mode", "rank"), [kind for kind in KINDS if kind[0] != "nearest-exact"])
def test_each_dtype_rounds_once(device, dtype, mode, rank, last):
    x = dense(torch.randn(1, 8, *[6, 3, 5][: rank - 2], device=device).to(dtype), last=last)
    wide = x.double().requires_grad_()
    expected = F.interpolate(wide, scale_factor=2, mode=mode)
    grad = dense(torch.randn_like(expected).to(dtype), last=last)
    y = labkit.interpolate(x, scale_factor=2, mode=mode)
    back = gradient(x, grad, scale_factor=2, mode=mode)
    assert y.dtype == back.dtype == dtype
    assert relative_error(y, expected) < TOLERANCES[dtype]
    assert relative_error(back, torch.autograd.grad(expected, wide, grad)[0]) < TOLERANCES[dtype]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(("sides", "scale"), [((4, 3), 2.05), ((5, 4), 1.1), ((7, 6), 0.45)])
def test_the_backward_is_the_transpose_entry_by_entry(path, device, mode, sides, scale):
    def basis(sides):
        return torch.eye(math.prod(sides), device=device).view(-1, 1, *sides)

    options = {"scale_factor": scale, "mode": mode}
    matrix = labkit.interpolate(basis(sides), **options)
    grads = basis(matrix.shape[2:])
    transposed = gradient(grads.new_zeros(len(grads), 1, *sides), grads, **options)
    # Elsewhere the forward is PyTorch's, whose form of the cubic loses three bits to cancellation.
    atol = 2e-6 if mode == "bicubic" and path != "triton" else 2e-7
    torch.testing.assert_close(transposed.flatten(1), matrix.flatten(1).T, rtol=0, atol=atol)


def test_the_nearest_gradient_that_pytorch_gets_wrong(device):
    x = torch.arange(4.0, device=device).view(1, 1, 4).requires_grad_()
    y = labkit.interpolate(x, scale_factor=2.05)
    y.sum().backward()
    assert y.flatten().tolist() == [0, 0, 0, 1, 1, 2, 2, 3]
    assert x.grad.flatten().tolist() == [3, 2, 2, 1]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_half_precision_gradient_does_not_stall(device, mode):
    x = torch.ones(1, 1, 1, 1, dtype=torch.float16, device=device)
    grad = x.new_ones(1, 1, 16, 16)
    grad[0, 0, 0, 0] = 2048  # from here on, fp16 cannot add 1
    grad[0, 0, -1, -1] = 2
    assert gradient(x, grad, size=(16, 16), mode=mode).item() == 2048 + 256


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(4, 3), (10, 11), (8, 40)])
def test_a_nan_spreads_no_further_than_in_pytorch(device, mode, size):
    options = {"size": size, "mode": mode}
    x = torch.randn(4, 1, 7, 7, device=device, requires_grad=True)
    grad = torch.randn(4, 1, *size, device=device)
    for item, (row, column) in enumerate([(0, 0), (1, 2), (3, 2), (-2, -1)]):
        x.data[item, 0, row, column] = grad[item, 0, row, column] = math.nan
    expected = F.interpolate(x, **options)
    assert not (labkit.interpolate(x, **options).isnan() & ~expected.isnan()).any()
    ours, theirs = gradient(x, grad, **options), torch.autograd.grad(expected, x, grad)[0]
    assert ours.isnan().any() and not (ours.isnan() & ~theirs.isnan()).any()


@layouts
def test_an_odd_number_of_long_signals(device, last):
    check(dense(torch.randn(3, 3, 400, device=device), last=last), size=530, mode="linear")


def test_views_and_mixed_layouts(device):
    whole = torch.randn(2, 9, 6, 11, device=device)
    shifted = whole.flatten()[1:961].view(2, 6, 10, 8).movedim(-1, 1)
    views = [whole[:, 1:, ::2, 1:], whole.transpose(2, 3), whole[:1].expand(2, -1, -1, -1), shifted]
    for x in [*views, dense(whole, last=True)[:, :4], dense(whole, last=True)[:, :, :1, :1]]:
        check(x, size=(5, 7), mode="bilinear")
    grad = torch.randn(2, 9, 5, 7, device=device)
    results = [
        gradient(dense(whole, last=a), dense(grad, last=b), size=(5, 7), mode="bicubic")
        for a, b in itertools.product([False, True], repeat=2)
    ]
    assert all(relative_error(result, results[0]) < 1e-6 for result in results)


@pytest.mark.parametrize(
    "limit", ["_NARROW_ELEMENTS", "_COUNTED_SIDE", "_SHORT_SIDE", "_FP32_SIDE", "_GRID_HEIGHT"]
)
@pytest.mark.parametrize("path", ["triton"])
def test_the_kernels_for_huge_tensors_on_small_ones(device, monkeypatch, limit):
    monkeypatch.setattr(tiling, limit, 1)
    check(torch.randn(1, 2, 5, 7, device=device), size=(8, 10), mode="bicubic")
    check(torch.randn(1, 2, 3, 4, 5, device=device), size=(5, 3, 9), mode="nearest")


@settings(max_examples=40)
@given(st.integers(2**17, 2**19), st.floats(0.3, 9), st.sampled_from([1, 2, 4]))
def test_the_bound_for_a_long_side_holds_every_output_and_hardly_more(outputs, scale, taps):
    inputs = int(outputs / scale)
    axis = Axis(inputs, outputs, inputs / outputs, 0.5, 0.5 * (taps > 1))
    with mock.patch.object(tiling, "_COUNTED_SIDE", math.inf):
        counted = tiling._slots(axis, taps, True)
    assert counted <= tiling._slots(axis, taps, True) <= counted + 1


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("nearest", (3, 8, 45_001, 2_002)),
        ("linear", (33, 64, 1_020_002)),
        ("bicubic", (3, 8, 9_502, 9_502)),
        ("trilinear", (3, 8, 450, 450, 450)),
    ],
)
def test_past_2_to_the_31_elements(mode, shape, last):
    """Each item is below the limit, so alone it is a fair reference."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    assert math.prod(shape) > 2**31
    large = dense(torch.randn(shape, dtype=torch.float16, device="cuda"), last=last)
    half = [side // 2 for side in shape[2:]]
    small = labkit.interpolate(large, half, mode=mode)
    calls = [
        (large, lambda x: labkit.interpolate(x, half, mode=mode)),
        (small, lambda x: labkit.interpolate(x, shape[2:], mode=mode)),
        (large, lambda grad: gradient(small[: len(grad)], grad, size=shape[2:], mode=mode)),
        (small, lambda grad: gradient(large[: len(grad)], grad, size=half, mode=mode)),
    ]
    for source, call in calls:
        whole = call(source)
        for item in (slice(0, 1), slice(-1, None)):
            torch.testing.assert_close(whole[item], call(source[item]), rtol=2e-3, atol=2e-3)
        del whole
    expected = F.interpolate(large[-1:, -1:], half, mode=mode)
    torch.testing.assert_close(small[-1:, -1:], expected, rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_one_side_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    x = torch.randn(1, 1, 2**30 + 5, dtype=torch.float16, device="cuda")
    y = labkit.interpolate(x, scale_factor=2)
    assert torch.equal(y[..., ::2], x) and torch.equal(y[..., 1::2], x)
    assert torch.equal(gradient(x, y, scale_factor=2), 2 * x)
    assert torch.equal(labkit.interpolate(y, scale_factor=0.5, mode="linear"), x)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_a_signal_at_the_end_of_what_fp32_counts(mode):
    x = torch.randn(1, 1, 11_000_003, device="cuda")
    for scale in (1.5, 0.37):
        y = labkit.interpolate(x, scale_factor=scale, mode=mode)
        assert relative_error(y, F.interpolate(x, scale_factor=scale, mode=mode)) < 1e-6
        assert math.isclose(
            dot(gradient(x, y, scale_factor=scale, mode=mode), x), dot(y, y), rel_tol=1e-7
        )


@pytest.mark.gpu
def test_the_backward_repeats_bit_for_bit():
    x = torch.randn(2, 16, 61, 83, device="cuda", dtype=torch.bfloat16)
    grad = torch.randn(2, 16, 200, 211, device="cuda", dtype=torch.bfloat16)
    first, *rest = (gradient(x, grad, size=(200, 211), mode="bicubic") for _ in range(5))
    assert all(torch.equal(first, other) for other in rest)
