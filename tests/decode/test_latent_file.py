import numpy as np
import pytest
import torch
from helpers import MakesFolder, small_causal_vae, small_vae
from safetensors.torch import save_file

from labkit.decode._latent_file import for_vae, read_latent

MARKER = {"latent_format_version_0": torch.empty(0)}
WRITERS = {
    "new.latent": lambda z, path: save_file({"latent_tensor": z} | MARKER, path, {"prompt": "{}"}),
    "old.LATENT": lambda z, path: save_file({"latent_tensor": z * 0.18215}, path),
    "renamed.safetensors": lambda z, path: save_file({"latent_tensor": z} | MARKER, path),
    "lone.safetensors": lambda z, path: save_file({"z": z.bfloat16()}, path),
    "named.safetensors": lambda z, path: save_file({"latents": z, "seed": torch.tensor(1)}, path),
    "plain.npy": lambda z, path: np.save(path, z.half().numpy()),
    "fortran.npy": lambda z, path: np.save(path, np.asfortranarray(z.numpy(), ">f8")),
    "plain.pt": lambda z, path: torch.save(z.clone().requires_grad_(), path),
    "view.pt": lambda z, path: torch.save([torch.stack([-z, z], -1)[..., 1]], path),
    "comfy.pt": lambda z, path: torch.save({"samples": z, "noise_mask": -z, "index": [0]}, path),
    "wrong ending.safetensors": lambda z, path: torch.save(z, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    latent = torch.randn(2, 4, 3, 5).bfloat16().half().float()
    WRITERS[name](latent, tmp_path / name)
    torch.testing.assert_close(read_latent(tmp_path / name), latent, rtol=1e-6, atol=0)


def test_comfyuis_old_name_in_another_kind_of_file_is_remarked_on(tmp_path):
    save_file({"latent_tensor": (latent := torch.randn(4))}, tmp_path / "z.safetensors")
    with pytest.warns(UserWarning, match=r"taken as it is.*name it \.latent"):
        assert torch.equal(read_latent(tmp_path / "z.safetensors"), latent)


def cut(path):
    np.save(path, np.ones(99))
    path.write_bytes(path.read_bytes()[:-1])


ONE = torch.ones(1)
BAD = {
    "cut off": cut,
    "pickled objects": lambda path: np.save(path, np.array([MakesFolder(path.parent / "made")])),
    "could run code": lambda path: torch.save(MakesFolder(path.parent / "made"), path),
    "uint8, and not floating": lambda path: np.save(path, np.ones(3, np.uint8)),
    "torch.int64, and not plain": lambda path: torch.save(ONE.long(), path),
    "sparse": lambda path: torch.save(ONE.to_sparse(), path),
    "without data": lambda path: torch.save(ONE.to("meta"), path),
    "holds a list": lambda path: torch.save([ONE, ONE], path),
    "no tensor": lambda path: save_file(MARKER, path),
    "2 tensors, such as 'a', 'b'": lambda path: torch.save({"a": ONE, "b": ONE}, path),
    "a model's weights": lambda path: save_file(small_vae().state_dict(), path),
    "NaN or infinity": lambda path: torch.save(torch.tensor([0, torch.nan, 1]), path),
    "more than the limit": lambda path: torch.save(ONE.expand(2**40), path),
    "is not a regular file": lambda path: path.mkdir(),
    "there is no file": lambda path: None,
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files(tmp_path, cause):
    BAD[cause](tmp_path / "z.npy")
    with pytest.raises(ValueError, match=cause):
        read_latent(tmp_path / "z.npy")
    assert not (tmp_path / "made").exists()


def test_axes_that_were_left_out():
    images, clips = small_vae(), small_causal_vae()
    for vae, saved, taken in [
        (images, (4, 2, 3), (1, 4, 2, 3)),
        (clips, (16, 2, 3), (1, 16, 1, 2, 3)),
        (clips, (16, 5, 2, 3), (1, 16, 5, 2, 3)),
        (clips, (5, 16, 2, 3), (5, 16, 1, 2, 3)),
    ]:
        assert for_vae(torch.zeros(saved), vae).shape == taken
    for vae, saved, cause in [
        (clips, (16, 16, 2, 3), "could be 16 images or one clip"),
        (clips, (1, 4, 2, 3), "has 4 channels, like SD 1.5 or SDXL; this VAE takes 16"),
        (images, (0, 4, 2, 3), "is empty"),
        (images, (2, 3), r"takes \[batch, 4, height, width\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            for_vae(torch.zeros(saved), vae)
