import pytest
import safetensors.torch
import torch
from helpers import relative_error, small_vae

import labkit

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("subfolder", [".", "vae"])
@pytest.mark.parametrize("kind", ["AutoencoderKL", "AutoencoderKLFlux2"])
def test_a_vaes_folder_or_a_pipelines(tmp_path, subfolder, kind):
    vae, latent = small_vae(kind=kind, latent_channels=4), torch.randn(1, 4, 3, 3)
    vae.save_pretrained(tmp_path / subfolder)
    assert relative_error(labkit.Decoder(tmp_path)(latent), vae.decode(latent).sample) < 1e-4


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
    ],
)
def test_damaged_folders(tmp_path, damage, cause):
    small_vae().save_pretrained(tmp_path)
    damage(tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=cause):
        labkit.Decoder(tmp_path)


def test_paths_that_are_no_folder(tmp_path):
    with pytest.raises(ValueError, match="there is no folder"):
        labkit.Decoder(str(tmp_path / "absent"))
    (tmp_path / WEIGHTS).touch()
    with pytest.raises(ValueError, match="is a file"):
        labkit.Decoder(tmp_path / WEIGHTS)


def test_seeded_weights_repeat_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    first = small_vae()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    torch.testing.assert_close(small_vae().state_dict(), first.state_dict(), rtol=0, atol=0)
