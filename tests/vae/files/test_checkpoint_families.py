"""Single files of LTX, HunyuanVideo 1.5, Qwen-Image 2.1, DC-AE and TAESD.

Those that ComfyUI's own modules make are in tests/hosts/inside_comfyui_files.py.
"""

import json
import re
import sys
import types

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from helpers import SMALL_FAMILIES, relative_error, small_family
from safetensors.torch import save_file

import labkit
from labkit.errors import InputError
from labkit.vae.files import latent_layout
from labkit.vae.files.checkpoint import weights as filling
from labkit.vae.files.models import FAMILIES, load_vae

# What no shape tells of the small VAEs, which are not published ones.
UNTOLD = {"DC-AE": {"decoder_act_fns": "silu"}, "TAESD": {"act_fn": "relu"}}
ONE = torch.ones(1)


@pytest.fixture
def load(tmp_path):
    def call(weights, config=None, metadata=None):
        text = metadata if isinstance(metadata, str) else json.dumps(metadata)
        weights = {name: weight.clone() for name, weight in weights.items()}
        save_file(weights, tmp_path / "vae.safetensors", metadata and {"config": text})
        return load_vae(tmp_path / "vae.safetensors", config=config)

    return call


def decoded(vae):
    has_frames = latent_layout.is_for_video(vae) or latent_layout.takes_one_frame(vae)
    frames = [2 if latent_layout.is_for_video(vae) else 1] * has_frames
    torch.manual_seed(0)
    latent = torch.randn(1, latent_layout.channels(vae), *frames, 2, 2)
    return vae.decode(latent, *[ONE / 20] * vae.config.get("timestep_conditioning", 0)).sample


def assert_same_vae(loaded, vae):
    assert type(loaded) is type(vae)
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)
    image = decoded(vae)
    assert torch.equal(decoded(loaded), image)
    ours, theirs = (each.encode(image, return_dict=False)[0] for each in (loaded, vae))
    assert torch.equal(getattr(ours, "parameters", ours), getattr(theirs, "parameters", theirs))
    assert latent_layout.pixels_per_latent(loaded) * 2 == image.shape[-1]


@pytest.mark.parametrize("name", SMALL_FAMILIES)
def test_diffusers_layout_alone_in_a_checkpoint_and_without_its_encoder(load, tmp_path, name):
    vae, config = small_family(name), UNTOLD.get(name)
    assert_same_vae(load(weights := vae.state_dict(), config), vae)
    vae.save_config(tmp_path)
    whole = {f"vae.{k}": w for k, w in weights.items()} | {"model.diffusion_model.x": ONE}
    assert_same_vae(load(whole, tmp_path / "config.json"), vae)
    loaded = load({k: w for k, w in weights.items() if not k.startswith("encoder.")}, config)
    assert loaded.encoder is None and torch.equal(decoded(loaded), decoded(vae))


def test_hunyuanimages_refiner_reads_as_hunyuanvideo_15_and_gives_its_own_images(load, tmp_path):
    """No shape tells the two apart, and they differ only from a clip's second frame on."""
    video = small_family("HunyuanVideo 1.5")
    refiner = diffusers.AutoencoderKLHunyuanImageRefiner(**SMALL_FAMILIES["HunyuanVideo 1.5"][1])
    refiner.load_state_dict(video.state_dict())
    loaded, latent = load(refiner.state_dict()), torch.randn(2, 4, 1, 3, 2)
    images = refiner.requires_grad_(False).decode(latent).sample
    assert relative_error(labkit.Decoder(loaded)(latent), images) < 1e-4
    moments = refiner.encode(images).latent_dist.parameters
    assert relative_error(labkit.Encoder(loaded)(images).parameters, moments) < 1e-4
    assert refiner.config.scaling_factor == video.config.scaling_factor
    refiner.save_config(tmp_path)
    with pytest.raises(InputError, match="its config is for 'AutoencoderKLHunyuanImageRefiner'"):
        load(refiner.state_dict(), tmp_path / "config.json")


