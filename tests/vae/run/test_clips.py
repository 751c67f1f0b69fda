"""Video: diffusers' frames at any length, in any chunks, tiles and budget."""

import copy

import pytest
import torch
from helpers import (
    added_bytes,
    clip_latent,
    least_bytes,
    relative_error,
    small_causal_vae,
    small_family,
    small_vae,
    tiny_causal_vae,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.memory.pool import Pool
from labkit.vae.run import engine

CONFIGS = [
    {},
    {"family": "Wan 2.2"},
    {"family": "Qwen-Image"},
    {"family": "Wan 2.2", "dim_mult": [1, 4, 4], "temperal_downsample": [True, False]},
    {"family": "Wan 2.2", "dim_mult": [1, 2, 8, 8], "temperal_downsample": [True, True, False]},
    {"dim_mult": [1, 2], "temperal_downsample": [False], "num_res_blocks": 2},
]


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    """So that nothing passes by what an earlier call left in the block."""
    real = Pool._lease_block

    def lease(*arguments):
        block = real(*arguments)
        torch.empty(0, dtype=torch.uint8, device=block.device).set_(block).fill_(255)
        return block

    monkeypatch.setattr(Pool, "_lease_block", lease)


def assert_exact(clip, expected):
    assert clip.shape == expected.shape and (clip - expected).abs().max() < 1e-4


@pytest.mark.parametrize("frames", range(1, 13))
def test_every_length_at_every_chunk_size(frames):
    vae = small_causal_vae()
    latent = clip_latent(vae, frames, 1, 2)
    expected = vae.decode(latent).sample
    assert expected.shape[2] == 4 * frames - 3 and expected.abs().mean() < 0.9  # few are clamped
    for chunk in (*range(1, frames + 1), 64):
        decoder = labkit.Decoder(vae, chunk=chunk)
        assert_exact(decoder(latent), expected)
        assert decoder.stats()["plan"]["chunk"] == (min(chunk, frames - 1) or None)


@settings(max_examples=14)
@given(
    st.sampled_from(CONFIGS),
    st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(1, 4), st.integers(14, 30)),
    st.booleans(),
    st.floats(0, 1),
    st.sampled_from([None, None, 2]),
)
def test_any_clip_in_any_budget(config, shape, is_tall, doublings, chunk):
    vae, (items, frames, *sides) = small_causal_vae(**config), shape
    latent = clip_latent(vae, frames, *(sides[::-1] if is_tall else sides), items)
    budget_bytes = int(least_bytes(vae, latent, chunk=chunk) * 2**doublings)
    decoder = labkit.Decoder(vae, memory_budget=budget_bytes, chunk=chunk)
    original, expected = latent.clone(), vae.decode(latent).sample
    clip, peak_bytes = added_bytes(decoder, lambda: decoder(latent))
    assert_exact(clip, expected)
    assert peak_bytes - clip.nbytes <= decoder.stats()["peak_bytes"] <= budget_bytes
    assert torch.equal(latent, original) and clip.is_contiguous()


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2"])
def test_tiles_have_no_seams_where_their_margins_are_cut_on_all_sides(family):
    vae = small_causal_vae(family, num_res_blocks=0)
    latent = clip_latent(vae, 2, 29, 31)
    decoder = labkit.Decoder(vae, memory_budget=1.5 * least_bytes(vae, latent))
    assert_exact(decoder(latent), vae.decode(latent).sample)
    assert decoder.stats()["plan"]["tile"] <= 11 * vae.spatial_compression_ratio


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2", "Qwen-Image"])
def test_each_precision_is_no_further_from_fp32_than_diffusers(device, dtype, family):
    wide = tiny_causal_vae(family).to(device)
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    latent = clip_latent(vae, 1 if family == "Qwen-Image" else 2, 3, 5).to(dtype)
    exact, decoder = wide.decode(latent.float()).sample, labkit.Decoder(vae)
    clip = decoder(latent)
    assert clip.dtype == dtype and decoder.stats()["fallback"] is None
    assert relative_error(clip, exact) < max(relative_error(vae.decode(latent).sample, exact), 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "mixed"])
def test_half_precision_keeps_its_budget(precision):
    vae = small_causal_vae("Wan 2.2", 8)
    latent = clip_latent(vae, 2, 2, 24)
    budget_bytes = 1.1 * least_bytes(vae, latent, precision)
    decoder = labkit.Decoder(vae, precision, budget_bytes)
    clip, peak_bytes = added_bytes(decoder, lambda: decoder(latent))
    assert peak_bytes - clip.nbytes <= decoder.stats()["peak_bytes"] <= budget_bytes
    assert (
        relative_error(clip, vae.decode(latent).sample) < 0.03 and decoder.stats()["plan"]["tile"]
    )


def test_winograd_serves_wide_layers_on_a_cpu():
    vae = small_causal_vae(width=96, dim_mult=[1], temperal_downsample=[], num_res_blocks=0)
    decoder, latent = labkit.Decoder(vae), clip_latent(vae, 3, 12, 13)
    assert_exact(decoder(latent), vae.decode(latent).sample)
    assert decoder.stats()["peak_bytes"] > 4 * 7 * 27 * 96**2 * 4  # its larger weights


