"""Each family's settings and arguments against diffusers, over seeded sizes and budgets."""

import random

import pytest
import torch
from helpers import (
    SHALLOW_FAMILIES,
    SMALL_FAMILIES,
    added_bytes,
    by_diffusers,
    least_bytes,
    relative_error,
    small_family,
)

import labkit
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.families.diffusers_vae import graph_of, numbers, usual_options
from labkit.vae.graph.network import INPUT

KINDS = {DECODE: labkit.Decoder, ENCODE: labkit.Encoder}
BOTH = pytest.mark.parametrize("direction", KINDS, ids=["decode", "encode"])
MIT_DC_AE = {
    "upsample_block_type": "pixel_shuffle", "downsample_block_type": "pixel_unshuffle",
    "encoder_layers_per_block": (0, 1, 1), "decoder_layers_per_block": (0, 1, 1),
    "decoder_norm_types": ("batch_norm", "batch_norm", "rms_norm"),
    "decoder_act_fns": ("relu", "relu", "silu"), "encoder_qkv_multiscales": ((), (), (3, 5)),
    "decoder_qkv_multiscales": ((), (), ()),
}  # fmt: skip
VARIATIONS = {
    "Qwen-Image 2.1, no shortcuts": {"is_residual": False},
    "LTX-Video, causal": {"decoder_causal": True},
    "LTX-2, causal": {"decoder_causal": True},
    "LTX-2, other padding": {
        "encoder_spatial_padding_mode": "replicate",
        "decoder_spatial_padding_mode": "zeros",
    },
    "LTX-2, with a timestep": {"timestep_conditioning": True},
    "HunyuanVideo 1.5, wider in blocks": {
        "layers_per_block": 1, "block_out_channels": (8, 16, 16),
        "downsample_match_channel": False, "upsample_match_channel": False,
    },
    "DC-AE, as MIT's": MIT_DC_AE,
    "DC-AE, no end shortcuts": {"encoder_out_shortcut": False, "decoder_in_shortcut": False},
}  # fmt: skip


def shallow(name, **config):
    family = name.split(",")[0]
    vae = small_family(family, **SHALLOW_FAMILIES[family] | VARIATIONS.get(name, {}) | config)
    for module in vae.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    return vae


def input_for(graph, items, frames, height, width):
    """For a latent of this size."""
    time = [graph.frames(INPUT, frames if graph.links_frames else 1)] if graph.has_time else []
    scale = graph.scales[INPUT]
    return torch.randn(items, graph.channels, *time, height * scale, width * scale)


def assert_close(result, expected):
    assert result.shape == expected.shape and (result - expected).abs().max() < 1e-4


@BOTH
@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_the_published_layout(family, direction):
    vae = small_family(family)
    x, options = input_for(graph_of(vae, direction), 1, 3, 2, 3), usual_options(vae, direction)
    expected = by_diffusers(vae, direction, x, **options)
    assert_close(numbers(KINDS[direction](vae)(x, **options)), expected)


@BOTH
@pytest.mark.parametrize("name", [*SHALLOW_FAMILIES, *VARIATIONS])
def test_any_size_length_chunk_and_budget(name, direction):
    vae, draw = shallow(name), random.Random(f"{name} {direction.method}")
    graph, kind, options = graph_of(vae, direction), KINDS[direction], usual_options(vae, direction)
    for share in (1, 0.5, 0):  # of the way from the least budget to what is needed without one
        sides = draw.sample([draw.randint(2, 4), draw.randint(2, 4) if share else 30], 2)
        x = input_for(graph, draw.randint(1, 2), draw.randint(1, 12 if share else 3), *sides)
        expected = by_diffusers(vae, direction, x, **options)
        coder = kind(vae, chunk=draw.choice([None, 1, 2, 3]))
        assert_close(numbers(coder(x, **options)), expected)
        with pytest.raises(ValueError, match="the least is") as refusal:
            list(kind(vae, memory_budget=0).stream(x, **options))
        least = int(str(refusal.value).split("the least is ")[1].split()[0])
        coder = kind(vae, memory_budget=max(least, int(share * coder.stats()["peak_bytes"])))
        pieces = [*map(numbers, coder.stream(x, **options))]
        assert_close(torch.cat(pieces, 2 if graph.has_time else 0), expected)


@pytest.mark.parametrize("family", ["LTX-Video", "LTX-2", "HunyuanVideo 1.5"])
def test_only_attention_across_frames_grows_with_a_streamed_clip(family):
    vae, peaks_bytes = shallow(family), []
    graph = graph_of(vae)
    for frames in (16, 48):
        decoder, x = labkit.Decoder(vae), input_for(graph, 1, frames, 4, 4)

        def stream(decoder=decoder, x=x):
            return sum(piece.shape[2] for piece in decoder.stream(x))

        count, peak_bytes = added_bytes(decoder, stream)
        assert count == graph.output_size(x.shape)[2]
        peaks_bytes.append(peak_bytes - x.nbytes)  # a stream copies its input
    # Each frame keeps its tokens, and is scored against one frame's queries.
    frame_bytes = 4 * 16 * (16 + 3 * 16) if graph.spanning else 0
    assert peaks_bytes[1] - peaks_bytes[0] <= 32 * frame_bytes + 4096