LTX_091 = {
    "decoder_block_out_channels": (256, 512, 1024), "decoder_layers_per_block": (5, 6, 7, 8),
    "decoder_spatio_temporal_scaling": (True,) * 3, "upsample_residual": (True,) * 3,
    "decoder_inject_noise": (True, True, True, False), "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
}  # fmt: skip
LTX_095 = LTX_091 | {
    "block_out_channels": (128, 256, 512, 1024, 2048), "layers_per_block": (4, 6, 6, 2, 2),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4, "spatio_temporal_scaling": (True,) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "decoder_layers_per_block": (5,) * 4, "decoder_inject_noise": (False,) * 4,
    "spatial_compression_ratio": 32, "temporal_compression_ratio": 8,
}  # fmt: skip
LTX_23 = {
    "block_out_channels": (256, 512, 1024, 1024), "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024), "upsample_factor": (2, 2, 1, 2),
    "decoder_layers_per_block": (4, 6, 4, 2, 2), "decoder_spatio_temporal_scaling": (True,) * 4,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "decoder_inject_noise": (False,) * 5, "upsample_residual": (False,) * 4,
    "decoder_spatial_padding_mode": "zeros",
}  # fmt: skip


def mits_dc_ae(channels, levels):
    coarse = levels - 3
    shared = {
        "block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * coarse,
        "block_out_channels": [128, 256, 512, 512, 1024, 1024, 2048, 2048][:levels],
        "qkv_multiscales": [()] * levels,
    }
    return {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in shared.items()} | {
        "latent_channels": channels,
        "encoder_layers_per_block": [0, 4, 8] + [2] * coarse,
        "decoder_layers_per_block": [0, 5, 10] + [2] * coarse,
        "decoder_norm_types": ["batch_norm"] * 3 + ["rms_norm"] * coarse,
        "decoder_act_fns": ["relu"] * 3 + ["silu"] * coarse,
        "upsample_block_type": "pixel_shuffle",
        "downsample_block_type": "pixel_unshuffle",
    }


def with_ltxs_names(vae):
    """The original numbers the parts of all levels straight through, in the order they run."""
    parts = {"decoder.up_blocks": ["decoder.mid_block"], "encoder.down_blocks": []}
    orders = [".conv_in", ".upsamplers.0", ""], ["", ".downsamplers.0", ".conv_out"]
    modules = dict(vae.named_modules())
    for (half, found), order in zip(parts.items(), orders, strict=True):
        names = (f"{half}.{level}{end}" for level in range(len(modules[half])) for end in order)
        found += [name for name in names if name in modules]
    parts["encoder.down_blocks"].append("encoder.mid_block")
    places = {old: f"{half}.{n}" for half in parts for n, old in enumerate(parts[half])}
    pairs = "resnets res_blocks,conv_shortcut.conv conv_shortcut,norm3 norm3.norm,"
    pairs += "decoder.time_embedder decoder.last_time_embedder,decoder.scale decoder.last_scale,"
    pairs += "latents_mean per_channel_statistics.mean-of-means,"
    pairs += "latents_std per_channel_statistics.std-of-means"
    weights = {"vae.per_channel_statistics.channel": ONE}
    for name, weight in vae.state_dict().items():
        old = max((old for old in places if name.startswith(f"{old}.")), key=len, default=None)
        name = name.replace(old, places[old]) if old else name
        for pair in pairs.split(","):
            name = name.replace(*pair.split())
        weights[f"vae.{name}"] = weight
    return weights


