"""Every VAE family in the suites: seeded by name, or from a checkpoint."""

import pytest
import torch
from helpers import relative_error, small_family

import labkit
from labkit.suites.vae import families, flicker, image_models
from labkit.suites.vae.photograph import Photograph, round_trips
from labkit.ui.studies import pictures
from labkit.vae import sizes
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.families.diffusers_vae import graph_of
from labkit.vae.files import models

CPU = torch.device("cpu")


def test_the_suites_know_every_family():
    assert set(families.FAMILIES) == {families.SD, *models.FAMILIES}


@pytest.mark.parametrize("direction", [DECODE, ENCODE], ids=["decode", "encode"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_table_agrees_with_the_real_architecture(name, direction):
    family = families.FAMILIES[name]
    with torch.device("meta"):
        graph = graph_of(families.seeded(name, direction), direction)
    assert family.side == max(graph.scales.values())
    assert family.stretch == (max(graph.stretches.values()) if graph.links_frames else 1)
    for width, height, frames in (family.gpu_size, family.cpu_size, family.fitted((1, 1, 1))):
        assert sizes.flops(graph, sizes.input_size(graph, 1, height, width, frames)) > 0


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("decode", "Qwen-Image 2.1"),
        ("encode", "DC-AE"),
        ("video", "LTX-Video"),
        ("encode", "LTX-2"),
        ("video", "HunyuanVideo 1.5"),
    ],
)
def test_a_narrow_family_matches_diffusers(name, family):
    suite = getattr(labkit.suites, name)(family=family, device="cpu", quick=True)
    assert suite.cases[0]["vae"] == f"narrow {family}"
    state, x = suite.inputs(**suite.cases[0])
    assert relative_error(suite.variants["labkit"](state, x), state.model.reference(x)) < 1e-4


def test_sds_decode_cases_name_no_vae_as_stored_ones_do():
    suite = labkit.suites.decode(family="SD, TAESD, SD", sizes="16x8", dtype="fp32", device="cpu")
    case = {"width": 16, "height": 8, "dtype": "fp32"}
    assert suite.cases == [case, case | {"vae": "TAESD"}]


@pytest.mark.parametrize(
    ("name", "family", "cause"),
    [
        ("decode", "LTX-2", "a video VAE, for the video suite"),
        ("tiling", "Qwen-Image", "a video VAE, for the video suite"),
        ("video", "Wan 2.1, TAESD", "an image VAE, for the decode suite"),
        ("decode", "taesd", "one of SD, Qwen-Image 2.1, DC-AE, TAESD, not 'taesd'"),
        ("chunks", ["LTX-2"], "family must be one of"),
    ],
    ids=str,
)
def test_a_family_that_does_not_suit_is_refused(name, family, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(labkit.suites, name)(family=family, device="cpu")


def test_an_ltx_checkpoint_gets_its_own_size_and_a_timestep(tmp_path):
    small_family("LTX-Video 0.9.5").save_pretrained(tmp_path)
    table = labkit.suites.video(checkpoint=tmp_path, device="cpu", quick=True).run()
    assert set(table["status"]) == {"ok"}, list(table["reason"])
    assert table["params"][0]["frames"] == 9 and table["floor_s"][0] > 0
    study = flicker.study(None, 2, None, tmp_path, CPU, quick=True)
    assert max(study.errors["labkit in fp32"]) < 1e-4


@pytest.mark.parametrize(
    ("name", "direction"),
    [("HunyuanVideo 1.5", DECODE), ("LTX-2", ENCODE), ("TAESD", ENCODE)],
    ids=["numpy flags and a mask", "unflatten", "no distribution"],
)
def test_torch_compile_traces_one_graph(name, direction, quick_compile):
    model = image_models.Model(small_family(name), CPU, direction)
    width, height, frames = families.FAMILIES[name].fitted((1, 1, 3))
    x = model.random_input(2, height, width, frames if model.graph.links_frames else 1)
    with torch.no_grad():
        compiled = model.compiled(torch.float32)(image_models.channels_last(x))
    assert relative_error(compiled, model.reference(x)) < 1e-4


@pytest.mark.parametrize("name", ["Qwen-Image 2.1", "DC-AE"])
def test_the_photograph_through_a_checkpoint_with_alpha_or_without_a_distribution(name, tmp_path):
    small_family(name).save_pretrained(tmp_path)
    original, results = round_trips(tmp_path, torch.float32, CPU, quick=True)
    assert results["labkit"].image.shape == original.shape
    assert results["labkit"].latent_error < 1e-4
    assert pictures.tiles(Photograph(tmp_path, CPU, quick=True)).count("<img") == 5


@pytest.mark.parametrize("name", families.IMAGE[1:])
def test_diffusers_blends_tiles_of_the_size_asked_for(name):
    model = image_models.Model(small_family(name), CPU)
    scale = max(model.graph.scales.values())
    latent, seen = model.random_input(1, 8 * scale, 12 * scale), []
    model.fp32.decoder.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[-1]))
    image = image_models.blended(model.fp32, latent, 8 * scale, scale)
    assert max(seen) == 8 and image.shape == model.reference(latent).shape
