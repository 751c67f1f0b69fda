"""labkit.interpolate wherever PyTorch's own can stand."""

import inspect
import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, run
from torch.testing import assert_close

import labkit


def ours(x):
    return labkit.interpolate(x, scale_factor=1.5, mode="bilinear")


def theirs(x):
    return F.interpolate(x, scale_factor=1.5, mode="bilinear")


def test_the_signature_matches_pytorchs():
    def parameters(fn):
        return [(p.name, p.default, p.kind) for p in inspect.signature(fn).parameters.values()]

    assert parameters(labkit.interpolate) == parameters(F.interpolate)


def test_pytorchs_opinfo_samples_pass():
    """In a process of its own: importing them freezes the flags in torch.backends."""
    pytest.importorskip("expecttest")
    done = run(command=[sys.executable, ROOT / "tests/ops/interpolate/opinfo_samples.py"])
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert set(counts) == {"plain", "kernel"} and min(counts.values()) >= 136


@pytest.mark.parametrize(
    "options",
    [
        {"size": 5},
        {"size": (np.int64(5), 3)},
        {"size": torch.Size([5, 3])},
        {"size": [torch.tensor(5), torch.tensor(3)]},
        {"scale_factor": 2},
        {"scale_factor": np.float32(1.5), "mode": "bicubic"},
        {"scale_factor": (120 / 88, 1.75), "mode": "bilinear"},
        {"scale_factor": (120 / 88, 1.75), "mode": "bilinear", "recompute_scale_factor": True},
        {"scale_factor": 0.5, "mode": "area"},
        {"scale_factor": 0.5, "mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_arguments_as_people_give_them(options):
    x = torch.randn(1, 2, 88, 10)
    assert_close(labkit.interpolate(x, **options), F.interpolate(x, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 3, "scale_factor": 2.0},
        {"size": (3,)},
        {"size": 0},
        {"size": (-1, 3)},
        {"size": (2.5, 3)},
        {"size": "3"},
        {"size": 3, "recompute_scale_factor": True},
        {"size": 3, "align_corners": False},
        {"size": 3, "mode": "linear"},
        {"size": 3, "mode": "cubic"},
        {"size": 3, "mode": ["nearest"]},
        {"size": 3, "antialias": True},
        {"scale_factor": 0.01},
        {"scale_factor": -2.0},
        {"scale_factor": float("nan")},
        {"scale_factor": float("inf")},
        {"scale_factor": (2.0, 2.0, 2.0)},
    ],
    ids=str,
)
def test_wrong_arguments_raise_what_pytorch_raises(options):
    x = torch.randn(1, 2, 4, 4)
    with pytest.raises(Exception) as expected:
        F.interpolate(x, **options)
    with pytest.raises(expected.type) as raised:
        labkit.interpolate(x, **options)
    assert str(raised.value) == str(expected.value)


def test_a_remembered_call_is_not_mistaken_for_one_with_other_arguments():
    x, side = torch.randn(1, 2, 4, 4), torch.tensor(5)
    labkit.interpolate(x, (2, 3))
    with pytest.raises(TypeError):
        labkit.interpolate(x, (2.0, 3))
    assert labkit.interpolate(x, scale_factor=(2, 3)).shape == (1, 2, 8, 12)
    assert labkit.interpolate(x, 3).shape == (1, 2, 3, 3)
    with pytest.raises(ValueError, match="same number of spatial dimensions"):
        labkit.interpolate(x, (3,))
    assert labkit.interpolate(x, [side, side]).shape == (1, 2, 5, 5)
    assert labkit.interpolate(x, [side.add_(1), side]).shape == (1, 2, 6, 6)


def test_a_view_that_is_negated_lazily_keeps_its_sign(device):
    x = torch.randn(1, 2, 1, 1, dtype=torch.complex64, device=device)[:, :1].conj().imag
    assert x.is_neg()
    assert_close(labkit.interpolate(x, (2, 2)), F.interpolate(x, (2, 2)))


def test_unusual_tensors_match_pytorch():
    class Tagged(torch.Tensor):
        pass

    x = torch.rand(2, 3, 4, 6)
    for other in (
        x[:0],
        (255 * x).byte(),
        x.double(),
        torch.nn.Parameter(x),
        x.as_subclass(Tagged),
    ):
        assert_close(ours(other), theirs(other))
        assert type(ours(other)) is type(theirs(other))
    assert ours(x.to("meta")).shape == theirs(x).shape
    with torch.inference_mode(), torch.device("cpu"):
        assert_close(ours(x), theirs(x))
    same = labkit.interpolate(x, size=(4, 6))
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_first_and_second_derivatives_in_both_modes(mode):
    x = torch.randn(1, 2, 4, 3, dtype=torch.float64, requires_grad=True)

    def fn(x):
        return labkit.interpolate(x, scale_factor=2.05, mode=mode) ** 2

    assert torch.autograd.gradcheck(fn, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fn, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 3), (1, 4, 5, 3)], ids=str)
def test_the_operator_is_registered_properly(device, shape, transposed):
    labkit.interpolate  # noqa: B018
    x = torch.randn(shape, device=device).movedim(-1, 1).requires_grad_()
    arguments = (x, [7] * (x.ndim - 2), None, "nearest", False, True, transposed)
    assert set(torch.library.opcheck(torch.ops.labkit.resize.default, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.usefixtures("quick_compile")
def test_one_compiled_graph_serves_every_size(device):
    def fn(x):
        like = labkit.interpolate(x, size=(2 * x.shape[2], 5), mode="bicubic")
        return ours(like.sin())

    torch._dynamo.reset()
    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    for side, stance in [(4, "default"), (7, "fail_on_recompile")]:
        x = torch.randn(2, side, 6, 3, device=device).movedim(-1, 1).requires_grad_()
        with torch.compiler.set_stance(stance):
            y = compiled(x)
        assert_close(y, fn(x))
        assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (y, fn(x))))


@pytest.mark.filterwarnings("ignore")
def test_export_and_tracing():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    x = torch.randn(1, 2, 4, 6)
    for model in (
        torch.export.export(Model(), (x,)).module(),
        torch.fx.symbolic_trace(Model()),
        torch.jit.trace(Model(), x),
    ):
        assert_close(model(x), theirs(x))


def test_autocast_gives_pytorchs_dtype(device):
    x = torch.randn(1, 2, 4, 6, device=device, dtype=torch.float16, requires_grad=True)
    with torch.autocast(device.type, torch.float16):
        y = ours(x)
        assert y.dtype == theirs(x).dtype
    assert torch.autograd.grad(y.sum(), x)[0].dtype == x.dtype


@pytest.mark.gpu
def test_in_a_cuda_graph_and_in_deterministic_mode():
    x = torch.randn(2, 8, 30, 22, device="cuda")
    ours(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, new_size = ours(x), ours(x[:1])
    x.normal_()
    graph.replay()
    assert_close((y, new_size), (theirs(x), theirs(x[:1])))
    torch.use_deterministic_algorithms(True)
    try:
        labkit.interpolate(x.requires_grad_(), 41, mode="bicubic").sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(x.grad.sum(), torch.tensor(16.0 * 41**2, device="cuda"))
