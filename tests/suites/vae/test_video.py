import pytest
import torch
from helpers import small_causal_vae, small_vae, tiny_causal_vae

import labkit
from labkit.suites.vae import flicker


def test_by_default_each_family_is_a_case():
    cases = labkit.suites.video(device="cpu").cases
    assert [case["vae"] for case in cases] == [
        "narrow Wan 2.1",
        "narrow Wan 2.2",
        "narrow Qwen-Image",
    ]
    assert [case["frames"] for case in cases] == [17, 9, 1]


@pytest.mark.parametrize(("family", "size"), [("Wan 2.2", "32x16x5"), ("Qwen-Image", "16x24x1")])
def test_a_seeded_family(family, size):
    table = labkit.suites.video(family=family, sizes=size, device="cpu", quick=True).run()
    assert list(table["status"]) == ["ok", "ok"], list(table["reason"])
    assert "seeded random weights" in table["note"][0] and table["floor_s"][0] > 0


def test_a_checkpoint_and_torch_compile(tmp_path, quick_compile):
    tiny_causal_vae().save_pretrained(tmp_path)
    suite = labkit.suites.video(sizes="4x4x3", checkpoint=tmp_path, compile=True, quick=True)
    table = suite.run()
    assert list(table["variant"]) == ["diffusers", "torch.compile", "labkit"]
    assert set(table["status"]) == {"ok"}, list(table["reason"])
    assert str(tmp_path) in table["case"][0] and "seeded" not in table["note"][0]


def test_a_length_that_no_latent_gives_is_a_row_with_its_reason():
    table = labkit.suites.video(sizes="16x16x8", device="cpu", quick=True).run()
    assert set(table["reason"]) == {"a clip's frames must be 1 more than a multiple of 4, not 8"}


def test_a_checkpoint_of_the_other_kind_names_its_suite(tmp_path):
    small_vae().save_pretrained(tmp_path / "image")
    small_causal_vae().save_pretrained(tmp_path / "video")
    for suite in (labkit.suites.video, labkit.suites.chunks):
        with pytest.raises(ValueError, match="an image VAE, for the decode suite"):
            suite(checkpoint=tmp_path / "image")
    with pytest.raises(ValueError, match="a video VAE, for the video suite"):
        labkit.suites.decode(checkpoint=tmp_path / "video")


def test_chunks_take_memory_and_a_budget_that_is_too_small_says_so():
    options = {"sizes": "32x32x17", "lengths": "1, 4", "budgets": "1KiB"}
    rows = labkit.suites.chunks(device="cpu", quick=True, **options).run().set_index("variant")
    assert list(rows["status"]) == ["ok", "ok", "ok", "error"]
    assert rows.loc["chunks of 1", "peak_bytes"] < rows.loc["chunks of 4", "peak_bytes"]
    assert "the least is" in rows.loc["in 1.00 KiB", "reason"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lengths": "1 two"}, "length.*'two'"),
        ({"lengths": 0}, "length.*0"),
        ({"lengths": [True]}, "length.*True"),
        ({"lengths": 1.5}, "lengths are a list"),
        ({"family": "wan"}, "one of Wan 2.1, Wan 2.2, Qwen-Image, LTX-Video, .*, not 'wan'"),
        ({"sizes": "64x64"}, "width×height×frames"),
    ],
    ids=str,
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.suites.chunks(device="cpu", **options)


def test_the_error_jumps_at_a_border_only_where_chunks_start_afresh():
    study = flicker.study("16x16x17", 2, "Wan 2.1", None, torch.device("cpu"), quick=True)
    apart = study.errors["diffusers in fp32, each chunk on its own"]
    assert study.borders == [1, 9] and len(apart) == 17
    assert max(apart[:9]) < 1e-4 < 0.1 < apart[9]
    assert max(study.errors["labkit in fp32"]) < 1e-4
