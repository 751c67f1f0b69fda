"""Single files. Those that ComfyUI itself saves are in tests/hosts."""

import json
import re
import zipfile

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_ldm_vae_checkpoint,
    convert_wan_vae_to_diffusers,
)
from helpers import (
    MakesFolder,
    clip_latent,
    relative_error,
    small_causal_vae,
    small_vae,
    tiny_causal_vae,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

import labkit
from labkit.errors import InputError
from labkit.suites.vae.photograph import Photograph
from labkit.vae.files.models import load_vae, seeded_vae

GROUPS = {"norm_num_groups": 32}


def image_vae(widths=(32, 64), **config):
    return small_vae(widths, norm_num_groups=32, **config)


def as_original(vae):
    """The inverse of diffusers' own converter, which confirms it."""
    last, weights = len(vae.decoder.up_blocks) - 1, {}
    for name, weight in vae.state_dict().items():
        if "attentions" in name and weight.ndim == 2:
            weight = weight[:, :, None, None]
        name = re.sub(r"up_blocks\.(\d)", lambda m: f"up.{last - int(m[1])}", name)
        name = re.sub(r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}", name)
        pairs = "down_blocks down,resnets block,samplers.0 sample,conv_shortcut nin_shortcut,"
        pairs += "mid_block.attentions.0 mid.attn_1,to_out.0 proj_out,.to_ .,group_norm norm,"
        for pair in (pairs + "conv_norm_out norm_out").split(","):
            name = name.replace(*pair.split())
        weights[name] = weight.contiguous()
    confirmed = convert_ldm_vae_checkpoint(weights, dict(vae.config))
    torch.testing.assert_close(confirmed, vae.state_dict(), rtol=0, atol=0)
    return weights


def assert_decodes_like(vae, path, config=GROUPS):
    if "z_dim" in vae.config:
        latent = clip_latent(vae, 3, 2, 2)
    else:
        latent = torch.randn(1, vae.config.latent_channels, 2, 3)
    decoder = labkit.Decoder(load_vae(path, config=config))
    assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-4
    assert decoder.stats()["fallback"] is None


@pytest.mark.parametrize("prefix", ["", "first_stage_model.", "vae.", "module._orig_mod."])
@pytest.mark.parametrize("layout", [as_original, lambda vae: vae.state_dict()])
def test_layouts_alone_and_in_a_full_checkpoint(tmp_path, layout, prefix):
    vae = image_vae()
    weights = {prefix + name: weight for name, weight in layout(vae).items()}
    others = {"model.diffusion_model.out.weight": torch.ones(3), "conditioner.ids": torch.arange(3)}
    others |= {f"{prefix}loss.logvar": torch.ones(1), f"{prefix}model_ema.decay": torch.ones(1)}
    save_file(weights | others, tmp_path / "model.safetensors")
    assert_decodes_like(vae, tmp_path / "model.safetensors")
    loaded = load_vae(str(tmp_path / "model.safetensors"), config=GROUPS)
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)


@settings(max_examples=8)
@given(
    widths=st.lists(st.sampled_from([32, 64]), min_size=1, max_size=4),
    blocks=st.integers(1, 2),
    channels=st.sampled_from([4, 16, 32]),
    quantizes=st.booleans(),
    kind=st.sampled_from(["AutoencoderKL", "AutoencoderKLFlux2"]),
)
def test_image_architectures(tmp_path, widths, blocks, channels, quantizes, kind):
    config = {"use_quant_conv": quantizes, "use_post_quant_conv": quantizes, "kind": kind}
    vae = image_vae(tuple(widths), layers_per_block=blocks, latent_channels=channels, **config)
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    assert_decodes_like(vae, tmp_path / "vae.safetensors")


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2", "Qwen-Image"])
def test_causal_families(tmp_path, family):
    vae = small_causal_vae(family)
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    assert_decodes_like(vae, tmp_path / "vae.safetensors", config=None)
    vae.save_config(tmp_path)
    assert_decodes_like(vae, tmp_path / "vae.safetensors", config=tmp_path / "config.json")


def assert_encodes_like(vae, loaded):
    pixels = torch.randn(1, 3, *[5] * ("z_dim" in vae.config), 16, 32)
    ours, theirs = (each.encode(pixels).latent_dist.parameters for each in (loaded, vae))
    assert relative_error(ours, theirs) < 1e-5


