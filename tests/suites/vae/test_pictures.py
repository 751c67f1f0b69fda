"""What takes trained weights: the demo VAE, and the studies that use it."""

from unittest import mock

import pytest
import torch
from helpers import relative_error, small_vae

import labkit
from labkit import package_data
from labkit.suites import suite_options
from labkit.suites.vae import image_models, techniques
from labkit.suites.vae.photograph import Photograph
from labkit.suites.vae.switches import Techniques
from labkit.vae.plan.planner import Policy


@pytest.fixture(scope="module")
def photograph():
    return Photograph(None, torch.device("cpu"), quick=True)


def test_the_demo_vae_is_small_and_trained(photograph):
    assert sum(path.stat().st_size for path in package_data.DEMO_VAE.iterdir()) < 5e6
    assert photograph.quality(photograph.original).psnr_db > 25


def test_psnr_and_the_largest_error_are_of_the_range_from_black_to_white(photograph):
    assert photograph.quality(photograph.whole + 0.02) == pytest.approx((40, 0.01), rel=1e-4)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16", "mixed"])
def test_no_precision_loses_quality(photograph, precision):
    image = labkit.Decoder(photograph.vae, precision)(photograph.latent)
    assert photograph.quality(image).psnr_db >= 40


def test_blended_tiles_change_the_picture_and_labkits_do_not(photograph):
    vae, latent = photograph.vae, photograph.latent
    decoder = labkit.Decoder(vae, memory_budget="5MiB")
    assert photograph.quality(decoder(latent)).psnr_db > 100 and decoder.stats()["plan"]["tile"]
    assert photograph.quality(image_models.blended(vae, latent, 64, 8)).psnr_db < 45
    assert not vae.use_tiling


def test_the_tiling_suite_times_blended_tiles_and_names_a_budget_that_is_too_small():
    table = labkit.suites.tiling(budgets="3MiB; 1 KiB", device="cpu", quick=True).run()
    rows = table.set_index("variant")
    assert list(rows["status"]) == ["ok", "ok", "ok", "ok", "error"]
    assert "the least is" in rows.loc["labkit in 1.00 KiB", "reason"]
    assert rows.loc["labkit in 3.00 MiB", "error"] < 1e-4 < rows.loc["diffusers tiled", "error"]


def test_ways_to_list_budgets():
    for typed in ("2GiB 1 MiB", "2 GiB,1MiB", " 2gib; 1048576,", ["2GiB", 2**20]):
        assert suite_options.budgets(typed) == [2**31, 2**20]
    with pytest.raises(ValueError, match="not '1,5GiB'"):
        suite_options.budgets("1,5GiB")


@pytest.mark.parametrize("off", [*Techniques._fields, "all"])
def test_a_technique_switched_off_changes_no_pixel(off):
    vae, latent = small_vae(), torch.randn(3, 4, 5, 4)
    switches = {name: off not in (name, "all") for name in Techniques._fields}
    decoder = techniques._decoder(vae, precision=False, **switches)
    for _ in range(2):
        assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-5
    stats = decoder.stats()
    assert bool(stats["pool"]["requests"]) == switches["pooling"]
    assert bool(stats["caches"]["hit_rate"]) == switches["caches"]


@pytest.mark.parametrize("video_solvers", [True, False, None])
def test_the_video_solvers_have_a_switch_that_by_default_follows_the_solvers(video_solvers):
    suite = techniques.techniques(quick=True, device="cpu")
    state, latent = suite.inputs(width=16, height=16, vae="Wan", batch=1, frames=5)
    suite.variants["labkit"](state, latent, tiles=False, solvers=False, video_solvers=video_solvers)
    (decoder,) = state.decoders.values()
    with mock.patch.object(Policy, "solver", return_value="by rule"):
        choose = decoder._runner.setting.policy.solver
        by_rule = [choose(mock.Mock(taps=taps), True) == "by rule" for taps in (1, 3)]
    assert by_rule == [False, bool(video_solvers)]
