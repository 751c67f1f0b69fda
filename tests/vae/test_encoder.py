"""What only encoding has. test_guarantees.py holds it to all that it shares with decoding."""

import contextlib
import copy
import pickle

import pytest
import torch
from helpers import (
    added_bytes,
    least_bytes,
    make_seamless,
    relative_error,
    small_causal_vae,
    small_vae,
    unknown_vae,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.timing import timer
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.run import clips

CONFIGS = [
    {},
    {"family": "Wan 2.2"},
    {"family": "Wan 2.2", "dim_mult": [1, 4, 4], "temperal_downsample": [True, False]},
    {"family": "Wan 2.2", "dim_mult": [1, 2, 8, 8], "temperal_downsample": [True, True, False]},
    {"dim_mult": [1, 2], "temperal_downsample": [False], "num_res_blocks": 2},
]


def pixels(*shape, device="cpu"):
    return torch.rand(shape, device=device) * 2 - 1


def own(vae, x):
    return vae.encode(x).latent_dist.parameters


def assert_exact(results, expected):
    moments = torch.cat([each.parameters for each in results], 2)
    assert moments.shape == expected.shape and (moments - expected).abs().max() < 1e-4


def short_vae():
    """No latent frame depends on one that is more than 12 before it."""
    return small_causal_vae(dim_mult=[1, 1, 1], temperal_downsample=[True, True], num_res_blocks=0)


@settings(max_examples=10)
@given(
    st.sampled_from(CONFIGS),
    st.tuples(st.integers(1, 2), st.integers(1, 14), st.integers(16, 40), st.integers(100, 260)),
    st.booleans(),
    st.floats(0.1, 1),
)
def test_any_clip_in_any_budget(config, shape, is_tall, doublings):
    vae, (items, frames, *sides) = small_causal_vae(**config), shape
    if vae.config.is_residual:
        sides = [side // 16 * 16 for side in sides]
    x = pixels(items, 3, frames, *(sides[::-1] if is_tall else sides))
    budget_bytes = int(least_bytes(vae, x, kind=labkit.Encoder) * 2**doublings)
    assert_exact([labkit.Encoder(vae, memory_budget=budget_bytes)(x)], own(vae, x))


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2"])
def test_tiles_have_no_seams_where_their_halos_are_cut_on_all_sides(family):
    levels = {"dim_mult": [2, 2], "temperal_downsample": [True]}
    vae = small_causal_vae(family, **levels)
    x = pixels(1, 3, 9, *((164, 172) if family == "Wan 2.2" else (83, 87)))
    encoder = labkit.Encoder(vae, memory_budget=1.05 * least_bytes(vae, x, kind=labkit.Encoder))
    assert_exact([encoder(x)], own(vae, x))
    assert 2 * encoder.stats()["plan"]["tile"] < x.shape[-2]


@pytest.mark.parametrize("family", ["SD", "Wan 2.1", "Wan 2.2"])
def test_the_kernels_are_as_close_to_fp32_as_diffusers(device, dtype, family):
    levels = {"dim_mult": [2, 2], "temperal_downsample": [True]}
    wide = (small_vae() if family == "SD" else small_causal_vae(family, 8, **levels)).to(device)
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    x = pixels(*((2, 3, 13, 14) if family == "SD" else (1, 3, 5, 8, 12)), device=device).to(dtype)
    exact, encoder = own(wide, x.float()), labkit.Encoder(vae)
    # On tiny networks either may lead by chance. The test of real widths has no such margin.
    allowed = max(1.1 * relative_error(own(vae, x), exact), 1e-5)
    assert relative_error(encoder(x).parameters, exact) < allowed


@pytest.mark.parametrize("make", [small_vae, small_causal_vae])
def test_a_seeded_sample_is_what_it_was_before_accelerate(make):
    vae = make()
    x = pixels(2, 3, 5, 16, 24) if "z_dim" in vae.config else pixels(2, 3, 16, 24)

    def samples():
        generator = torch.Generator().manual_seed(7)
        torch.manual_seed(3)
        output = vae.encode(x)
        assert type(output).__name__ == "AutoencoderKLOutput"
        drawn = output.latent_dist.sample(generator), vae.encode(x=x, return_dict=False)[0].sample()
        return torch.stack([*drawn, torch.randn(drawn[0].shape)])

    before, handle = samples(), labkit.accelerate(vae)
    assert (samples() - before).abs().max() < 1e-4
    assert handle.stats()["encode"]["calls"] == 2 and handle.stats()["calls"] == 0
    twin = pickle.loads(pickle.dumps(vae))
    twin.encode(x)
    assert twin.encode.__self__.stats()["encode"]["calls"] == 1
    handle.remove()
    assert torch.equal(samples(), before) and "encode" not in vars(vae)


def test_a_trainable_encoder_gets_its_gradients():
    vae = small_vae().requires_grad_(True)
    labkit.accelerate(vae)
    with pytest.warns(UserWarning, match="own encode: the VAE's weights require gradients"):
        vae.encode(pixels(1, 3, 4, 4)).latent_dist.mean.sum().backward()
    assert vae.encoder.conv_in.weight.grad.any()


@pytest.mark.parametrize("make", [small_vae, small_causal_vae])
def test_the_vaes_own_tiles_are_made_exact_by_accelerate_and_kept_by_an_encoder(make):
    vae = make()
    x = pixels(1, 3, 1, 40, 48) if "z_dim" in vae.config else pixels(1, 3, 40, 48)
    exact = own(vae, x)
    if "z_dim" in vae.config:
        vae.enable_tiling(32, 32, 16, 16)
    else:
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 32, 16
    with pytest.warns(UserWarning, match="own tiling"):
        assert torch.equal(labkit.Encoder(vae)(x).parameters, own(vae, x))
    labkit.accelerate(vae)
    assert (own(vae, x) - exact).abs().max() < 1e-4


@pytest.mark.parametrize("lengths", [[1] * 14, [3, 0, 7, 1], [1], [2, 2], [30]], ids=str)
@pytest.mark.parametrize("in_time", [[True, True], [False, True]], ids=str)
def test_a_clip_may_come_in_parts_of_any_length(in_time, lengths):
    vae = small_causal_vae(dim_mult=[1, 2, 2], temperal_downsample=in_time)
    x = pixels(2, 3, sum(lengths), 8, 12)

    def parts():
        for part in x.split(lengths, 2):
            reused = part.clone()
            yield reused
            reused.fill_(torch.nan)

    reports = []
    stream = labkit.Encoder(vae).stream(parts(), progress=lambda *each: reports.append(each))
    assert_exact(stream, own(vae, x))
    assert reports[-1] == (1 + (sum(lengths) - 1) // 4 * 4, None)


@pytest.mark.parametrize("frames", range(1, 10))
def test_a_short_clip_streams_to_as_many_latent_frames_as_the_vae_gives(frames):
    vae, x = short_vae(), pixels(1, 3, frames, 4, 8)
    assert_exact(labkit.Encoder(vae).stream(x), own(vae, x))


def test_a_budget_that_suits_only_the_decode_does_not_stop_an_accelerated_encode():
    vae, x = make_seamless(small_vae((32, 32))), pixels(1, 3, 96, 96)
    expected = own(vae, x)
    labkit.accelerate(vae, memory_budget=least_bytes(vae, x, kind=labkit.Encoder) - 1)
    with pytest.warns(UserWarning, match="own encode, with no memory budget: .* too small"):
        assert torch.equal(own(vae, x), expected)


def test_accelerating_again_covers_the_encode_of_a_vae_that_was_pickled_without_it():
    vae = small_vae()
    del labkit.accelerate(vae)._earlier["encode"], vae.encode  # as the release's pickles are
    twin = pickle.loads(pickle.dumps(vae))
    handle = labkit.accelerate(twin)
    twin.encode(pixels(1, 3, 4, 4))
    assert handle.stats()["encode"]["calls"] == 1


def test_an_image_vae_takes_a_clips_parts_too():
    vae, x = small_vae(), pixels(1, 3, 5, 8, 6)
    expected = torch.stack([own(vae, frame) for frame in x.unbind(2)], 2)
    assert_exact(labkit.Encoder(vae).stream(x.split(2, 2)), expected)
    vae.encoder.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="forward hook"):
        assert_exact(labkit.Encoder(vae).stream(x.split(2, 2)), expected)


def test_a_long_clip_is_read_as_it_goes_and_forgotten():
    encoder, read = labkit.Encoder(short_vae()), []

    def parts(count):
        for index in range(count):
            read.append(index)
            yield pixels(1, 3, 4, 4, 4)

    def peak_bytes(count):
        return added_bytes(encoder, lambda: [None for _ in encoder.stream(parts(count))])[1]

    next(encoder.stream(parts(1000)))
    assert len(read) < 10
    assert peak_bytes(36) == peak_bytes(28)


@pytest.mark.parametrize(("tiled", "error"), [(True, MemoryError), (False, KeyError)])
def test_a_stream_goes_on_after_a_failure_though_its_first_frames_are_gone(
    tiled, error, monkeypatch
):
    vae, x = short_vae(), pixels(1, 3, 4 * 18 + 1, 4, 200 if tiled else 4)
    budget_bytes = 1.05 * least_bytes(vae, x, kind=labkit.Encoder) if tiled else None
    encoder, real, results = labkit.Encoder(vae, memory_budget=budget_bytes), clips.execute, []

    def execute(*arguments, **options):
        if sum(each.mean.shape[2] for each in results) >= 16 and not any(failed):
            failed.append(True)
            raise error
        real(*arguments, **options)

    failed = []
    monkeypatch.setattr(clips, "execute", execute)
    notice = pytest.warns(UserWarning, match="engine failed")
    with notice if error is KeyError else contextlib.nullcontext():
        for result in encoder.stream(x.split(3, 2)):
            results.append(result)
            assert failed or bool(encoder.stats()["plan"]["tile"]) == tiled
    assert failed
    assert_exact(results, own(vae, x))


@pytest.mark.parametrize("error", [OSError, MemoryError])
def test_an_error_while_reading_is_the_callers(error):
    def parts():
        yield pixels(1, 3, 9, 8, 8)
        raise error("the file ends early")

    encoder = labkit.Encoder(short_vae())
    with pytest.raises(error, match="ends early"):
        list(encoder.stream(parts()))
    assert encoder.stats()["pool"]["live_bytes"] == 0


@pytest.mark.parametrize(
    ("make", "x", "cause"),
    [
        (small_vae, torch.zeros(1, 4, 8, 8), "this image has 4 channels; this VAE takes 3"),
        (small_vae, torch.zeros(1, 3, 1, 8), "is 8×1, and this VAE takes sides of at least 2"),
        (small_vae, torch.zeros(1, 3, 8, 8).byte(), "floating-point tensor, not torch.uint8"),
        (small_causal_vae, torch.zeros(1, 3, 8, 8), "an image is a clip of one frame"),
        (lambda: small_causal_vae("Wan 2.2"), torch.zeros(1, 3, 1, 16, 24), "multiples of 16"),
        (small_causal_vae, [], "no frames"),
        (small_causal_vae, [torch.zeros(3, 8, 8)], r"a clip's part is \[batch"),
        (small_causal_vae, [torch.zeros(1, 3, 1, 8, n) for n in (8, 9)], "only in frames"),
        (small_causal_vae, None, "not NoneType"),
    ],
)
def test_bad_pixels_are_refused_with_the_cause(make, x, cause):
    with pytest.raises(ValueError, match=cause):
        list(labkit.Encoder(make()).stream(x))


def test_a_vae_without_an_encoder_is_refused():
    vae = small_vae()
    vae.encoder = None
    with pytest.raises(ValueError, match="without the weights of its encoder"):
        labkit.Encoder(vae)


def test_an_unknown_family_gives_what_its_encode_gives():
    vae, x = unknown_vae(), pixels(1, 3, 16, 16)
    with pytest.warns(UserWarning, match="own encode: labkit has no lowering"):
        assert torch.equal(labkit.Encoder(vae)(x), vae.encode(x, return_dict=False)[0])


def test_tuning_an_encoder_times_its_own_convolutions(monkeypatch):
    brief = timer.Settings("none", max_time_s=0.001)
    for module in ("labkit.ops.conv.find", "labkit.vae.tuning"):
        monkeypatch.setattr(f"{module}._SETTINGS", brief)
    vae, x = small_vae(), pixels(1, 3, 8, 10)
    encoder = labkit.Encoder(vae)
    table = encoder.tune(x, progress=False)
    assert table["shape"].str.contains("stride 2").sum() == 1 and not any(table["rejected"])
    assert_exact([encoder(x)], own(vae, x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("SD", (2, 3, 523, 777)),
        ("Qwen-Image", (2, 3, 1, 523, 777)),
        ("Wan 2.1", (1, 3, 18, 363, 525)),
        ("Wan 2.2", (1, 3, 18, 352, 528)),
    ],
)
def test_real_widths_on_a_gpu_in_any_budget(family, shape):
    narrow = {"decoder_base_dim": 8} if family == "Wan 2.2" else {}
    wide = nn.Module.to(seeded_vae() if family == "SD" else seeded_family(family, **narrow), "cuda")
    vae, x = nn.Module.to(copy.deepcopy(wide), torch.bfloat16), pixels(*shape).bfloat16()
    exact = own(wide, x.cuda().float())
    allowed = relative_error(own(vae, x.cuda()), exact)
    least = least_bytes(vae, x, kind=labkit.Encoder)
    for budget_bytes in (None, 1.4 * least):
        encoder = labkit.Encoder(vae, memory_budget=budget_bytes)
        torch.cuda.empty_cache()
        encoder(x[..., :16, :16])  # packs the weights
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before_bytes = torch.cuda.memory_reserved()
        for _ in range(3):  # the third replays a graph, if the plan has one
            assert relative_error(encoder(x).parameters, exact) < allowed
        assert torch.cuda.max_memory_reserved() - before_bytes <= (budget_bytes or 2**40)
    assert encoder.stats()["plan"]["tile"]
    streamed = torch.cat([each.parameters for each in encoder.stream(x)], 2 if x.ndim == 5 else 0)
    assert relative_error(streamed, exact) < allowed
