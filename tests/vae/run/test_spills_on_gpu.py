"""Spills cross the bus on streams of their own, so what is tested here is mostly races."""

import gc
import random

import pytest
import torch
from helpers import least_bytes, make_seamless, relative_error, small_vae

import labkit
from labkit.memory import pinned
from labkit.vae.plan import images, schedule
from labkit.vae.plan.budget import Room
from labkit.vae.run import spills

pytestmark = pytest.mark.gpu
SLOW_CYCLES = 400_000  # far longer than a strip's launches


@pytest.fixture
def spilling(monkeypatch):
    """Strips of 16 rows, which keep on the host all that they can."""

    def time_s(self, rows, launch_s, leg):
        is_staged = leg.is_staged or not self.sweep(leg).spilled
        cost = len(self.sweep(leg).nodes) ** 2 + 100 * (leg.into == "arena") + (not is_staged)
        return cost * 1e-6 if self.sweep(leg).is_possible else 1e9

    monkeypatch.setattr(schedule.Scheduler, "_variant_s", time_s)
    monkeypatch.setattr(schedule.Scheduler, "_least_s", lambda *_: (0, 0))
    monkeypatch.setattr(schedule.Scheduler, "_fitting_rows", lambda *_: 16)
    monkeypatch.setattr(images.ImagePlanner, "_in_frames", lambda *_: None)


def in_strips(vae, kind=labkit.Decoder, **options):
    return kind(vae, memory_budget="1GiB", **options)


def latent(height=40):
    return torch.randn(1, 4, height, 24, device="cuda")


def assert_exact(decoder, vae, z):
    assert relative_error(decoder(z), vae.decode(z).sample) < 1e-4
    assert decoder.stats()["plan"]["spilled_bytes"] and decoder.stats()["graph_error"] is None


def slow_down(monkeypatch, which):
    """The copies or the kernels fall far behind, at random, so that a missing wait shows."""
    draw = random.Random(0)

    def slowed(kind, name):
        real = getattr(kind, name)

        def method(*arguments):
            torch.cuda._sleep(draw.randrange(SLOW_CYCLES))
            return real(*arguments)

        monkeypatch.setattr(kind, name, method)

    slowed(spills.Reader, "_move" if which == "copies" else "read")
    slowed(spills.Writer, "_move" if which == "copies" else "write")


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("slow", ["copies", "kernels"])
def test_each_latent_gives_its_own_image(spilling, monkeypatch, slow, graphs):
    slow_down(monkeypatch, slow)
    vae = small_vae().cuda()
    decoder = in_strips(vae, graphs=graphs)
    for height in (40, 40, 40, 40, 56, 56, 56, 40):  # the taller one needs more pinned memory
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_exact(decoder, vae, latent(height))
    assert bool(decoder.stats()["caches"]["graphs"]) == graphs
    legs = decoder._runner.engine.fitter.plan(latent().shape).schedule.legs
    assert any(leg.is_staged and len(sweep.spilled) > 1 for leg, sweep, _ in legs)


def test_seamless_textures_and_encoders(spilling, monkeypatch):
    slow_down(monkeypatch, "copies")
    vae = make_seamless(small_vae()).cuda()
    decoder, encoder = in_strips(vae), in_strips(plain := small_vae().cuda(), labkit.Encoder)
    for _ in range(4):
        assert_exact(decoder, vae, latent())
        x = torch.randn(1, 3, 81, 48, device="cuda")
        assert relative_error(encoder(x).parameters, plain.encode(x)[0].parameters) < 1e-4
    assert encoder.stats()["plan"]["spilled_bytes"]


def test_the_least_budget_spills_without_staging():
    vae = small_vae((32, 32)).cuda()
    decoder = labkit.Decoder(vae, memory_budget=least_bytes(vae, latent()))
    for _ in range(2):
        assert_exact(decoder, vae, latent())


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_leaves_no_copy_in_flight(spilling, monkeypatch, error):
    vae = small_vae().cuda()
    decoder, real, streams = in_strips(vae, graphs=False), spills.Reader._move, []
    assert_exact(decoder, vae, latent())

    def move(self, strip, rows):
        streams.append(torch.cuda.current_stream())
        if len(streams) == 5:
            torch.cuda._sleep(500 * SLOW_CYCLES)
        real(self, strip, rows)
        if len(streams) == 5:
            raise error("stop")

    monkeypatch.setattr(spills.Reader, "_move", move)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            decoder(latent())
        assert streams[-1] != torch.cuda.current_stream() and streams[-1].query()
    assert_exact(decoder, vae, latent())
    assert decoder.stats()["retries"]["out_of_memory"] == (error is not KeyboardInterrupt)


@pytest.mark.parametrize("how", ["trim", "release", "collect"])
def test_pinned_memory_is_kept_between_calls_and_then_given_back(spilling, how):
    vae = small_vae().cuda()
    decoder = in_strips(vae)
    decoder(latent())
    memory = decoder._runner.engine._host.block.memory
    for _ in range(3):
        decoder(latent())
    assert decoder._runner.engine._host.block.memory is memory and memory.is_pinned()
    assert len(memory) == decoder.stats()["plan"]["spilled_bytes"]
    if how == "collect":
        decoder = in_strips(vae)
        gc.collect()
    else:
        getattr(decoder._runner, how)()
    assert not memory.is_pinned()
    assert_exact(decoder, vae, latent())


@pytest.mark.parametrize("why", ["refused", "forbidden"])
def test_it_spills_to_pageable_memory_where_it_cannot_pin(spilling, monkeypatch, why):
    monkeypatch.setattr(pinned, "_FOR_ALL_DEVICES", 2**20)  # a flag that the runtime refuses
    vae, tries, real = small_vae().cuda(), [], pinned._forget_last_error
    monkeypatch.setattr(pinned, "_forget_last_error", lambda device: tries.append(real(device)))
    decoder = in_strips(vae)
    decoder._runner.change(room=Room(pins=why != "forbidden"))
    for _ in range(4):
        assert_exact(decoder, vae, latent())
    assert len(tries) == (why == "refused")
