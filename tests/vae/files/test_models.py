import json

import pytest
import safetensors.torch
import torch
from helpers import MakesFolder, clip_latent, relative_error, small_causal_vae, small_vae

import labkit
from labkit.vae.files.models import load_vae

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("subfolder", [".", "vae"])
@pytest.mark.parametrize("kind", ["AutoencoderKL", "AutoencoderKLFlux2"])
def test_a_vaes_folder_or_a_pipelines(tmp_path, subfolder, kind):
    vae, latent = small_vae(kind=kind, latent_channels=4), torch.randn(1, 4, 3, 3)
    vae.save_pretrained(tmp_path / subfolder)
    assert relative_error(labkit.Decoder(tmp_path)(latent), vae.decode(latent).sample) < 1e-4


def configured(**changes):
    def damage(path):
        config = path.with_name("config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return damage


def drop_a_weight(path):
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors["decoder.conv_in.bias"]
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "cannot load a VAE"),
        (lambda path: path.unlink(), "cannot load a VAE"),
        (drop_a_weight, "lacks 1 of the VAE's weights, such as decoder.conv_in.bias"),
        (lambda path: path.with_name("config.json").write_text("{}"), "not a VAE"),
        (lambda path: path.with_name("config.json").write_text("[]"), "not a JSON object"),
        (configured(_class_name="Auto\nencoder"), r"holds 'Auto\\nencoder', which is not a VAE"),
        (configured(use_post_quant_conv=False), "post_quant_conv.*its config has no place for"),
        (configured(latent_channels=4.0), "a value in its config.json"),
        (configured(norm_num_groups="4"), "a value in its config.json"),
        (configured(norm_num_groups=0), "a value in its config.json"),
    ],
)
def test_damaged_folders(tmp_path, damage, cause):
    small_vae().save_pretrained(tmp_path)
    damage(tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=cause):
        labkit.Decoder(tmp_path)


@pytest.mark.parametrize("lost", ["encoder.", "quant_conv."])
@pytest.mark.parametrize("family", ["AutoencoderKL", "AutoencoderKLFlux2", "Wan 2.2", "Qwen-Image"])
def test_a_folder_without_the_encoders_weights_gets_no_random_encoder(tmp_path, family, lost):
    if family.startswith("Autoencoder"):
        vae, latent = small_vae(kind=family, latent_channels=4), torch.randn(1, 4, 2, 2)
    else:
        latent = clip_latent(vae := small_causal_vae(family), 2, 2, 2)
    vae.save_config(tmp_path)
    weights = {k: w for k, w in vae.state_dict().items() if not k.startswith(lost)}
    safetensors.torch.save_file(weights, tmp_path / WEIGHTS)
    loaded, expected = load_vae(tmp_path), vae.decode(latent).sample
    assert loaded.encoder is None
    assert loaded.config.get("latents_std") == vae.config.get("latents_std")
    assert relative_error(loaded.decode(latent).sample, expected) < 1e-4
    assert relative_error(labkit.Decoder(loaded)(latent), expected) < 1e-4


def test_a_folder_takes_no_second_config(tmp_path):
    with pytest.raises(ValueError, match="a config goes with a VAE's single file"):
        load_vae(tmp_path, config={"norm_num_groups": 16})


def test_paths_that_are_no_folder(tmp_path):
    with pytest.raises(ValueError, match="there is no folder"):
        labkit.Decoder(str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="there is no file absent"):
        labkit.Decoder("absent.safetensors")  # and the hub is not asked


@pytest.mark.parametrize("is_safe", [True, False])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_variant_alone_and_the_weights_file_of_a_folder(tmp_path, variant, is_safe):
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2)
    vae.save_pretrained(tmp_path / "vae", variant=variant, safe_serialization=is_safe)
    for path in (tmp_path, *tmp_path.glob("vae/diffusion*")):
        assert relative_error(labkit.Decoder(path)(latent), vae.decode(latent).sample) < 1e-4


def test_a_folders_pickle_runs_no_code(tmp_path):
    small_vae().save_pretrained(tmp_path, safe_serialization=False)
    torch.save({"weight": MakesFolder(tmp_path / "made")}, next(tmp_path.glob("*.bin")))
    with pytest.raises(ValueError, match="cannot load a VAE"):
        labkit.Decoder(tmp_path)
    assert not (tmp_path / "made").exists()


def test_seeded_weights_repeat_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    first = small_vae()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    torch.testing.assert_close(small_vae().state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_decoder_takes_the_config_of_a_single_file(tmp_path):
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2)
    torch.save(vae.state_dict(), tmp_path / "vae.pt")
    image = labkit.Decoder(tmp_path / "vae.pt", "fp32", config={"norm_num_groups": 4})(latent)
    assert relative_error(image, vae.decode(latent).sample) < 1e-4
    with pytest.raises(ValueError, match="config is for a VAE's single file"):
        labkit.Decoder(vae, config={})
