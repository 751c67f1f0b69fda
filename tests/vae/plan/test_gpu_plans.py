"""Plans for a GPU need none: the weights are on the meta device."""

import pytest
import torch
from helpers import small_vae

from labkit import devices
from labkit.memory import free
from labkit.ops.conv.database import Database
from labkit.vae.families import kl
from labkit.vae.graph.pack import pack
from labkit.vae.plan.images import ImagePlanner
from labkit.vae.plan.planner import Policy
from labkit.vae.precision import resolve

GPU, SIZE, MIB = torch.device("cuda", 0), torch.Size((1, 4, 512, 512)), 2**20
BUDGET_BYTES = 128 * MIB  # one activation at full resolution is 256 MiB


@pytest.fixture
def planner(monkeypatch):
    for name in ("runs_triton", "runs_tma", "has_native_allocator"):
        monkeypatch.setattr(devices, name, lambda device: True)
    monkeypatch.setattr(devices, "runs_ptx", lambda device: False)  # so nothing asks the card
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(devices, "shared_bytes", lambda device: 227 * 1024)
    monkeypatch.setattr(free, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(free, "free_host_bytes", lambda: 2**36)
    monkeypatch.setattr(Database, "winner", lambda self, subject: None)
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


@pytest.mark.parametrize("options", [{"graphs": False}, {"budget_bytes": None}], ids=str)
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