ENCODERS = {
    "SD": image_vae,
    "Flux.1": lambda: image_vae(use_quant_conv=False, use_post_quant_conv=False),
    "Flux.2's small decoder": lambda: image_vae(
        (64, 96), kind="AutoencoderKLFlux2", decoder_block_out_channels=(32, 64)
    ),
    "Wan 2.1": small_causal_vae,
    "Wan 2.2": lambda: small_causal_vae("Wan 2.2", decoder_base_dim=6),
    "Wan without a multiplier of 1": lambda: small_causal_vae(dim_mult=[2, 2, 4, 4]),
    "Qwen-Image": lambda: small_causal_vae("Qwen-Image"),
}


@pytest.mark.parametrize("family", ENCODERS)
def test_a_file_has_its_encoder_only_if_that_is_whole(tmp_path, family):
    vae, path = ENCODERS[family](), tmp_path / "vae.safetensors"
    save_file(weights := vae.state_dict(), path)
    assert_encodes_like(vae, load_vae(path, config=GROUPS))
    for lost in ("encoder.", "encoder.conv_out.bias", "quant_conv."):
        if len(rest := {k: w for k, w in weights.items() if not k.startswith(lost)}) < len(weights):
            save_file(rest, path)
            assert load_vae(path, config=GROUPS).encoder is None, lost
    assert_decodes_like(vae, path)


def with_wans_names(vae):
    """Of a VAE with two blocks in each level of its encoder."""
    parts = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3"}
    parts |= {"conv2": "residual.6", "conv_shortcut": "shortcut", "conv_in": "conv1"}
    parts |= {"norm_out": "head.0", "conv_out": "head.2", "post_quant_conv": "conv2"}
    parts |= {"quant_conv": "conv1", "down_blocks": "downsamples"}
    parts |= {"upsampler": "upsamples.3", "downsampler": "downsamples.2"}
    weights = {}
    for name, weight in vae.state_dict().items():
        name = ".".join(parts.get(part, part) for part in name.split("."))
        name = name.replace("upsamplers.0", "resnets.3").replace(
            "mid_block.attentions.0", "middle.1"
        )
        name = re.sub(r"mid_block.resnets.(\d)", lambda m: f"middle.{2 * int(m[1])}", name)
        if vae.config.is_residual:
            name = name.replace("up_blocks", "upsamples")
            name = re.sub(r"(\w+samples)(\.\d\.)resnets", r"\1\2\1", name)
        flat = r"up_blocks.(\d).resnets.(\d)"
        weights[re.sub(flat, lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}", name)] = weight
    return weights


def test_wans_original_names_are_those_that_diffusers_converts(tmp_path):
    weights = with_wans_names(vae := small_causal_vae(num_res_blocks=2))
    confirmed = convert_wan_vae_to_diffusers(dict(weights))
    torch.testing.assert_close(confirmed, vae.state_dict(), rtol=0, atol=0)
    torch.save(weights, tmp_path / "Wan2.1_VAE.pth")
    assert_decodes_like(vae, tmp_path / "Wan2.1_VAE.pth", config=None)
    assert_encodes_like(vae, load_vae(tmp_path / "Wan2.1_VAE.pth"))


def test_wan_22s_original_names(tmp_path):
    vae = small_causal_vae("Wan 2.2", num_res_blocks=2, decoder_base_dim=6)
    torch.save(with_wans_names(vae), tmp_path / "Wan2.2_VAE.pth")
    loaded = load_vae(tmp_path / "Wan2.2_VAE.pth")
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_checkpoint_in_half_precision_with_old_names(tmp_path, is_zip):
    vae, weights = image_vae(), {}
    for name, weight in vae.state_dict().items():
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value"}.items():
            name = name.replace(new, old)
        weight.copy_(weight.half())
        weights[f"first_stage_model.{name.replace('to_out.0', 'proj_attn')}"] = weight.half()
    content = {"state_dict": weights, "global_step": 7}
    torch.save(content, tmp_path / "model.ckpt", _use_new_zipfile_serialization=is_zip)
    assert_decodes_like(vae, tmp_path / "model.ckpt")


def test_the_file_may_change_afterwards_and_a_decoder_needs_no_encoder(tmp_path):
    vae, latent, path = image_vae(), torch.randn(1, 4, 2, 2), tmp_path / "vae.safetensors"
    save_file({k: v for k, v in vae.state_dict().items() if "encoder" not in k}, path)
    decoder = labkit.Decoder(load_vae(path, config=GROUPS))
    path.write_bytes(bytes(path.stat().st_size))
    assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-4


def hollow(path, without=(), **config):
    """A file with the shapes of a VAE as wide as the published ones, in a few kilobytes."""
    with torch.device("meta"):
        weights = seeded_vae(**config).state_dict().items()
    left_out = ("encoder.", *without)
    torch.save({k: ONE[0].expand(w.shape) for k, w in weights if not k.startswith(left_out)}, path)
    return path


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
        {"latent_channels": 32, "kind": "AutoencoderKLFlux2"},
    ],
    ids=["SD", "Flux.1", "Flux.2"],
)
def test_a_published_architecture_needs_no_config(tmp_path, config):
    vae = load_vae(hollow(tmp_path / "vae.pt", **config))
    assert vae.decoder.conv_norm_out.num_groups == 32
    assert vae.config.get("scaling_factor") is None


