import copy
import threading

import pytest
import torch
from helpers import in_batches_of, relative_error, small_vae
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.vae.files.models import seeded_vae

FAMILIES = {
    "sd": {},
    "sd3 and flux.1": {
        "latent_channels": 16,
        "use_post_quant_conv": False,
        "use_quant_conv": False,
    },
    "flux.2": {"kind": "AutoencoderKLFlux2", "latent_channels": 32},
    "narrow flux.2": {
        "kind": "AutoencoderKLFlux2",
        "latent_channels": 32,
        "decoder_block_out_channels": (12, 24),
    },
    "no attention": {"mid_block_add_attention": False},
}


def assert_decodes(decoder, vae, latent):
    image = decoder(latent)
    assert decoder.stats()["fallback"] is None
    with torch.no_grad():
        assert relative_error(image, vae.decode(latent).sample) < 1e-4
    return image


@pytest.mark.parametrize("family", FAMILIES)
def test_families(device, family):
    vae = small_vae(**FAMILIES[family]).to(device)
    latent = torch.randn(1, vae.config.latent_channels, 3, 5, device=device)
    assert assert_decodes(labkit.Decoder(vae), vae, latent).is_contiguous()


@pytest.mark.parametrize("size", [(1, 1), (5, 7)])
def test_the_full_sd_architecture(size):
    vae = seeded_vae()
    assert_decodes(labkit.Decoder(vae), vae, torch.randn(1, 4, *size))


@settings(max_examples=25)
@given(st.integers(1, 5), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_any_batch_size_and_layout(monkeypatch, batch, height, width, channels_last):
    in_batches_of(monkeypatch, 60)  # so that batches are split, unevenly
    vae, latent = small_vae((16, 16, 32)), torch.randn(batch, 4, height, width)
    if channels_last:
        latent = latent.contiguous(memory_format=torch.channels_last)
    original = latent.clone()
    assert_decodes(labkit.Decoder(vae), vae, latent)
    assert torch.equal(latent, original)


def test_a_single_latent_pixel(device):
    vae = small_vae().to(device)
    assert_decodes(labkit.Decoder(vae), vae, torch.randn(2, 4, 1, 1, device=device))


def test_error_is_no_larger_than_diffusers_own(device, dtype):
    wide = small_vae().to(device)
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    # The two errors are random: on one tiny image their ratio strays by 15% either way.
    latent = torch.randn(1 if dtype == torch.float32 else 8, 4, 8, 8, device=device).to(dtype)
    exact = wide.decode(latent.float()).sample
    image = labkit.Decoder(vae)(latent)
    assert image.dtype == dtype
    own_error = relative_error(vae.decode(latent).sample, exact)
    assert relative_error(image, exact) <= (1e-4 if dtype == torch.float32 else own_error)


def test_precision_and_autocast():
    vae, latent = small_vae(), torch.randn(1, 4, 4, 4)
    exact, decoder = vae.decode(latent).sample, labkit.Decoder(vae)
    lowered = labkit.Decoder(vae, precision="bf16")(latent)
    assert lowered.dtype == torch.float32 and 1e-3 < relative_error(lowered, exact) < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert 1e-3 < relative_error(decoder(latent), exact) < 0.05
        assert decoder.stats()["plan"]["precision"] == "bf16"
        assert decoder(latent).dtype == vae.decode(latent).sample.dtype
    assert_decodes(decoder, vae, latent)


def test_an_image_is_not_overwritten_by_later_calls():
    vae = small_vae()
    decoder, latents = labkit.Decoder(vae), torch.randn(4, 1, 4, 3, 3)
    for image, latent in zip([decoder(latent) for latent in latents], latents, strict=True):
        assert relative_error(image, vae.decode(latent).sample) < 1e-4


def test_a_change_to_any_weight_shows_in_the_next_call():
    vae, latent = small_vae(), torch.randn(1, 4, 3, 3)
    decoder = labkit.Decoder(vae)
    decoder(latent)
    for weight in [*vae.post_quant_conv.parameters(), *vae.decoder.parameters()]:
        weight.data.view(-1)[-1] += 1  # leaves the version counter alone
        assert_decodes(decoder, vae, latent)


EDITS = {
    "data": lambda vae: vae.decoder.up_blocks[0].upsamplers[0].conv.weight.data.neg_(),
    "parameter": lambda vae: setattr(
        vae.decoder.conv_in, "weight", nn.Parameter(vae.decoder.conv_in.weight.flip(0), False)
    ),
    "module": lambda vae: setattr(
        vae.decoder, "conv_out", nn.Conv2d(16, 3, 3, padding=1, device=vae.device)
    ),
    "eps": lambda vae: setattr(vae.decoder.conv_norm_out, "eps", 1.0),
    "transposed view": lambda vae: vae.decoder.conv_in.weight.transpose_(2, 3),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("inference", [False, True])
def test_kinds_of_edit(edit, where, inference):
    with torch.inference_mode(inference):
        vae, latent = small_vae().to(where), torch.randn(1, 4, 3, 3, device=where)
        decoder = labkit.Decoder(vae)
        before = [decoder(latent) for _ in range(3)][-1]
        EDITS[edit](vae)
        assert relative_error(assert_decodes(decoder, vae, latent), before) > 1e-3


def test_weights_are_packed_once():
    decoder = labkit.Decoder(small_vae())
    decoder(torch.randn(1, 4, 2, 2))
    engine = decoder._runner.engine
    decoder(torch.randn(2, 4, 3, 2))
    assert decoder._runner.engine is engine
    assert decoder.stats()["caches"]["weights"] == 0.5


def test_the_host_is_left_as_it_was():
    vae = small_vae().requires_grad_(True)
    before = copy.deepcopy(vae.state_dict())
    assert not labkit.Decoder(vae, "fp16")(torch.randn(1, 4, 2, 2)).requires_grad
    torch.testing.assert_close(vae.state_dict(), before, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_share_a_decoder(where):
    vae, images = small_vae().to(where), {}
    decoder, latents = labkit.Decoder(vae), torch.randn(4, 1, 4, 6, 6, device=where)

    def decode(index):
        with torch.cuda.stream(torch.cuda.Stream() if where == "cuda" else None):
            images[index] = [decoder(latents[index]) for _ in range(5)]

    latents.sum().item()  # they are ready, for every stream
    threads = [threading.Thread(target=decode, args=(index,)) for index in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for index, latent in enumerate(latents):
        assert all(
            relative_error(image, vae.decode(latent).sample) < 1e-4 for image in images[index]
        )


@pytest.mark.parametrize(
    ("latent", "cause"),
    [
        (torch.zeros(1, 16, 2, 2), "16 channels, like SD3, Flux or Wan; this VAE takes 4"),
        (torch.zeros(4, 2, 2), r"takes \[batch, 4, height, width\], not \[4, 2, 2\]"),
        (torch.zeros(0, 4, 2, 2), "empty"),
        (torch.zeros(1, 4, 0, 2), "empty"),
        (torch.zeros(1, 4, 2, 2, dtype=torch.int64), "floating-point tensor, not torch.int64"),
        ({"samples": torch.zeros(1, 4, 2, 2)}, "not dict"),
    ],
)
def test_bad_latents(latent, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.Decoder(small_vae())(latent)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"one of auto, fp32, .*, not 'half'"):
        labkit.Decoder(small_vae(), "half")
    with pytest.raises(ValueError, match="the method decode"):
        labkit.Decoder(small_vae().decoder)
