"""Backward passes, optimizer steps and random ops, as people write them."""

import copy
import os
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch import nn

from labkit.suites import lookup


def statuses(table):
    return dict(table["status"])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.save_for_backward(x)
        ctx.rule = backward
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.rule(ctx.saved_tensors[0], grad), None


def sine(backward):
    return lambda x: Sine.apply(x, backward)


RIGHT, ZEROS = sine(lambda x, grad: grad * x.cos()), sine(lambda x, grad: 0 * grad)


@pytest.mark.parametrize("give", [lambda x: None, lambda x: x.grad])
def test_a_custom_backward_pass_is_checked(judged, give):
    def trained(fn):
        return lambda x: (fn(x).sum().backward(), give(x))[1]

    variants = {"base": trained(torch.sin), "right": trained(RIGHT), "zeros": trained(ZEROS)}
    table = judged(variants, lambda: torch.randn(64, requires_grad=True))
    assert statuses(table) == {"base": "ok", "right": "ok", "zeros": "wrong"}


@pytest.mark.parametrize("order", [1, -1])
def test_gradients_may_be_taken_either_way(judged, order):
    variants = {
        "backward": lambda x: (x.sin().sum().backward(), x.grad.clone())[1],
        "grad": lambda x: torch.autograd.grad(x.sin().sum(), x)[0],
    }
    table = judged(dict([*variants.items()][::order]), lambda: torch.randn(8, requires_grad=True))
    assert set(table["status"]) == {"ok"}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_backward_option_checks_gradients(judged, requires_grad):
    backwards = []
    variants = {
        "base": torch.sin,
        "right": sine(lambda x, grad: backwards.append(1) or grad * x.cos()),
        "zeros": ZEROS,
        "ignores its gradient": sine(lambda x, grad: x.cos()),
        "detached": lambda x: x.detach().sin(),
    }
    with torch.no_grad():
        table = judged(
            variants, lambda: torch.randn(64, requires_grad=requires_grad), backward=True
        )
    assert list(table["status"]) == ["ok", "ok", "wrong", "wrong", "wrong"]
    assert "the gradient of argument 0" in table.loc["zeros", "reason"]
    assert len(backwards) > table.loc["right", "n"]


def test_the_backward_option_with_nothing_to_differentiate_is_unchecked(judged):
    row = judged({"base": lambda x: x.detach().sin()}, backward=True).loc["base"]
    assert row["status"] == "unchecked" and "no gradient" in row["reason"]


def network():
    """The first bias lies before a norm, so its gradient is rounding noise."""
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4))


def by_hand(model, x):
    return model[3](model[2](model[1](x @ model[0].weight.T + model[0].bias)))


def test_a_gradient_that_is_rounding_noise_is_no_fault(judged):
    variants = {
        "base": lambda model, x: model(x),
        "reordered": lambda model, x: by_hand(model, x.flip(0)).flip(0),
        "frozen": lambda model, x: model[3](model[:3](x).detach()),
    }
    table = judged(variants, lambda: (network(), torch.randn(32, 8)), backward=True)
    assert statuses(table) == {"base": "ok", "reordered": "ok", "frozen": "wrong"}


def test_each_variant_may_have_a_module_of_its_own(judged, where):
    def inputs():
        model = network()
        return model, copy.deepcopy(model), torch.randn(32, 8)

    def doubled(model, x):
        y = model(x)
        return 2 * y - y.detach()

    variants = {
        "base": lambda a, b, x: a(x),
        "right": lambda a, b, x: by_hand(b, x),
        "wrong": lambda a, b, x: doubled(b, x),
    }
    expected = {"base": "ok", "right": "ok", "wrong": "wrong"}
    assert statuses(judged(variants, inputs, backward=True)) == expected
    a, b, c = (copy.deepcopy(model) for model in [network().to(where)] * 3)
    variants = {"base": a, "right": b, "wrong": lambda x: doubled(c, x)}
    assert statuses(judged(variants, lambda: torch.randn(32, 8), backward=True)) == expected