@pytest.mark.parametrize(
    "change",
    [
        {"widths": (64, 128, 256, 256)},
        {"latent_channels": 8},
        {"layers_per_block": 1},
        {"without": ["post_quant_conv."]},
        {"without": ["decoder.mid_block.attentions."]},
    ],
    ids=str,
)
def test_an_unpublished_architecture_asks_for_its_config(tmp_path, change):
    with pytest.raises(ValueError, match=r"no shape tells its norm_num_groups; give --config"):
        labkit.Decoder(hollow(tmp_path / "vae.pt", **change))


@pytest.mark.parametrize("layout", [as_original, lambda vae: vae.state_dict()])
def test_a_config_gives_the_groups_and_the_activation(tmp_path, layout):
    vae = small_vae((32, 64), norm_num_groups=16, act_fn="mish")
    vae.save_config(tmp_path / "pipeline/vae")
    save_file(layout(vae), path := tmp_path / "vae.safetensors")
    settings, latent = {"norm_num_groups": 16, "act_fn": "mish"}, torch.randn(1, 4, 2, 3)
    (tmp_path / "mine.json").write_text(json.dumps(settings))
    for config in (settings, tmp_path / "mine.json", str(tmp_path / "pipeline")):
        decoded = load_vae(path, config=config).decode(latent).sample
        assert relative_error(decoded, vae.decode(latent).sample) < 1e-5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"groups": 16}, "no shape tells its norm_num_groups"),
        ({"norm_num_groups": 5}, "its config does not suit it"),
        ({"norm_num_groups": "32"}, "its config does not suit it"),
        (GROUPS | {"use_post_quant_conv": False}, "it has 'post_quant_conv"),
        (GROUPS | {"latent_channels": 16}, "but the other weights call for"),
        ({"_class_name": "VQModel"}, "its config is for 'VQModel', but it holds AutoencoderKL"),
        ("absent.json", "there is no folder or file absent.json"),
    ],
)
def test_a_config_that_does_not_fit_the_file_is_refused(tmp_path, config, cause):
    save_file(image_vae().state_dict(), tmp_path / "vae.safetensors")
    with pytest.raises(ValueError, match=cause):
        load_vae(tmp_path / "vae.safetensors", config=config)


@pytest.mark.parametrize(("outputs", "patch"), [(12, None), (12, 2), (4, None), (4, 2)])
def test_wans_outputs_that_may_be_patches_or_colours_ask_for_the_config(tmp_path, outputs, patch):
    vae = small_causal_vae(out_channels=outputs, patch_size=patch)
    save_file(vae.state_dict(), path := tmp_path / "vae.safetensors")
    with pytest.raises(ValueError, match="no shape tells its patch_size"):
        load_vae(path)
    assert_decodes_like(vae, path, config={"patch_size": patch})


LOOKALIKES = {
    "VQModel": {},
    "AsymmetricAutoencoderKL": {},
    "AutoencoderKLTemporalDecoder": {"block_out_channels": (32,)},
}


@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
@pytest.mark.parametrize("kind", LOOKALIKES)
def test_another_class_with_autoencoderkls_names_is_refused(tmp_path, kind, prefix):
    weights = getattr(diffusers, kind)(**LOOKALIKES[kind]).state_dict()
    save_file({prefix + k: w for k, w in weights.items()}, tmp_path / "vae.safetensors")
    with pytest.raises(ValueError, match="give its diffusers folder"):
        load_vae(tmp_path / "vae.safetensors", config=GROUPS)


@pytest.mark.parametrize("extra", ["quantize.embedding.weight", "bn.weight", "scale", "conv1.bias"])
def test_a_tensor_that_the_decode_would_ignore_is_refused_in_the_original_layout(tmp_path, extra):
    save_file(as_original(image_vae()) | {extra: ONE}, tmp_path / "vae.safetensors")
    with pytest.raises(ValueError, match=f"it has '{extra}'; give its diffusers folder"):
        load_vae(tmp_path / "vae.safetensors", config=GROUPS)


def test_the_photograph_studies_refuse_a_file_without_an_encoder(tmp_path):
    with pytest.raises(ValueError, match="has no encoder"):
        Photograph(hollow(tmp_path / "vae.pt"), torch.device("cpu"), quick=True)


