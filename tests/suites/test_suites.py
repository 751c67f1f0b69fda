import pytest
import torch
from helpers import small_vae

import labkit


def test_decode_says_that_its_weights_are_seeded_and_restores_torchs_settings():
    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    table = labkit.suites.decode(sizes="16x8", quick=True).run()
    assert list(table["variant"]) == ["diffusers", "labkit"] and set(table["status"]) == {"ok"}
    assert "seeded random weights" in table["note"][0] and table["floor_s"][0] > 0
    assert table["error"][1] <= max(1e-4, table["error"][0])
    after = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    assert after == before and not torch.backends.cudnn.allow_tf32


def test_decode_with_a_checkpoint_and_torch_compile(tmp_path, quick_compile):
    small_vae((16,), latent_channels=16).save_pretrained(tmp_path)
    suite = labkit.suites.decode(sizes=[(6, 4)], checkpoint=tmp_path, compile=True, quick=True)
    table = suite.run()
    assert list(table["variant"]) == ["diffusers", "torch.compile", "labkit"]
    assert set(table["status"]) == {"ok"}, list(table["reason"])
    assert str(tmp_path) in table["case"][0] and "seeded" not in table["note"][0]


def test_a_size_that_no_latent_gives_is_a_row_with_its_reason():
    table = labkit.suites.decode(sizes="20x16", quick=True).run()
    assert set(table["reason"]) == {"an image's sides must be multiples of 8, not 20×16"}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_matmul_suite_runs(dtype):
    table = labkit.suites.matmul(shapes="3x5x7", dtype=dtype, quick=True).run()
    assert set(table["status"]) == {"ok"} and (table["error"] > 0).all()


@pytest.mark.parametrize(
    "shapes", ["1x2x3 4x5x6", "1 × 2 × 3, 4X5X6", ["1x2x3", [4, 5, 6], (1, 2, 3)]]
)
def test_ways_to_list_shapes(shapes):
    assert [case["n"] for case in labkit.suites.matmul(shapes=shapes).cases] == [3, 6]


@pytest.mark.parametrize(
    "options",
    [{"dtype": "half"}, {"quick": "false"}, {"shapes": 64}, {"shapes": ""}, {"shapes": "8x8"}],
)
def test_a_bad_suite_option_is_refused(options):
    with pytest.raises(ValueError, match=r"dtype|True or False|shapes|case|m×k×n"):
        labkit.suites.matmul(**options)