@pytest.mark.parametrize("family", ["LTX-Video", "LTX-2", "HunyuanVideo 1.5"])
def test_a_clip_that_is_read_in_parts(family):
    vae = shallow(family)
    x = input_for(graph_of(vae, ENCODE), 1, 40, 2, 2)
    pieces = labkit.Encoder(vae).stream(iter(x.split(7, 2)))
    assert_close(torch.cat([*map(numbers, pieces)], 2), by_diffusers(vae, ENCODE, x))


@pytest.mark.parametrize("family", ["TAESD", "LTX-Video"])
@pytest.mark.parametrize("sides", [(2, 2), (2, 30), (14, 250), (6, 258)])
def test_strided_convolutions_with_padding_round_sides_up(family, sides):
    vae = shallow(family)
    x = torch.randn(1, 3, *[3] * (family != "TAESD"), *sides)
    coder = labkit.Encoder(vae, memory_budget=least_bytes(vae, x, kind=labkit.Encoder))
    assert_close(numbers(coder(x)), by_diffusers(vae, ENCODE, x))


def test_each_call_has_its_own_timestep():
    vae, latent = shallow("LTX-2, with a timestep"), torch.randn(2, 8, 2, 2, 2)
    decoder, images = labkit.Decoder(vae), []
    for temb in (0.05, torch.tensor([0.5, 0.5]), torch.tensor(0.0), 0):
        expected = by_diffusers(vae, DECODE, latent, temb=torch.as_tensor(temb).expand(2))
        assert_close(decoder(latent, temb=temb), expected)
        images.append(expected)
    assert relative_error(images[0], images[1]) > 1e-3
    each = torch.tensor([0.05, 0.5])
    with pytest.warns(UserWarning, match="the items have different timesteps"):
        assert_close(decoder(latent, temb=each), torch.stack([images[0][0], images[1][1]]))


def test_causal_is_chosen_for_each_call():
    vae, latent = shallow("LTX-2"), torch.randn(1, 8, 3, 2, 2)
    decoder = labkit.Decoder(vae)
    for causal in (True, None, False):
        assert_close(
            decoder(latent, causal=causal), by_diffusers(vae, DECODE, latent, causal=causal)
        )


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("LTX-2, with a timestep", {}, "takes a timestep, such as temb=0.05"),
        ("LTX-2, with a timestep", {"temb": "0.05"}, "temb must be a number.*'0.05'"),
        ("LTX-2, with a timestep", {"temb": torch.nan}, "temb must be a number.*nan"),
        ("LTX-2, with a timestep", {"temb": torch.zeros(3)}, r"shape \[3\]"),
        ("LTX-Video", {"causal": True}, "AutoencoderKLLTXVideo's decode takes no causal"),
        ("HunyuanVideo 1.5", {"temb": 0.05}, "decode takes no temb"),
    ],
)
def test_a_bad_argument_is_named(name, options, cause):
    vae = shallow(name)
    with pytest.raises(ValueError, match=cause):
        labkit.Decoder(vae)(input_for(graph_of(vae), 1, 2, 2, 2), **options)


def test_one_row_cannot_be_reflected():
    with pytest.raises(ValueError, match="latent is 4×1, and this VAE takes sides of at least 2"):
        labkit.Decoder(shallow("LTX-2"))(torch.randn(1, 8, 2, 1, 4))


def _framewise(vae):
    vae.use_framewise_decoding, vae.tile_sample_min_num_frames = True, 4
    vae.tile_sample_stride_num_frames = 2


@pytest.mark.parametrize(
    ("name", "config", "change", "direction", "reason"),
    [
        (
            "LTX-Video",
            {"decoder_inject_noise": (False, False, True)},
            None,
            DECODE,
            "adds fresh noise",
        ),
        ("LTX-Video", {"encoder_causal": False}, None, ENCODE, "the encoder is not causal"),
        ("LTX-Video", {}, _framewise, DECODE, "own tiling is on"),
        ("LTX-2", {"decoder_spatial_padding_mode": "circular"}, None, DECODE, "circular padding"),
        ("DC-AE, as MIT's", {}, torch.nn.Module.train, DECODE, "statistics of each batch"),
        ("TAESD", {"upsample_fn": "bilinear"}, None, DECODE, "not nearest"),
    ],
)
def test_what_the_engine_cannot_reproduce_falls_back(name, config, change, direction, reason):
    x = input_for(graph_of(shallow(name), direction), 1, 4, 2, 2)
    vae = shallow(name, **config)
    if change:
        change(vae)
    with pytest.warns(UserWarning, match=reason):
        assert_close(numbers(KINDS[direction](vae)(x)), by_diffusers(vae, direction, x))


@BOTH
@pytest.mark.parametrize("name", [*SHALLOW_FAMILIES, "LTX-2, with a timestep", "DC-AE, as MIT's"])
def test_the_kernels_are_as_close_to_fp32_as_the_host(device, name, direction):
    wide = shallow(name).to(device)
    narrow, options = shallow(name).to(device), usual_options(wide, direction)
    narrow.load_state_dict(wide.state_dict())
    narrow = torch.nn.Module.to(narrow, torch.float16)
    sides = (2, 2) if device.type == "cpu" else (11, 19)
    x = input_for(graph_of(wide, direction), 1, 2 if device.type == "cpu" else 9, *sides).to(device)
    with labkit.devices.fp32_as(device, "ieee"):
        exact = by_diffusers(wide, direction, x, **options)
    allowed = 2 * relative_error(by_diffusers(narrow, direction, x.half(), **options), exact)
    assert relative_error(numbers(KINDS[direction](narrow)(x.half(), **options)), exact) < allowed