def training(model, optimizer, x, scale=1):
    optimizer.zero_grad()
    (scale * model(x).square().mean()).backward()
    optimizer.step()


@pytest.mark.parametrize("warm", [False, True])
def test_an_optimizer_from_inputs_is_checked(judged, warm):
    states = []

    def inputs():
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(32, 8)
        plain = torch.optim.Adam(model.parameters(), foreach=False)
        foreach = torch.optim.Adam(model.parameters(), foreach=True)
        for optimizer in (plain, foreach) * warm:
            optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
            training(model, optimizer, x)
        foreach.load_state_dict(copy.deepcopy(plain.state_dict()))
        return model, plain, foreach, x

    def again(model, plain, foreach, x):
        states.append(len(plain.state))
        training(model, plain, x)

    variants = {
        "base": lambda model, plain, foreach, x: training(model, plain, x),
        "again": again,
        "foreach": lambda model, plain, foreach, x: training(model, foreach, x),
        "uphill": lambda model, plain, foreach, x: training(model, plain, x, -1),
        "no step": lambda model, plain, foreach, x: model(x).square().mean().backward(),
    }
    table = judged(variants, inputs)
    assert list(table["status"]) == ["ok", "ok", "ok", "wrong", "wrong"]
    # What is timed is a usual step, and not the first, which makes the state.
    assert sum(map(bool, states)) >= table.loc["again", "n"]


def test_a_notebooks_own_model_is_restored_and_left_as_it_was(judged, where):
    model = network().to(where)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    before = copy.deepcopy(model.state_dict())

    def step(scale):
        return lambda x: (training(model, optimizer, x, scale), schedule.step())[1]

    table = judged({"a": step(1), "b": step(1.0), "wrong": step(2)}, lambda: torch.randn(32, 8))
    assert statuses(table) == {"a": "ok", "b": "ok", "wrong": "wrong"}
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert not optimizer.state and model[0].weight.grad is None
    assert schedule.get_last_lr() == [0.1] == [optimizer.param_groups[0]["lr"]]


def test_a_variant_that_switches_a_module_does_not_switch_it_for_others(judged):
    modes = []
    variants = {
        "base": lambda model, x: (modes.append(model.training), model(x))[1],
        "eval": lambda model, x: model.eval()(x),
    }
    table = judged(variants, lambda: (nn.Linear(4, 4), torch.randn(2, 4)))
    assert set(table["status"]) == {"ok"} and all(modes)


def test_a_random_op_repeats_from_one_seed(judged):
    variants = {
        "base": lambda x: F.dropout(x, 0.1),
        "module": nn.Dropout(0.1),
        "other": lambda x: F.dropout(x, 0.2),
    }
    assert statuses(judged(variants)) == {"base": "ok", "module": "ok", "other": "wrong"}


def test_a_generator_among_the_arguments_is_rewound(judged, where):
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator, device=where)

    table = judged({"a": noisy, "b": noisy}, lambda: (torch.randn(8), torch.Generator(where)))
    assert set(table["status"]) == {"ok"}


@pytest.mark.parametrize("is_separate", [False, True])
def test_a_reference_that_does_not_repeat_leaves_all_unchecked_and_timed(judged, is_separate):
    def noisy(x):
        return x + int.from_bytes(os.urandom(3))

    table = judged({"a": noisy, "b": noisy}, reference=noisy if is_separate else None)
    assert set(table["status"]) == {"unchecked"} and table["n"].all()
    assert "same twice" in table.loc["b", "reason"]


def test_the_manuals_training_recipes_run():
    _, _, recipes = (ROOT / "docs/lab/checks.md").read_text().partition("## Recipes")
    blocks, names = re.findall(r"```python\n(.*?)```", recipes, re.DOTALL), {"__name__": "manual"}
    assert len(blocks) == 3
    for block in blocks:
        exec(block, names)
        table = lookup.quickened(names["suite"]).run()
        assert set(table["status"]) == {"ok"}, list(table["reason"])