def test_a_chunk_shrinks_to_the_budget_before_the_frame_does():
    vae = small_causal_vae()
    latent, free = clip_latent(vae, 6, 8, 8), labkit.Decoder(vae)
    free(latent)
    decoder = labkit.Decoder(vae, memory_budget=free.stats()["peak_bytes"] - 1)
    decoder(latent)
    plans = [each.stats()["plan"] for each in (free, decoder)]
    assert [(plan["chunk"], plan["tile"]) for plan in plans] == [(4, None), (2, None)]


@pytest.mark.parametrize("family", ["Wan 2.2", "Qwen-Image"])
def test_a_still_that_is_too_wide_for_strips_goes_in_tiles(family):
    vae = small_causal_vae(family, dim_mult=[2, 2], temperal_downsample=[True])
    latent = clip_latent(vae, 1, 2, 300, items=2)
    decoder = labkit.Decoder(vae, memory_budget=1.1 * least_bytes(vae, latent))
    clip, peak_bytes = added_bytes(decoder, lambda: decoder(latent))
    assert_exact(clip, vae.decode(latent).sample)
    plan = decoder.stats()["plan"]
    assert peak_bytes - clip.nbytes <= plan["size_bytes"] and plan["tile"] and plan["chunk"] == 1


def test_a_still_packs_no_taps_in_time():
    vae = small_causal_vae("Qwen-Image")
    decoder, latent = labkit.Decoder(vae), clip_latent(vae, 2, 3, 3, items=3)
    for frames in (1, 2, 1):
        part = latent[:, :, :frames]
        assert_exact(decoder(part), vae.decode(part).sample)
        weights = decoder._runner.engine.graph.flattened()[1]
        assert max(weight.ndim for weight in weights) == (4 if frames == 1 else 5)
    assert decoder.stats()["plan"]["batch"] == 3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_a_change_to_the_weights_shows_in_the_next_clip(layout):
    vae = small_causal_vae()
    decoder, latent = labkit.Decoder(vae), clip_latent(vae, 2, 2, 2)
    vae.decoder.conv_in.to(memory_format=layout)
    for tensor in (vae.decoder.conv_in.weight, vae.decoder.norm_out.gamma):
        decoder(latent)
        tensor.data[1] *= -2
        assert_exact(decoder(latent), vae.decode(latent).sample)


def test_a_video_vae_loads_from_its_folder(tmp_path):
    vae = small_causal_vae("Wan 2.2")
    vae.save_pretrained(tmp_path)
    latent, decoder = clip_latent(vae, 2, 2, 2), labkit.Decoder(tmp_path, "fp32")
    assert_exact(decoder(latent).cpu(), vae.decode(latent).sample)
    assert decoder.stats()["fallback"] is None


def test_a_gpus_tight_path_gives_the_same_frames(monkeypatch):
    vae, emptied = small_causal_vae(), []
    latent = clip_latent(vae, 3, 2, 20)
    monkeypatch.setattr(engine.Engine, "_is_tight", lambda self, plan: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    for part in (latent, latent[:, :, :1]):
        decoder = labkit.Decoder(vae, memory_budget=least_bytes(vae, part))
        assert_exact(decoder(part), vae.decode(part).sample)
    assert len(emptied) == 6


@pytest.mark.parametrize("shape", [(1, 5), (2, 3), (3, 1)])
def test_an_image_vae_takes_a_clip_frame_by_frame_in_batches(shape):
    vae, latent = small_vae(), torch.randn(shape[0], 4, shape[1], 3, 4)
    expected = torch.stack([vae.decode(frame).sample for frame in latent.unbind(2)], 2)
    decoder = labkit.Decoder(vae)
    assert_exact(clip := decoder(latent), expected)
    assert decoder.stats()["plan"]["batch"] == max(shape) and clip.is_contiguous()


def test_an_image_vae_that_falls_back_takes_a_clip_frame_by_frame():
    vae, latent = small_family("TAESD", act_fn="gelu"), torch.randn(2, 4, 3, 2, 2)
    with pytest.warns(UserWarning, match="no lowering for the layer GELU"):
        clip = labkit.Decoder(vae)(latent)
    assert clip.shape == (2, 3, 3, 16, 16)
    assert torch.equal(clip[:, :, 1], vae.decode(latent[:, :, 1]).sample)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 16, 4, 4), r"takes \[batch, 16, frames, height, width\], not \[1, 16, 4, 4\]"),
        ((1, 48, 2, 4, 4), "has 48 channels, like Wan 2.2 5B; this VAE takes 16"),
        ((1, 16, 0, 4, 4), "empty"),
        ((0, 16, 2, 4, 4), "empty"),
    ],
)
def test_a_wrong_latent_is_refused_at_once(shape, message):
    decoder = labkit.Decoder(small_causal_vae())
    for call in (decoder, decoder.stream, decoder.tune):
        with pytest.raises(ValueError, match=message):
            call(torch.zeros(shape))


@pytest.mark.parametrize("chunk", [0, -1, 1.5, "2", True])
def test_chunks_that_are_no_length(chunk):
    with pytest.raises(ValueError, match="chunk must be a whole number from 1 up"):
        labkit.Decoder(small_causal_vae(), chunk=chunk)
