import pytest
import torch
from helpers import small_causal_vae, small_vae

import labkit
from labkit.suites.vae.photograph import quality, round_trips

CPU = torch.device("cpu")


def two_level_wan():
    return small_causal_vae(width=8, dim_mult=[1, 1], temperal_downsample=[True], num_res_blocks=0)


def cases_of(**options):
    cases = labkit.suites.encode(device="cpu", **options).cases
    return [(case["vae"].removeprefix("narrow "), case["frames"]) for case in cases]


def test_the_options_choose_the_families():
    assert cases_of() == [("SD", 1), ("Qwen-Image", 1), ("Wan 2.1", 17), ("Wan 2.2", 9)]
    assert cases_of(quick=True) == [("SD", 1), ("Wan 2.1", 5)]
    assert cases_of(sizes="64x32 64x32x9 64x32x1") == [("SD", 1), ("Wan 2.1", 9)]
    for family in ("Wan 2.2, SD", ["Wan 2.2", "SD"]):
        assert cases_of(family=family) == [("Wan 2.2", 9), ("SD", 1)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "SD, wan"}, "one of SD, .*, Wan 2.2, .*, not 'wan'"),
        ({"family": []}, "family is a list"),
        ({"sizes": "64"}, "width×height×frames"),
        ({"checkpoint": "./absent/folder"}, "there is no folder"),
    ],
    ids=str,
)
def test_a_bad_encode_option_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.suites.encode(device="cpu", **options)


def test_a_seeded_family_encodes_pixels_in_range():
    suite = labkit.suites.encode(family="Wan 2.2", sizes="32x16x5", device="cpu", quick=True)
    _, pixels = suite.inputs(**suite.cases[0])
    assert pixels.shape == (1, 3, 5, 16, 32) and pixels.abs().max() <= 1 and pixels.std() > 0.2
    table = suite.run()
    assert list(table["status"]) == ["ok", "ok"], list(table["reason"])
    assert "seeded random weights" in table["note"][0] and table["floor_s"][0] > 0


@pytest.mark.parametrize(
    ("make", "size"),
    [(lambda: small_vae((16,)), "6x4"), (two_level_wan, "4x4x1")],
    ids=["image", "video"],
)
def test_encode_with_a_checkpoint_and_torch_compile(make, size, tmp_path, quick_compile):
    make().save_pretrained(tmp_path)
    table = labkit.suites.encode(sizes=size, checkpoint=tmp_path, compile=True, quick=True).run()
    assert list(table["variant"]) == ["diffusers", "torch.compile", "labkit"]
    assert set(table["status"]) == {"ok"}, list(table["reason"])


def test_a_fallback_is_an_error_and_is_not_timed():
    suite = labkit.suites.encode(family="Qwen-Image", device="cpu", quick=True)
    state, pixels = suite.inputs(**suite.cases[0])
    state.vae.encoder.conv_in.register_forward_hook(lambda *_: None)
    with pytest.warns(match="own encode"), pytest.raises(RuntimeError, match="labkit fell back"):
        suite.variants["labkit"](state, pixels)


def test_the_photographs_round_trip_matches_diffusers():
    original, results = round_trips(None, torch.float32, CPU, quick=True)
    assert results["labkit"].latent_error < 1e-4
    assert quality(results["labkit"].image, original).psnr_db > 25
    assert quality(results["labkit"].image, results["diffusers"].image).psnr_db > 90


def test_a_video_vae_takes_the_photograph_as_one_frame(tmp_path):
    small_causal_vae().save_pretrained(tmp_path)
    original, results = round_trips(tmp_path, torch.float32, CPU, quick=True)
    assert results["labkit"].image.shape == original.shape
    assert results["labkit"].latent_error < 1e-4
