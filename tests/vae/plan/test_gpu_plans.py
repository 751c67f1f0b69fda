"""Plans for a GPU need none: the weights are on the meta device."""

import pytest
import torch
from helpers import small_vae

from labkit import devices
from labkit.memory import free
from labkit.ops.conv.database import Database
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.families import kl
from labkit.vae.families.diffusers_vae import graph_of
from labkit.vae.files.models import seeded_family
from labkit.vae.graph.pack import pack
from labkit.vae.plan.clips import ClipPlanner, chunk_buffers
from labkit.vae.plan.images import ImagePlanner
from labkit.vae.plan.planner import Policy
from labkit.vae.precision import resolve
from labkit.vae.sizes import input_size

GPU, SIZE, MIB = torch.device("cuda", 0), torch.Size((1, 4, 512, 512)), 2**20
BUDGET_BYTES = 128 * MIB  # one activation at full resolution is 256 MiB


@pytest.fixture
def hopper(monkeypatch):
    for name in ("runs_triton", "runs_tma", "has_native_allocator"):
        monkeypatch.setattr(devices, name, lambda device: True)
    monkeypatch.setattr(devices, "runs_ptx", lambda device: False)  # so nothing asks the card
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(devices, "shared_bytes", lambda device: 227 * 1024)
    monkeypatch.setattr(free, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(free, "free_host_bytes", lambda: 2**36)
    monkeypatch.setattr(Database, "winner", lambda self, subject: None)


@pytest.fixture
def planner(hopper):
    vae = small_vae((128, 128), mid_block_add_attention=False)
    graph = pack(kl.decoder(kl.HOSTS["diffusers"], vae), torch.device("meta"), torch.bfloat16)
    shared = graph, resolve("bf16", GPU, torch.bfloat16), GPU, Policy(Database(None))
    return lambda budget_bytes=BUDGET_BYTES, **options: ImagePlanner(
        *shared, budget_bytes, **options
    )


def test_large_weights_are_for_whole_frames_and_plain_frames_come_before_strips(planner):
    planner, weight_bytes = planner(), 100 * MIB
    planner._footprints[True].weight_bytes = lambda steps: weight_bytes
    plain_bytes = planner._frame_bytes(SIZE, 1, False)
    large_bytes = planner._frame_bytes(SIZE, 1, True)
    plans = [planner.plan(SIZE, size) for size in (large_bytes, plain_bytes, plain_bytes - 1)]
    kinds = [(plan.large_weights, plan.schedule is None) for plan in plans]
    assert kinds == [(True, True), (False, True), (False, False)]
    assert not planner.named("tile", 512, SIZE, 2**40).large_weights


def test_a_spill_is_pinned_staged_and_replayed(planner):
    plan = planner().plan(SIZE, BUDGET_BYTES)
    assert plan.graph and plan.schedule.is_pinned and plan.size_bytes <= BUDGET_BYTES
    assert any(leg.is_staged for leg, _, _ in plan.schedule.legs)


@pytest.mark.parametrize("why", ["forbidden", "little RAM"])
def test_a_pageable_spill_is_neither_staged_nor_replayed(planner, monkeypatch, why):
    least = planner()
    size_bytes = least.least_bytes(SIZE)
    if why == "little RAM":
        spilled_bytes = least.plan(SIZE, size_bytes).schedule.host_bytes
        monkeypatch.setattr(free, "free_host_bytes", lambda: 3 * spilled_bytes)
    plan = planner(pins=why != "forbidden").plan(SIZE, size_bytes)
    assert plan.schedule.host_bytes and not plan.schedule.is_pinned and not plan.graph
    assert not any(leg.is_staged for leg, _, _ in plan.schedule.legs)


@pytest.mark.parametrize("options", [{"holds": False}, {"budget_bytes": None}], ids=str)
def test_a_plan_that_will_not_be_replayed_has_fewer_launches(planner, options):
    replayed, launched = (planner(**each).plan(SIZE, BUDGET_BYTES) for each in ({}, options))
    assert not launched.graph and launched.schedule.steps < replayed.schedule.steps


def test_strips_share_their_programs_and_later_calls_derive_none(planner):
    planner = planner()
    legs = planner.plan(SIZE, BUDGET_BYTES).schedule.legs
    _, sweep, rows = max(legs, key=lambda each: each[1].count(each[2]))
    strips = sweep.strips(rows, planner.mode)
    assert len(strips) > 20 and len({id(strip.steps) for strip in strips}) <= 5
    assert sweep.strips(rows, planner.mode) is strips


@pytest.mark.parametrize("direction", [DECODE, ENCODE], ids=["decode", "encode"])
@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2", "LTX-2", "HunyuanVideo 1.5"])
def test_every_chunk_and_tile_fits_the_places_of_the_largest(
    hopper, monkeypatch, family, direction
):
    """Pieces of Winograd and chunks of attention are evened out, so smaller is not always less."""
    monkeypatch.setattr(devices, "flops_per_byte", lambda device: 160)
    with torch.device("meta"):
        graph = pack(
            graph_of(seeded_family(family), direction), torch.device("meta"), torch.bfloat16
        )
    shared = graph, resolve("bf16", GPU, torch.bfloat16), GPU, Policy(Database(None)), None
    planner = ClipPlanner(*shared, chunk=None)
    for height, width, length, side in [
        (480, 832, 1, None),
        (528, 512, 3, None),
        (720, 1280, 2, 70),
    ]:
        scale, stretch = max(graph.scales.values()), max(graph.stretches.values())
        frames = 1 + stretch * (2 * length - 1)
        size = input_size(graph, 1, height // scale * scale, width, frames)
        plan = planner._chunked(size, length, side and side * 8 // scale, True)
        for steps, _ in planner.programs(size, plan):
            ops = {step.op for step in steps}
            (stage,) = (s for s in plan.chunks.stages if s.graph.nodes[-1].op in ops)
            assert len(chunk_buffers(stage, steps)) == len(stage.offsets)


def test_winograd_is_given_up_before_chunks_become_very_short(hopper, monkeypatch):
    monkeypatch.setattr(devices, "flops_per_byte", lambda device: 160)
    with torch.device("meta"):
        graph = pack(graph_of(seeded_family("LTX-Video")), torch.device("meta"), torch.bfloat16)
    shared = graph, resolve("bf16", GPU, torch.bfloat16), GPU, Policy(Database(None)), None
    planner, size = ClipPlanner(*shared, chunk=None), input_size(graph, 1, 704, 1216, 121)
    roomy = planner.plan(size, 2**40)
    tight = planner.plan(size, planner._chunked(size, 1, None, True).size_bytes)
    assert (roomy.large_weights, roomy.chunks.length) == (True, 8)
    assert not tight.large_weights and tight.chunks.length > 2
