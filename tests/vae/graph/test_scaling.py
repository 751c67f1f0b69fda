"""Activations beyond fp16's range, either way, are stored scaled and lose nothing."""

import copy
import re

import pytest
import torch
from helpers import (
    added_bytes,
    clip_latent,
    least_bytes,
    make_seamless,
    relative_error,
    small_causal_vae,
    small_vae,
)
from torch import nn

import labkit
from labkit import devices
from labkit.suites.vae import photograph
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.families.diffusers_vae import graph_of, numbers
from labkit.vae.files.models import load_vae
from labkit.vae.graph import scaling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:labkit", "error:labkit is using")

CPU = torch.device("cpu")
LEVELS = {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True]}
VAES = {
    "SD": small_vae,
    "SD, seamless": lambda: make_seamless(small_vae()),
    "Wan 2.1": lambda: small_causal_vae(**LEVELS),
    "Wan 2.2": lambda: small_causal_vae("Wan 2.2", **LEVELS),
}
# The layers whose outputs only norms and other sums read.
INNER = r"(conv_in|conv1|conv2|to_out\.0|proj)$"
CARRYING = r"(conv_shortcut|samplers\.0\.conv|resample\.1|time_conv)$"


def magnified(vae, factor):
    """It computes the same, with all but its norms' outputs so many times as large."""
    for name, layer in vae.named_modules():
        if re.search(INNER, name):
            layer.weight.mul_(factor)
        if re.search(f"{INNER}|{CARRYING}", name) and hasattr(layer, "bias"):
            layer.bias.mul_(factor)
        if isinstance(layer, nn.GroupNorm):
            layer.eps *= factor**2
    return vae


def own(vae, method, x):
    return numbers(getattr(vae, method)(x, return_dict=False)[0])


def case(vae, method, height=3, width=3):
    is_video = "z_dim" in vae.config
    x = clip_latent(vae, 2, height, width) if is_video else torch.randn(1, 4, height, width)
    x = x.to(vae.device) if method == "decode" else vae.decode(x.to(vae.device)).sample
    return labkit.Decoder if method == "decode" else labkit.Encoder, x, own(vae, method, x)


@pytest.mark.parametrize("factor", [2.0**18, 2.0**-18])
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("family", VAES)
def test_a_magnified_vae_is_as_close_to_fp32_as_the_plain_one(family, method, factor):
    vae = VAES[family]()
    kind, x, exact = case(vae, method)
    allowed = 1.5 * relative_error(numbers(kind(vae, "fp16")(x)), exact)  # of few numbers
    coder = kind(magnified(vae, factor), "fp16")
    assert relative_error(numbers(coder(x)), exact) < allowed
    assert not coder.stats()["retries"]["overflow"]


@pytest.mark.parametrize(
    ("method", "precision"), [("decode", "auto"), ("decode", "mixed"), ("encode", "mixed")]
)
@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_an_fp16_vae_that_overflows_in_diffusers_fits_any_budget(family, method, precision):
    wide = magnified(VAES[family](), 2.0**17).half().float()
    vae, (kind, x, exact) = copy.deepcopy(wide).half(), case(wide, method, 16, 24)
    assert not own(vae, method, x[..., :4, :4].half()).isfinite().all()
    whole = kind(vae, precision)
    assert relative_error(numbers(whole(x)), exact) < 5e-3
    budget_bytes = (7 * least_bytes(vae, x, precision, kind) + whole.stats()["peak_bytes"]) // 8
    tiled = kind(vae, precision, budget_bytes)
    result, peak_bytes = added_bytes(tiled, lambda: numbers(tiled(x)))
    assert relative_error(result, exact) < 5e-3 and tiled.stats()["plan"]["tile"]
    assert peak_bytes - 2.5 * result.nbytes <= budget_bytes  # a distribution holds more
    assert not whole.stats()["retries"]["overflow"] + tiled.stats()["retries"]["overflow"]


def test_the_kernels_take_scaled_tensors(device):
    vae = small_vae().to(device)
    _, latent, exact = case(vae, "decode")
    decoder = labkit.Decoder(magnified(vae, 2.0**18), "fp16")
    assert relative_error(decoder(latent), exact) < 4e-3
    assert not decoder.stats()["retries"]["overflow"]


@pytest.mark.parametrize("direction", [DECODE, ENCODE])
@pytest.mark.parametrize("family", VAES)
def test_an_ordinary_vae_loses_no_digits(family, direction):
    found = scaling.for_fp16(graph_of(VAES[family](), direction), CPU)
    assert not (found.underflows or found.cancels)


def test_one_huge_channel_is_not_scaled_at_the_cost_of_the_others():
    vae = small_vae()
    vae.decoder.up_blocks[-1].resnets[0].conv1.weight[0] *= 5e5
    wide = vae.half().float()
    _, latent, exact = case(wide, "decode")
    with pytest.warns(RuntimeWarning, match="fp16 overflowed"):
        assert relative_error(labkit.Decoder(vae.half())(latent), exact) < 1e-3


@pytest.fixture(scope="module")
def sdxl():
    try:
        vae = load_vae("stabilityai/sdxl-vae")
    except Exception as error:
        pytest.skip(f"cannot get the published SDXL VAE: {error}")
    return vae.to(devices.resolve(None)).requires_grad_(False)


def test_the_published_sdxl_vae_runs_once_in_fp16(sdxl):
    pixels = nn.functional.interpolate(photograph.pixels(8, sdxl.device), (64, 96), mode="area")
    exact = sdxl.encode(pixels).latent_dist.mode()
    encoder, decoder = labkit.Encoder(sdxl, "fp16"), labkit.Decoder(sdxl, "fp16")
    # At a few pixels, this encoder magnifies any rounding a hundredfold, and tf32's too.
    errors = (encoder(pixels).mode() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.median() < 5e-3
    latents = photograph.hard_latents(exact)
    batch = torch.cat([*latents.values()])
    pairs = zip(latents, decoder(batch), sdxl.decode(batch).sample, strict=True)
    psnr_db = {kind: photograph.quality(image, true).psnr_db for kind, image, true in pairs}
    assert not any(each._runner.engine.graph.cancels for each in (encoder, decoder))
    assert psnr_db["photograph"] >= 66 and min(psnr_db.values()) >= 60
    assert not encoder.stats()["retries"]["overflow"] + decoder.stats()["retries"]["overflow"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 1), (torch.float32, 2)])
def test_the_published_sdxl_vae_keeps_its_error_bound_on_flat_latents(
    sdxl, dtype, bound, monkeypatch
):
    photo = sdxl.encode(photograph.pixels(8, sdxl.device)).latent_dist.mode()
    latents = [*photograph.hard_latents(photo).values(), torch.zeros_like(photo)]
    exact = [sdxl.decode(latent).sample for latent in latents]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    vae = nn.Module.to(copy.deepcopy(sdxl), dtype)
    decoder = labkit.Decoder(vae)
    for latent, true in zip(latents, exact, strict=True):
        own = relative_error(vae.decode(latent.to(dtype)).sample, true)
        assert relative_error(decoder(latent.to(dtype)), true) <= bound * own
