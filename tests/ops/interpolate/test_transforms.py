"""labkit.interpolate under `torch.func` and forward-mode derivatives, eager and compiled."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import labkit

pytestmark = pytest.mark.filterwarnings("ignore")


def ours(x):
    return labkit.interpolate(x, scale_factor=1.5, mode="bilinear")


def theirs(x):
    return F.interpolate(x, scale_factor=1.5, mode="bilinear")


def curved(fn):
    """A resize is linear, so alone it has no second derivative."""
    return lambda x: fn(x.sin()).sin()


def total(fn):
    return lambda x: curved(fn)(x).sum()


def tangent_of(fn, v):
    return lambda x: func.jvp(fn, (x,), (v,))[1]


def dual_tangent(fn, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, v))).tangent


def pulled_back(fn, x, v):
    y, pull = func.vjp(fn, x)
    return pull(y.cos())


# Each takes the function, a point and a direction.
TRANSFORMS = {
    "grad": lambda fn, x, v: func.grad(total(fn))(x),
    "vjp": pulled_back,
    "jvp": lambda fn, x, v: func.jvp(fn, (x,), (v,)),
    "dual": dual_tangent,
    "linearize": lambda fn, x, v: func.linearize(fn, x)[1](v),
    "vmap": lambda fn, x, v: func.vmap(fn, in_dims=2)(torch.stack([x, v], 2)),
    "functionalize": lambda fn, x, v: func.functionalize(fn)(x),
    "jvp of jvp": lambda fn, x, v: tangent_of(tangent_of(curved(fn), v), v.cos())(x),
    "jvp of grad": lambda fn, x, v: tangent_of(func.grad(total(fn)), v)(x),
    "grad of jvp": lambda fn, x, v: func.grad(total(tangent_of(curved(fn), v)))(x),
    "grad of a tangent": lambda fn, x, v: func.grad(total(lambda v: tangent_of(fn, v)(x)))(v),
    "grad of grad": lambda fn, x, v: func.grad(total(func.grad(total(fn))))(x),
    "grad of vmap": lambda fn, x, v: func.grad(total(func.vmap(fn)))(torch.stack([x, v])),
    "vmap of grad": lambda fn, x, v: func.vmap(func.grad(total(fn)))(torch.stack([x, v])),
    "functionalize of grad": lambda fn, x, v: func.functionalize(func.grad(total(fn)))(x),
    "jvp of functionalize": lambda fn, x, v: tangent_of(func.functionalize(fn), v)(x),
}
# These are too large for a large tensor.
JACOBIANS = {
    "jacrev": lambda fn, x, v: func.jacrev(fn)(x),
    "jacfwd": lambda fn, x, v: func.jacfwd(fn)(x),
    "hessian": lambda fn, x, v: func.hessian(total(fn))(x),
}
EVERY = TRANSFORMS | JACOBIANS


@functools.cache
def compiled(name):
    """One graph serves every path, since the operator picks its kernel when it runs."""
    # torch.compile cannot trace into these two, whatever they are applied to.
    whole = "linearize" not in name and "functionalize" not in name
    return torch.compile(EVERY[name], backend="aot_eager", fullgraph=whole, dynamic=False)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", EVERY)
def test_a_transform_gives_what_it_gives_of_pytorchs(path, device, own_kernels, name, is_compiled):
    x, v = (torch.randn(1, 1, 2, 3, device=device) for _ in range(2))
    transform = compiled(name) if is_compiled else EVERY[name]
    assert_close(transform(ours, x, v), EVERY[name](theirs, x, v))
    if path in ("cpu", "triton"):
        assert set(own_kernels) == ({"triton"} if path == "triton" else set())


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_of_a_large_resize_runs_labkits_kernel(
    own_kernels, name, is_compiled, monkeypatch
):
    monkeypatch.delenv("LABKIT_KERNELS", raising=False)

    # A scale of 2 has exact weights, so the two differ only by the order of their sums.
    def doubling(interpolate):
        return lambda x: interpolate(x, scale_factor=2, mode="bilinear")

    x, v = (torch.randn(2, 16, 250, 250, device="cuda") for _ in range(2))
    torch._dynamo.reset()
    transform = torch.compile(TRANSFORMS[name]) if is_compiled else TRANSFORMS[name]
    found = transform(doubling(labkit.interpolate), x, v)
    assert_close(found, TRANSFORMS[name](doubling(F.interpolate), x, v))
    assert set(own_kernels) == {"triton"}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_a_jacobian_is_exact_where_pytorchs_backward_is_not(device, jacobian, is_compiled):
    transform = jacobian(lambda x: labkit.interpolate(x, scale_factor=2.05))
    if is_compiled:
        transform = torch.compile(transform, backend="aot_eager", fullgraph=True)
    expected = torch.eye(4, device=device)[[0, 0, 0, 1, 1, 2, 2, 3]]
    assert torch.equal(transform(torch.randn(1, 1, 4, device=device)).view(8, 4), expected)


def test_a_gradient_hidden_by_vmap_or_in_a_tangent_is_the_exact_transpose(device):
    def fn(x):
        return labkit.interpolate(x, scale_factor=2.05)

    x = torch.randn(1, 1, 4, device=device, requires_grad=True)
    for y in (func.vmap(fn)(x[None]), dual_tangent(fn, x.detach(), x), func.functionalize(fn)(x)):
        assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [3, 2, 2, 1]


def test_functionalize_sees_changes_before_and_after_the_resize(device):
    def changing(fn, x):
        x = x.clone()
        view = x[..., 1:]
        x.mul_(2)
        return fn(view).add_(1)

    x = torch.randn(1, 2, 2, 3, device=device)
    assert_close(func.functionalize(changing)(ours, x), changing(theirs, x))


@pytest.mark.parametrize("path", ["gather", "triton"])
def test_vmap_over_an_empty_batch(device):
    assert func.vmap(ours)(torch.zeros(0, 1, 2, 4, 6, device=device)).shape == (0, 1, 2, 6, 9)