def changed(**changes):
    weights = image_vae().state_dict() | {k.replace("__", "."): v for k, v in changes.items()}
    return save({name: weight for name, weight in weights.items() if weight is not None})


def hunyuan():
    widths = {"block_out_channels": (8,) * 4, "norm_num_groups": 4, "layers_per_block": 1}
    return save(diffusers.AutoencoderKLHunyuanVideo(**widths).state_dict())


ONE = torch.ones(1)
BAD_FILES = {
    "it is empty": lambda: b"",
    "cut off or damaged$": lambda: changed()[:5],
    "cut off or damaged .*header": lambda: changed()[:999],
    "cut off or damaged .*not fully covered": lambda: changed()[:-1],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "web page": lambda: b"\n<!DOCTYPE html><title>Not found</title>",
    "not a safetensors, PyTorch or NumPy": lambda: b"Entry not found",
    "a LoRA, not a VAE": lambda: save({"lora_unet_mid_block.lora_down.weight": ONE}),
    "is a LoRA": lambda: save({"vae.decoder.conv_in.lora_A.weight": ONE}),
    "like a latent": lambda: save({"latent_tensor": ONE}),
    "no VAE's decoder among its 2": lambda: save({"model.a": ONE, "model.b": ONE + 1}),
    "families; give its diffusers folder": hunyuan,
    "lacks 1 of the VAE's weights": lambda: changed(decoder__conv_in__bias=None),
    "lacks the weight decoder.conv_out.weight": lambda: changed(decoder__conv_out__weight=None),
    "it has 'decoder.mid_block.mix'": lambda: changed(decoder__mid_block__mix=ONE),
    r"is \[1\], but the other weights call for \[64\]": lambda: changed(decoder__conv_in__bias=ONE),
    "torch.int8, and not plain": lambda: changed(decoder__conv_out__bias=ONE.repeat(3).char()),
    "twice": lambda: changed(decoder__norm_out__bias=ONE),
    "not of the SD": lambda: changed(**{"decoder.up_blocks.9999.resnets.0.conv1.weight": ONE}),
    "no shape tells its norm_num_groups": lambda: save(small_vae().state_dict()),
    "more than one VAE": lambda: save({f"{n}.decoder.conv_in.weight": ONE + 1 for n in "ab"}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files(tmp_path, cause):
    (tmp_path / "vae.safetensors").write_bytes(BAD_FILES[cause]())
    with pytest.raises(ValueError, match=f"^cannot read .*vae.safetensors: .*{cause}"):
        load_vae(tmp_path / "vae.safetensors", config=None if "no shape" in cause else GROUPS)


def test_bad_pickles(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path, weights = tmp_path / "vae.pt", image_vae().state_dict()

    def refused(cause):
        with pytest.raises(ValueError, match=cause):
            load_vae(path)

    for is_zip in (True, False):
        content = weights | {"callback": MakesFolder(tmp_path / "made")}
        torch.save(content, path, _use_new_zipfile_serialization=is_zip)
        refused(r"holds '\w+.mkdir', and loading that could run code")
        assert not (tmp_path / "made").exists()
        torch.save(weights, path, _use_new_zipfile_serialization=is_zip)
        path.write_bytes(path.read_bytes()[:-999])
        refused("cut off")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("vae.safetensors", save(weights))
    refused("unpack it first")
    huge = {k: ONE.expand([n * 512 if n > 8 else n for n in w.shape]) for k, w in weights.items()}
    torch.save(huge, path)
    refused("more than the limit")


@settings(max_examples=60)
@given(st.data())
def test_a_damaged_file_loads_or_is_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / data.draw(st.sampled_from(["d.safetensors", "d.pt"]))
    if not path.exists():
        write = torch.save if path.suffix == ".pt" else save_file
        write(image_vae((32,)).state_dict(), path)
    content, at = bytearray(path.read_bytes()), data.draw(st.integers(0, 9000))
    content[at] ^= data.draw(st.integers(1, 255))
    path.with_stem("damaged").write_bytes(content)
    try:
        vae = load_vae(path.with_stem("damaged"), config=GROUPS)
        assert vae.decoder.conv_in.weight.shape == (32, 4, 3, 3)
    except InputError as error:
        assert "cannot read" in str(error)


def test_the_suites_take_a_file(tmp_path):
    save_file(tiny_causal_vae().state_dict(), path := tmp_path / "vae.safetensors")
    rows = labkit.suites.video(sizes="4x4x3", checkpoint=path, quick=True, device="cpu").run()
    assert set(rows["status"]) == {"ok"} and set(rows["variant"]) == {"diffusers", "labkit"}