def with_dc_aes_names(vae):
    weights, state = {}, vae.state_dict()
    for name, weight in state.items():
        if re.search(r"to_[kv]\.", name):
            continue
        if ".to_q." in name:
            weight = torch.cat([state[name.replace("to_q", f"to_{part}")] for part in "qkv"])
        is_plain = re.sub(r"\.norm\.\w+$", ".conv2.weight", name) in state
        for pattern, replacement in [
            (r"(?:up|down)_blocks\.(\d+)\.(\d+)\.(?=attn|conv_out)", r"stages.\1.op_list.\2."),
            (r"(?:up|down)_blocks\.(\d+)\.(\d+)\.", r"stages.\1.op_list.\2.main."),
            (r"main\.(conv\d?)\.", r"main.\1.conv."),
            (r"(\d)\.attn\.", r"\1.context_module.main."),
            (r"(\d)\.conv_out\.", r"\1.local_module.main."),
            (r"main\.norm\.", f"main.{'conv2' if is_plain else 'point_conv'}.norm."),
            (r"conv_(inverted|depth|point)\.", r"\1_conv.conv."),
            (r"to_qkv_multiscale\.0\.proj_in", "aggreg.0.0"),
            (r"to_qkv_multiscale\.0\.proj_out", "aggreg.0.1"),
            (r"to_q\.", "qkv.conv."),
            (r"to_out\.", "proj.conv."),
            (r"main\.norm_out\.", "main.proj.norm."),
            (r"encoder\.conv_in\.", "encoder.project_in.conv."),
            (r"encoder\.conv_out\.", "encoder.project_out.main.op_list.0.conv."),
            (r"decoder\.conv_in\.", "decoder.project_in.main.conv."),
            (r"decoder\.norm_out\.", "decoder.project_out.op_list.0."),
            (r"decoder\.conv_out\.", "decoder.project_out.op_list.2.conv."),
        ]:
            name = re.sub(pattern, replacement, name)
        weights[name] = weight[:, :, None, None] if weight.ndim == 2 else weight
    return weights


LTX_NAMES = with_ltxs_names, single_file_utils.convert_ltx_vae_checkpoint_to_diffusers
DC_AE_NAMES = with_dc_aes_names, single_file_utils.convert_autoencoder_dc_checkpoint_to_diffusers
# Each is a family, its settings, and any original names with diffusers' converter for them.
PUBLISHED = {
    "LTX-Video 0.9.0": ("LTX-Video", {}, *LTX_NAMES),
    "LTX-Video 0.9.1": ("LTX-Video", LTX_091, *LTX_NAMES),
    "LTX-Video 0.9.5": ("LTX-Video", LTX_095, *LTX_NAMES),
    "LTX-2": ("LTX-2", {}, with_ltxs_names, single_file_utils.convert_ltx2_vae_to_diffusers),
    "LTX-2.3": ("LTX-2", LTX_23, with_ltxs_names, None),
    "HunyuanVideo 1.5": ("HunyuanVideo 1.5", {}, None, None),
    "Qwen-Image 2.1": ("Qwen-Image 2.1", {}, None, None),
    "Sana's DC-AE": ("DC-AE", {}, *DC_AE_NAMES),
    "DC-AE f32c32": ("DC-AE", mits_dc_ae(32, 6), *DC_AE_NAMES),
    "DC-AE f128c512": ("DC-AE", mits_dc_ae(512, 8), *DC_AE_NAMES),
    "TAESD": ("TAESD", {}, None, None),
}


def structure(vae):
    """Each layer, with the plain settings that its `forward` reads."""
    return {
        name: (
            repr(type(layer)),
            {k: v for k, v in vars(layer).items() if isinstance(v, int | str)},
        )
        for name, layer in vae.named_modules()
    }


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_vae_needs_no_config(tmp_path, monkeypatch, name):
    family, changes, original, converter = PUBLISHED[name]
    settings = FAMILIES[family] | changes
    with torch.device("meta"):
        vae = getattr(diffusers, settings.pop("kind"))(**settings)
    weights = original(vae) if original else vae.state_dict()
    if converter:
        assert converter(dict(weights)).keys() == vae.state_dict().keys()
    torch.save({k: ONE[0].expand(w.shape) for k, w in weights.items()}, tmp_path / "vae.pt")
    monkeypatch.setattr(filling, "filled", lambda vae, entries: vae)  # which takes gigabytes
    assert structure(load_vae(tmp_path / "vae.pt")) == structure(vae)


@pytest.mark.parametrize("name", ["LTX-Video", "LTX-Video 0.9.5", "LTX-2"])
def test_ltxs_original_names(load, name):
    vae = small_family(name)
    vae.latents_mean.normal_()
    audio = {"audio_vae.decoder.conv_in.conv.weight": ONE, "vocoder.conv_pre.weight": ONE + 1}
    assert_same_vae(load(with_ltxs_names(vae) | audio), vae)


