"""Faults that users have reported of other decoders, in tiles and sizes."""

import random

import pytest
import torch
from helpers import least_bytes, make_seamless, small_vae

import labkit
from labkit.vae.plan.planner import Policy


@pytest.fixture
def vae():
    return small_vae((8, 16, 32, 32))


@pytest.fixture
def tiles_of_64(monkeypatch):
    monkeypatch.setattr(Policy, "tuned", lambda self, subject: "tile 64")


def worst_error(vae, latent, **options):
    decoder = labkit.Decoder(vae, **options)
    image = decoder(latent)
    assert decoder.stats()["plan"]["tile"]
    assert image.shape[2:] == (8 * latent.shape[2], 8 * latent.shape[3])
    return (image - vae.decode(latent).sample).abs().max()


def test_there_are_no_seams(vae, tiles_of_64):
    assert worst_error(vae, torch.randn(1, 4, 24, 24)) < 1e-4


@pytest.mark.parametrize("axis", [2, 3])
def test_colours_do_not_shift_where_one_half_differs(vae, axis):
    latent = torch.randn(1, 4, 16, 16)
    latent.narrow(axis, 8, 8).add_(2)
    assert worst_error(vae, latent, memory_budget=least_bytes(vae, latent)) < 1e-4


@pytest.mark.parametrize("side", [1, 5, 7, 8, 9])
def test_sides_around_the_tile(vae, side, tiles_of_64):
    for size in ((side, side), (side, 17), (17, side)):
        assert worst_error(vae, torch.randn(1, 4, *size)) < 1e-4


def test_seamless_textures_stay_seamless(vae):
    latent, decoder = torch.randn(1, 4, 4, 4), labkit.Decoder(vae, memory_budget="4MiB")
    decoder(latent)
    make_seamless(vae)
    image, rolled = decoder(latent), decoder(latent.roll((1, 1), (2, 3)))
    assert decoder.stats()["fallback"] is None
    assert (image.roll((8, 8), (2, 3)) - rolled).abs().max() < 1e-4
    assert (image - vae.decode(latent).sample).abs().max() < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_circular_padding_in_any_of_the_layers(seed):
    vae, draw = small_vae((8, 16)), random.Random(seed)
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d) and draw.random() < (0.1, 0.5, 0.9)[seed % 3]:
            module.padding_mode = "circular"
    latent = torch.randn(1, 4, 24, 16)
    expected = vae.decode(latent).sample
    for budget_bytes in (None, least_bytes(vae, latent)):
        image = labkit.Decoder(vae, memory_budget=budget_bytes)(latent)
        assert (image - expected).abs().max() < 1e-4


def test_a_fallback_says_that_it_keeps_no_budget(vae):
    make_seamless(vae).decoder.conv_in.padding_mode = "reflect"
    with pytest.warns(
        UserWarning, match="with no memory budget: a convolution has reflect padding"
    ):
        labkit.Decoder(vae, memory_budget="4MiB")(torch.randn(1, 4, 2, 2))


def test_the_last_of_17_copies_equals_the_first(vae):
    images = labkit.Decoder(vae, memory_budget="4MiB")(torch.randn(4, 5, 5).expand(17, -1, -1, -1))
    assert (images - images[0]).abs().max() < 1e-5 and images[-1].std() > 0.01
