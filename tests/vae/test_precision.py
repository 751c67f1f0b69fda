import copy
import functools

import pytest
import torch
from helpers import least_bytes, relative_error, small_vae
from torch import nn

import labkit
from labkit import devices
from labkit.ops import group_norm
from labkit.vae.precision import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")  # Triton's interpreter

ERRORS = {"fp32": 1e-5, "tf32": 3e-3, "bf16": 3e-2, "fp16": 4e-3, "mixed": 4e-3}


def switches():
    backends = torch.backends
    each = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    return [switch.fp32_precision for switch in each], backends.cudnn.benchmark


def overflowing(**config):
    vae = small_vae(**config)
    vae.decoder.up_blocks[-1].resnets[0].conv1.weight.mul_(2e5)
    return vae


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NAMES[1:])
def test_each_precision_is_near_fp32_and_leaves_the_switches_alone(name, where):
    vae, latent = small_vae().to(where), torch.randn(2, 4, 6, 5, device=where)
    before, decoder = switches(), labkit.Decoder(vae, name)
    for _ in range(3):
        assert relative_error(decoder(latent), vae.decode(latent).sample) < ERRORS.get(name, 3e-2)
    assert switches() == before and decoder(latent).dtype == torch.float32


def test_mixed_is_closer_than_its_half_precision(device):
    vae, latent = small_vae().to(device), torch.randn(1, 4, 8, 8, device=device)
    exact = vae.decode(latent).sample
    mixed, half = (labkit.Decoder(vae, name)(latent) for name in ("mixed", "fp16"))
    assert 1e-5 < relative_error(mixed, exact) < 0.9 * relative_error(half, exact)


def test_fp32_overrides_a_switch_that_rounds_and_auto_follows_it(monkeypatch, request):
    monkeypatch.setattr(devices, "_onednn_takes", lambda dtype: True)
    conv = torch.backends.mkldnn.conv
    request.addfinalizer(functools.partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "bf16"
    seen, real = set(), group_norm.apply

    def apply(*arguments, **options):
        seen.add(conv.fp32_precision)
        return real(*arguments, **options)

    monkeypatch.setattr(group_norm, "apply", apply)
    for name, expected in (("fp32", "ieee"), ("auto", "bf16")):
        seen.clear()
        labkit.Decoder(small_vae(), name)(torch.randn(1, 4, 2, 2))
        assert seen == {expected} and conv.fp32_precision == "bf16"


def test_fp16_sums_only_where_the_device_gains_by_them(device, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_arithmetic", lambda dtype: True)  # or Winograd would win
    vae, latent = small_vae().to(device), torch.randn(1, 4, 2, 2, device=device)
    exact, plain = vae.decode(latent).sample, labkit.Decoder(vae, "fp16")(latent)
    for card in ("NVIDIA H200", "NVIDIA GeForce RTX 4090"):
        monkeypatch.setattr(devices, "name", lambda device, card=card: card)
        decoder = labkit.Decoder(vae, "fp16-accumulate")
        image, gains = decoder(latent), "GeForce" in card and devices.runs_triton(device)
        assert decoder.stats()["plan"]["precision"] == ("fp16-accumulate" if gains else "fp16")
        assert torch.equal(image, plain) != gains and relative_error(image, exact) < 0.02


@pytest.mark.parametrize("way", ["precision", "weights", "autocast", "mixed"])
def test_an_overflow_is_decoded_again_wider(device, way):
    wide = overflowing().to(device)
    latent = torch.randn(1, 4, 3, 3, device=device)
    vae = nn.Module.to(copy.deepcopy(wide), torch.float16) if way == "weights" else wide
    decoder = labkit.Decoder(vae, {"precision": "fp16", "mixed": "mixed"}.get(way, "auto"))
    with (
        pytest.warns(RuntimeWarning, match=r"fp16 overflowed, .* again in .*32 \(item 0\)"),
        torch.autocast(device.type, torch.float16, enabled=way == "autocast"),
    ):
        image = decoder(latent)
    assert relative_error(image, wide.decode(latent).sample) < 5e-3
    assert decoder.stats()["retries"]["overflow"] == 1 and decoder.stats()["fallback"] is None


def test_only_the_item_that_overflowed_is_decoded_again():
    vae, latent = small_vae(), torch.randn(3, 4, 3, 3)
    decoder = labkit.Decoder(vae, "fp16")
    before = decoder(latent)
    latent[1] *= 1e6
    with pytest.warns(RuntimeWarning, match=r"overflowed.*\(item 1\)"):
        image = decoder(latent)
    assert torch.equal(image[::2], before[::2])
    assert relative_error(image[1:2], vae.decode(latent[1:2]).sample) < 1e-3


def test_a_budget_too_small_for_fp32_retries_in_bf16(monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_arithmetic", lambda dtype: True)  # so fp16 is the smaller
    vae = overflowing(mid_block_add_attention=False, layers_per_block=5)
    latent = torch.randn(1, 4, 20, 60)
    budget_bytes = least_bytes(vae, latent, "fp16")
    assert budget_bytes < least_bytes(vae, latent, "fp32")
    with pytest.warns(RuntimeWarning, match="again in bf16"):
        image = labkit.Decoder(vae, "fp16", budget_bytes)(latent)
    assert relative_error(image, vae.decode(latent).sample) < 0.03


def test_pixels_past_the_range_of_an_fp16_image_are_clamped():
    vae = nn.Module.to(small_vae(), torch.float16)
    vae.decoder.conv_out.weight.mul_(3e5)
    with pytest.warns(RuntimeWarning, match="clamped"):
        image = labkit.Decoder(vae)(torch.randn(1, 4, 3, 3))
    assert image.isfinite().all() and image.max() == 65504


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["fp32", "fp16"])
def test_nan_in_the_input_is_named_and_stays_within_its_item(device, name, bad):
    vae, latent = small_vae().to(device), torch.randn(2, 4, 2, 2, device=device)
    latent[0, 0, 0, 0] = bad
    decoder = labkit.Decoder(vae, name)
    with pytest.warns(RuntimeWarning, match=r"input latent holds NaN .*\(item 0\)"):
        image = decoder(latent)
    assert image[0].isnan().all() and not decoder.stats()["retries"]["overflow"]
    assert relative_error(image[1:], vae.decode(latent[1:]).sample) < ERRORS[name]


@pytest.mark.parametrize("name", ["fp32", "fp16"])
def test_nan_in_the_weights_is_not_blamed_on_the_input(name):
    vae = small_vae()
    vae.decoder.conv_in.bias[0] = torch.nan
    with pytest.warns(RuntimeWarning, match=r"check the VAE's weights \(items 0, 1, .* and 2 more"):
        labkit.Decoder(vae, name)(torch.randn(10, 4, 1, 1))
