"""An accelerated VAE's `to` leaves it as the stock VAE's would."""

import copy
import functools

import pytest
import torch
from helpers import small_vae
from torch import nn

import labkit

CALLS = [
    ((torch.float16,), {}),
    ((), {"dtype": torch.bfloat16}),
    ((torch.float32,), {}),
    (("cpu", torch.float16), {}),
    ((torch.float16, True), {}),
    ((), {"dtype": torch.float16, "memory_format": torch.channels_last}),
    ((torch.zeros(1).half(),), {}),
    ((torch.float64,), {}),
    (("cpu",), {}),
    ((), {}),
]


def assert_alike(vae, twin):
    ours, theirs = vae.state_dict(keep_vars=True), twin.state_dict(keep_vars=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    for one, other in zip(ours.values(), theirs.values(), strict=True):
        assert (type(one), one.requires_grad) == (type(other), other.requires_grad)
        torch.testing.assert_close(one.grad, other.grad, rtol=0, atol=0)


@pytest.mark.parametrize(("args", "kwargs"), CALLS)
def test_every_form_of_the_call_gives_the_stock_weights(args, kwargs):
    vae = small_vae(kind="AutoencoderKLFlux2")  # which has buffers of floats and of integers
    vae.decoder.requires_grad_()
    twin, weight = copy.deepcopy(vae), vae.decoder.conv_in.weight
    labkit.accelerate(vae)
    assert vae.to(*args, **kwargs) is vae and vae.decoder.conv_in.weight is weight
    assert_alike(vae, twin.to(*args, **kwargs))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "meta"])
def test_casts_in_a_row_round_as_pytorchs_do_and_keep_the_layout(where):
    vae = small_vae().to(where)
    vae.decoder.to(memory_format=torch.channels_last)
    vae.decoder.conv_in.bias[:3] = torch.tensor([1e6, 1e-7, 1 + 2**-11])
    twin = copy.deepcopy(vae)
    labkit.accelerate(vae)
    for dtype in (torch.float16, torch.float32, torch.bfloat16, torch.float16, torch.float16):
        assert_alike(vae.to(dtype), twin.to(dtype))


def with_a_gradient(vae):
    vae.decoder.conv_in.bias.grad = torch.ones_like(vae.decoder.conv_in.bias)


def with_integer_weights(vae):
    vae.codes = nn.Parameter(torch.arange(3), requires_grad=False)


def with_a_layer_that_resists(vae):
    vae.decoder.conv_in._apply = lambda fn: None


class Resisting(nn.Linear):
    def _apply(self, fn):
        return self


def with_a_class_that_resists(vae):
    vae.extra = Resisting(1, 1, bias=False)
    nn.init.ones_(vae.extra.weight)


@pytest.mark.parametrize(
    "change",
    [with_a_gradient, with_integer_weights, with_a_layer_that_resists, with_a_class_that_resists],
)
def test_an_unusual_vae_is_cast_by_diffusers(change):
    vae, twin = small_vae(), small_vae()
    change(vae), change(twin)
    labkit.accelerate(vae)
    assert_alike(vae.to(torch.float16), twin.to(torch.float16))


@pytest.mark.parametrize("name", ["to", "_apply"])
@pytest.mark.parametrize("is_earlier", [True, False])
def test_a_method_that_another_tool_has_wrapped_is_still_called(name, is_earlier):
    vae, calls = small_vae(), []

    def wrapper(method, *args):
        calls.append(name)
        return method(*args)

    if not is_earlier:
        labkit.accelerate(vae)
    setattr(vae, name, functools.partial(wrapper, getattr(vae, name)))
    labkit.accelerate(vae)
    assert vae.to(torch.float16).dtype == torch.float16 and calls == [name]


def test_a_plain_cast_skips_pytorchs_walk_and_a_quantized_vae_is_still_refused(monkeypatch):
    vae = small_vae()
    labkit.accelerate(vae)
    monkeypatch.delattr(nn.Module, "to")
    assert vae.to(torch.float16).dtype == torch.float16 == vae.to(dtype=torch.float16).dtype
    vae.is_quantized = True
    with pytest.raises(ValueError, match="quantized"):
        vae.to(torch.float32)
