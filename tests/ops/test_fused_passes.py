"""The norms on a GPU without Triton. On a CPU, stand-ins take the place of BatchNorm's kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error

import labkit
from labkit import devices
from labkit.ops import group_norm, pointwise, rms_norm, strips
from labkit.ops.epilogue import Activation, Epilogue, Sum
from labkit.profiles.peak_memory import peak_call
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.graph.op import Shape, elementwise_bytes


@pytest.fixture(params=["stand-ins", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    def moments(rows, *_):
        return torch.var_mean(rows.float(), 0, correction=0)[::-1]

    def normalize(x, weight, bias, mean, inverse_deviation, eps, out):
        assert weight is None and x.is_contiguous() and out.is_contiguous()
        return out.copy_((x - mean) * inverse_deviation + bias)

    monkeypatch.setenv("LABKIT_KERNELS", "torch")
    if request.param == "gpu":
        return devices.resolve("cuda")
    monkeypatch.setattr(pointwise, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(torch, "batch_norm_update_stats", moments)
    monkeypatch.setattr(torch, "batch_norm_elemt", normalize)
    return torch.device("cpu")


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(group_norm, "_FEW_ELEMENTS", 600)
    monkeypatch.setattr(group_norm, "_MAX_ELEMENTS", 5000)
    monkeypatch.setattr(strips, "elements", lambda device: 1000)


def group_norm_errors(x, bias, addend):
    """labkit's, and that of PyTorch's ops as diffusers calls them."""
    weight, shift = torch.randn(2, x.shape[-1], device=x.device).to(x.dtype).float()

    def plain(dtype):
        y = x.to(dtype)
        for part in (bias, addend):
            y = y if part is None else y + part.to(dtype)
        y = F.group_norm(y.movedim(3, 1).contiguous(), 4, weight.to(dtype), shift.to(dtype), 1e-6)
        return F.silu(y).movedim(1, 3)

    exact, theirs = plain(torch.float64), plain(x.dtype)
    value, affine = group_norm.gather(Sum(x, bias, addend), weight, shift, 4, 1e-6)
    ours = group_norm.apply(value.x, affine, silu=True, out=value.x)
    return relative_error(ours, exact), relative_error(theirs, exact)


@pytest.mark.parametrize("pending", [0, 1, 2])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 16), (5, 3, 4, 24), (2, 9, 7, 24), (1, 23, 19, 24), (2, 2, 3, 512)], ids=str
)
def test_group_norm_matches_float64(device, dtype, small_limits, shape, pending):
    x, addend = torch.randn(2, *shape, device=device, dtype=dtype)
    x += torch.arange(shape[0] * shape[1], device=device).view(-1, shape[1], 1, 1) / 4
    parts = torch.randn(shape[3], device=device), addend
    ours, _ = group_norm_errors(x, *parts[:pending], *[None] * (2 - pending))
    assert ours < 2 * TOLERANCES[dtype]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("mean", "deviation"), [(30, 1), (50_000, 1500), (0, 9000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_values_cost_no_more_than_in_pytorch(device, dtype, mean, deviation, adds):
    x, addend = (deviation * torch.randn(2, 1, 128, 256, 32, device=device)).to(dtype)
    bias = torch.full((32,), mean / 2, device=device).to(dtype).float()
    ours, theirs = group_norm_errors(x + mean / 2, bias, addend / 4 if adds else None)
    assert ours <= 1.01 * theirs  # where both round the same sums, chance decides the rest


def test_a_large_mean_does_not_cancel_the_variance(device):
    x = torch.randn(1, 256, 256, 16, device=device) + 3000
    assert group_norm_errors(x, None, None)[0] < 1e-3  # fp32 resolves these inputs to 2e-4


def test_an_output_in_another_layout_is_filled_in_its_own(device, small_limits):
    x, affine = torch.randn(1, 9, 9, 8, device=device), torch.randn(1, 2, 8, device=device)
    out = group_norm.apply(x, affine, silu=False, out=x.new_empty(1, 8, 9, 9).movedim(1, 3))
    torch.testing.assert_close(out, x * affine[0, 0] + affine[0, 1])


@pytest.mark.parametrize("channels", [3, 96])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("mode", ["sum", "norm", "total", "residual", "residual alone"])
def test_each_way_to_finish(device, dtype, small_limits, channels, has_bias, mode):
    y, skip = torch.randn(2, 2, 3, 7, channels, device=device).to(dtype)
    bias, gain = torch.randn(2, channels, device=device)
    kept = None if mode in ("sum", "norm") else skip.clone()
    epilogue = Epilogue(
        bias=bias if has_bias else None,
        addend=kept if mode.startswith("residual") else None,
        gain=None if mode in ("sum", "residual alone") else gain,
        total=kept,
    )
    total = y.double() + has_bias * bias + epilogue.adds * skip
    expected = total if mode == "sum" else y.clone()
    if epilogue.gain is not None:
        expected = F.silu(F.normalize(total, dim=-1) * gain)
    assert relative_error(rms_norm.finish(y, epilogue, y), expected) < TOLERANCES[dtype]
    assert kept is None or relative_error(kept, total) < TOLERANCES[dtype]


def test_rms_norm_of_zeros_of_nan_and_of_the_largest_fp16(device):
    y = torch.full((1, 1, 3, 4), 65504, device=device, dtype=torch.float16)
    y[..., 0, :], y[..., 1, 0] = 0, torch.nan
    epilogue = Epilogue(gain=torch.ones(4, device=device))
    zeros, spoiled, largest = rms_norm.finish(
        y, epilogue._replace(activation=Activation("none")), y
    )[0, 0]
    assert not zeros.any() and spoiled.isnan().all() and (largest == 0.5).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "size",
    [(1, 1, 8, 512), (1, 45, 45, 128), (9, 30, 30, 96), (2, 700, 500, 128), (1, 400, 400, 512)],
    ids=str,
)
def test_the_planners_bound_on_scratch_memory_is_true(size, dtype, monkeypatch):
    monkeypatch.setenv("LABKIT_KERNELS", "torch")
    x, addend = torch.randn(2, *size, device="cuda", dtype=dtype)
    vector = torch.randn(size[3], device="cuda")
    _, affine = group_norm.gather(Sum(x), vector, vector, 32, 1e-6)
    for call in (
        lambda: group_norm.gather(Sum(x, vector, addend), vector, vector, 32, 1e-6),
        lambda: group_norm.apply(x, affine, silu=True, out=x),
        lambda: rms_norm.finish(x, Epilogue(vector, addend, vector, addend), x),
    ):
        assert peak_call(call, x.device)[1] <= elementwise_bytes(Shape(*size, dtype), x.device)


@pytest.mark.gpu
def test_an_item_past_two_billion_elements(monkeypatch):
    monkeypatch.setenv("LABKIT_KERNELS", "torch")
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    x = torch.ones(1, 4096, 4097, 128, device="cuda", dtype=torch.bfloat16)
    x[:, 2048:] = 5
    ones = torch.ones(128, device="cuda")

    def call():
        _, affine = group_norm.gather(Sum(x), ones, 0 * ones, 32, 1e-6)
        return group_norm.apply(x, affine, silu=False, out=x)

    assert peak_call(call, x.device)[1] < 2**20
    assert [*x[:, :2048].aminmax(), *x[:, 2048:].aminmax()] == [-1, -1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "shape"),
    [(seeded_vae, (2, 4, 40, 48)), (lambda: seeded_family("Wan 2.1"), (1, 16, 2, 20, 24))],
    ids=["SD", "Wan 2.1"],
)
def test_a_decode_is_no_further_from_fp32_than_diffusers(make, shape, dtype, monkeypatch):
    monkeypatch.setenv("LABKIT_KERNELS", "torch")
    with torch.device("cuda"):
        vae = torch.nn.Module.to(make(), dtype)
    wide, decoder = torch.nn.Module.float(copy.deepcopy(vae)), labkit.Decoder(vae)
    for deviation in (1, 1, 8):  # later calls capture a graph, and replay it
        latent = deviation * torch.randn(shape, device="cuda", dtype=dtype)
        exact = wide.decode(latent.float()).sample
        allowed = relative_error(vae.decode(latent).sample, exact)
        assert relative_error(decoder(latent), exact) < allowed
    assert decoder.stats()["graph_error"] is None
