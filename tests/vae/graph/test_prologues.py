"""Whole networks whose convolutions go to Winograd in fp16, as wide ones do on a GPU."""

import copy
from collections import Counter

import pytest
import torch
from helpers import (
    clip_latent,
    least_bytes,
    relative_error,
    small_causal_vae,
    small_vae,
)
from torch import nn

import labkit
from labkit import devices
from labkit.ops.conv import select
from labkit.ops.conv.database import Database, default_path
from labkit.ops.conv.registry import SOLVERS
from labkit.vae.families.diffusers_vae import numbers
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.graph.ops.norm import GroupNorm

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)

WINOGRAD = SOLVERS["winograd, fp16"]
ERROR = 8e-3


@pytest.fixture
def ran(monkeypatch):
    """Winograd wins wherever it applies. This counts its calls by their prologue."""
    calls, real = Counter(), WINOGRAD.run_all

    def counted(problem, *arguments):
        calls[problem.prologue] += 1
        return real(problem, *arguments)

    monkeypatch.setattr(WINOGRAD, "cost", lambda problem: 0.01)
    monkeypatch.setattr(WINOGRAD, "run_all", counted)
    return calls


def sd(device):
    return small_vae((16, 32), layers_per_block=0, mid_block_add_attention=False).to(device)


def test_group_norms_are_merged_into_their_convolutions(device, ran):
    vae, latent = sd(device), torch.randn(2, 4, 3, 2, device=device)
    decoder = labkit.Decoder(vae, "fp16")
    assert relative_error(decoder(latent), vae.decode(latent).sample) < ERROR
    assert set(ran) == {"norm"} and decoder.stats()["fallback"] is None
    planner = decoder._runner.engine.planner
    steps, _ = next(planner.programs(latent.shape, planner.by_rule(latent.shape, 2**30)))
    sides = {step.outputs[0].shape.height for step in steps if isinstance(step.op, GroupNorm)}
    assert sides == {3}  # at the latent's resolution, convolutions stay direct


@pytest.mark.parametrize("method", ["decode", "encode"])
def test_a_clip_carries_its_past_through_winograd(device, ran, method):
    levels = {"dim_mult": [1], "temperal_downsample": [], "num_res_blocks": 0}
    vae = small_causal_vae(width=16, **levels).to(device)
    x = clip_latent(vae, 3, 2, 2) if method == "decode" else torch.randn(1, 3, 5, 2, 2).to(device)
    coder = (labkit.Decoder if method == "decode" else labkit.Encoder)(vae, "fp16", chunk=1)
    expected = numbers(getattr(vae, method)(x, return_dict=False)[0])
    assert relative_error(numbers(coder(x)), expected) < ERROR
    assert set(ran) == {"normed"} and coder.stats()["fallback"] is None


@pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:some of this VAE")
def test_a_norms_bound_follows_its_weights(device, ran):
    """fp16 could not hold these activations, so a direct convolution would overflow."""
    vae, latent = sd(device), torch.randn(1, 4, 2, 2, device=device)
    block = vae.decoder.up_blocks[1].resnets[0]
    block.norm1.weight.mul_(1e5)
    block.conv1.weight.mul_(1e-3)
    decoder = labkit.Decoder(vae, "fp16")
    assert relative_error(decoder(latent), vae.decode(latent).sample) < ERROR
    assert not decoder.stats()["retries"]["overflow"]


def test_mixed_precision_and_a_small_budget_do_without(device, ran):
    vae, latent = sd(device), torch.randn(1, 4, 2, 2, device=device)
    expected, budget_bytes = vae.decode(latent).sample, least_bytes(vae, latent, "fp16")
    for options in (("mixed",), ("fp16", budget_bytes)):
        assert relative_error(labkit.Decoder(vae, *options)(latent), expected) < ERROR
    assert not ran


def test_tuning_may_give_a_merged_norm_to_another_solver(device, ran):
    vae, latent = sd(device), torch.randn(1, 4, 2, 2, device=device)
    engine, database = labkit.Decoder(vae, "fp16")._current(latent)[1], Database(default_path())
    for problem in engine.planner.problems(latent.shape, engine.fitter.plan(latent.shape)):
        if problem.prologue == "norm":
            database.record(problem, "vendor", 1.0)
    assert relative_error(labkit.Decoder(vae, "fp16")(latent), vae.decode(latent).sample) < ERROR
    assert not ran


def test_tiles_take_large_weights_only_where_those_are_a_small_share(device, ran):
    vae = small_causal_vae(width=16).to(device)
    latent = clip_latent(vae, 2, 160, 160)
    planner = labkit.Decoder(vae, "fp16")._current(latent)[1].planner
    plain = planner._chunked(latent.shape, 1, None, False)
    added_bytes = planner._chunked(latent.shape, 1, None, True).size_bytes - plain.size_bytes
    for share in (0.9, 0.5, 0.2):
        plan = planner.by_rule(latent.shape, allowed_bytes := share * plain.size_bytes)
        assert plan.tile and plan.size_bytes <= allowed_bytes
        assert plan.large_weights == (0 < 4 * added_bytes <= allowed_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_at_its_real_width_a_vae_takes_winograd_within_the_error_allowed(device, family, dtype):
    with device:
        wide = seeded_vae() if family == "SD" else seeded_family("Wan 2.1")
        shape = (1, 4, 33, 30) if family == "SD" else (1, 16, 3, 13, 18)
        latents = [torch.randn(shape), 8 * torch.randn(shape), torch.full(shape, 0.7)]
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    decoder, allowed = labkit.Decoder(vae), 1 if dtype == torch.bfloat16 else 2
    for latent in (each.to(dtype) for each in latents):
        with devices.fp32_as(device, "ieee"):
            exact = wide.decode(latent.float()).sample
        own_error = relative_error(vae.decode(latent).sample, exact)
        assert relative_error(decoder(latent), exact) <= allowed * own_error
    engine = decoder._runner.engine
    problems = engine.planner.problems(latent.shape, engine.fitter.plan(latent.shape))
    assert WINOGRAD in {select.immediate(problem, Database(None)) for problem in problems}