@pytest.mark.parametrize("has_finest_blocks", [True, False])
def test_dc_aes_original_names_give_what_diffusers_converts(load, has_finest_blocks):
    mits = {f"{half}_layers_per_block": (0, 1, 1) for half in ("encoder", "decoder")}
    mits |= {"upsample_block_type": "pixel_shuffle", "downsample_block_type": "pixel_unshuffle"}
    mits |= {"decoder_norm_types": ("batch_norm", "batch_norm", "rms_norm")}
    vae = small_family("DC-AE", **{} if has_finest_blocks else mits)
    weights = with_dc_aes_names(vae)
    torch.testing.assert_close(DC_AE_NAMES[1](dict(weights)), vae.state_dict(), rtol=0, atol=0)
    assert_same_vae(load(weights, UNTOLD["DC-AE"]), vae)


def test_qwen_image_21_in_comfyuis_layout_is_wan_22s_with_kernels_of_one_frame(load):
    vae, weights = small_family("Qwen-Image 2.1", decoder_base_dim=6), {}
    parts = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3"}
    parts |= {"conv2": "residual.6", "conv_shortcut": "shortcut", "conv_in": "conv1"}
    parts |= {"norm_out": "head.0", "conv_out": "head.2", "post_quant_conv": "conv2"}
    parts |= {"quant_conv": "conv1", "down_blocks": "downsamples", "up_blocks": "upsamples"}
    parts |= {"upsampler": "upsamples.2", "downsampler": "downsamples.1"}
    for name, weight in vae.state_dict().items():
        is_3d = "conv" in name and weight.ndim == 4
        name = ".".join(parts.get(part, part) for part in name.split("."))
        name = name.replace("mid_block.attentions.0", "middle.1")
        name = re.sub(r"mid_block.resnets.(\d)", lambda m: f"middle.{2 * int(m[1])}", name)
        name = re.sub(r"(\w+samples)(\.\d\.)resnets", r"\1\2\1", name)
        weights[name] = weight[:, :, None] if is_3d else weight
    assert_same_vae(load(weights), vae)


def test_each_of_taesds_halves_is_a_file_of_its_own(load):
    vae = small_family("TAESD")
    decoder = torch.nn.Sequential(torch.nn.Identity(), *vae.decoder.layers)  # the clamp is first
    loaded = load(decoder.state_dict(), UNTOLD["TAESD"])
    assert loaded.encoder is None and torch.equal(decoded(loaded), decoded(vae))
    loaded = load(vae.encoder.layers.state_dict(), UNTOLD["TAESD"])
    image = decoded(vae)
    assert torch.equal(loaded.encode(image).latents, vae.encode(image).latents)
    with pytest.raises(InputError, match="came without the weights of its decoder"):
        labkit.Decoder(loaded)


def test_tencents_weights_beside_a_config_of_its_own_class(tmp_path):
    (vae := small_family("HunyuanVideo 1.5")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLConv3D"}')
    with pytest.raises(InputError, match="not a VAE of diffusers; try the file of its weights"):
        load_vae(tmp_path)
    assert_same_vae(load_vae(tmp_path / "diffusion_pytorch_model.safetensors"), vae)


def upsamplers(*options):
    return [block for each in options for block in (["res_x", 1], ["compress_all", each])]


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [
        ({"vae": {"causal_decoder": True}}, {"decoder_causal": True}),
        ({"vae": {"spatial_padding_mode": "zeros"}}, {"decoder_spatial_padding_mode": "zeros"}),
        (
            {"vae": {"spatial_padding_mode": "replicate"}},
            {f"{half}_spatial_padding_mode": "replicate" for half in ("encoder", "decoder")},
        ),
        (
            {"vae": {"decoder_blocks": upsamplers({"residual": True}, {}, 1)}},
            {"upsample_residual": (True, False, False)},
        ),
        ({"audio_vae": {}, "vae": {}}, {"timestep_conditioning": True}),
    ],
    ids=["causal", "zeros", "replicate", "shortcuts", "LTX-2 with a timestep"],
)
def test_ltxs_metadata_tells_what_no_shape_does(load, metadata, settings):
    vae = small_family("LTX-2", **settings)
    assert_same_vae(load(with_ltxs_names(vae), metadata=metadata), vae)


@pytest.mark.parametrize("name", ["LTX-Video", "LTX-Video 0.9.5"])
def test_a_config_makes_ltx_video_reflect_as_comfyui_does(load, name):
    vae = small_family(name)
    loaded = load(vae.state_dict(), {"decoder_spatial_padding_mode": "reflect"})
    for layer in vae.decoder.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.padding_mode = "reflect"
    assert relative_error(decoded(loaded), decoded(vae)) < 1e-5


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ("{", "is damaged; give --config"),
        ("[1]", "is damaged"),
        ({"vae": {"causal_decoder": "false"}}, "is damaged"),
        ({"vae": {"spatial_padding_mode": "mirror"}}, "is damaged"),
        ({"vae": {"blocks": [3]}}, "is damaged"),
        ({"vae": {"blocks": upsamplers(1)}}, "has other upsamplers than its weights"),
        ({"vae": {"patch_size": 3}}, "patch_size in its config must be an integer whose square"),
    ],
    ids=str,
)
def test_bad_metadata_is_refused_unless_a_whole_config_replaces_it(load, metadata, cause):
    vae = small_family("LTX-2")
    with pytest.raises(InputError, match=cause):
        load(vae.state_dict(), metadata=metadata)
    load(vae.state_dict(), json.loads(vae.to_json_string()), metadata)


REFLECTS = {"decoder_spatial_padding_mode": "reflect"}
TWO_NARROW = {"upsample_factor": (2, 2, 1), "decoder_block_out_channels": (16, 32, 32)}
NO_CONVS = {f"{half}_qkv_multiscales": ((),) * 3 for half in ("encoder", "decoder")}


@pytest.mark.parametrize(
    ("name", "shapes", "untold"),
    [
        ("LTX-2", {}, {"patch_size": 2}),
        ("LTX-2", TWO_NARROW, {"upsample_residual": (True, False, True)} | REFLECTS),
        ("DC-AE", {}, {"decoder_act_fns": "relu"}),
        ("DC-AE", NO_CONVS, {"decoder_act_fns": "silu", "attention_head_dim": 8}),
        ("TAESD", {}, {"act_fn": "silu"}),
    ],
    ids=str,
)
def test_an_unpublished_vae_asks_for_what_no_shape_tells(load, name, shapes, untold):
    vae = small_family(name, **shapes, **untold)
    with pytest.raises(InputError, match=f"no shape tells its {', '.join(untold)}; give --config"):
        load(vae.state_dict())
    assert torch.equal(decoded(load(vae.state_dict(), untold)), decoded(vae))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("LTX-2", {"latents_std": None}, "lacks 1 of the VAE's weights, such as latents_std"),
        ("LTX-2", {"decoder.conv_in_x_t.weight": ONE}, "it has 'decoder.conv_in_x_t.weight'"),
        ("LTX-2", {"decoder.conv_in.conv.weight": ONE}, "give its diffusers folder"),
        ("HunyuanVideo 1.5", {"decoder.conv_out.conv.weight": None}, "lacks the weight"),
        ("DC-AE", {"decoder.up_blocks.1.1.conv2.weight": None}, "lacks the weight"),
        ("TAESD", {"decoder.layers.2.pool.0.weight": ONE}, "a kind of TAESD that diffusers'"),
        ("TAESD", {"vae_scale": ONE.repeat(2)}, "vae_scale is not a single finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(load, name, changes, cause):
    weights = small_family(name).state_dict() | changes
    with pytest.raises(InputError, match=f"^cannot read .*vae.safetensors: .*{cause}"):
        load({k: w for k, w in weights.items() if w is not None}, UNTOLD.get(name))


def test_a_switch_given_as_text_is_refused(load):
    with pytest.raises(InputError, match="decoder_causal is true or false, without quotes"):
        load(small_family("LTX-2").state_dict(), {"decoder_causal": "false"})


def test_a_family_that_this_diffusers_lacks(load, monkeypatch):
    weights = small_family("Qwen-Image 2.1").state_dict()
    monkeypatch.setitem(sys.modules, "diffusers", types.ModuleType("diffusers"))
    with pytest.raises(InputError, match="needs a newer diffusers, which has AutoencoderKLQwenIm"):
        load(weights)
