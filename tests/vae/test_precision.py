import copy
import functools

import pytest
import torch
from helpers import clip_latent, decoding, least_bytes, relative_error, small_causal_vae, small_vae
from torch import nn

import labkit
from labkit import devices
from labkit.ops import group_norm
from labkit.ops.conv.solvers.half_winograd import HalfWinograd
from labkit.vae import precision
from labkit.vae.families.diffusers_vae import numbers
from labkit.vae.precision import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")  # Triton's interpreter

ERRORS = {"fp32": 1e-5, "tf32": 3e-3, "bf16": 3e-2, "fp16": 4e-3, "mixed": 4e-3}


def switches():
    backends = torch.backends
    each = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    return [switch.fp32_precision for switch in each], backends.cudnn.benchmark


def overflowing(height, width, device="cpu"):
    """A latent. Scales are fixed beforehand, so none allows for it."""
    return 1e6 * torch.randn(1, 4, height, width, device=device)


@pytest.fixture
def allows_tf32(monkeypatch):
    """A GPU with PyTorch's default switch. Without one, the CPU takes its part."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setattr(precision, "convolves_in_tf32", lambda _: torch.backends.cudnn.allow_tf32)
    return torch.device("cpu")


def exactly(vae, latent):
    with devices.fp32_as(latent.device, "ieee"):
        return vae.decode(latent).sample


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


@pytest.mark.parametrize("kind", [labkit.Decoder, labkit.Encoder])
def test_mixed_does_not_round_what_its_first_convolution_reads(device, kind):
    """It takes the difference of two channels that fp16 and tf32 could not tell apart."""
    vae, is_decode = small_vae().to(device), kind is labkit.Decoder
    first = vae.post_quant_conv if is_decode else vae.encoder.conv_in
    first.weight[:, 0] *= 30
    first.weight[:, 1] = -first.weight[:, 0]
    x = torch.randn(1, first.in_channels, 4, 4, device=device)
    x[:, :2] = 10 + x[:, :2] / 30
    exact = numbers((vae.decode if is_decode else vae.encode)(x, return_dict=False)[0])
    with devices.fp32_as(device, "tf32"):
        mixed, half = (numbers(kind(vae, name)(x)) for name in ("mixed", "fp16"))
    assert relative_error(mixed, exact) < 3e-3 < 0.2 * relative_error(half, exact)
    assert not torch.equal(mixed, mixed.half().float())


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
    wide, latent = small_vae().to(device), overflowing(3, 3, device)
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
    vae = small_vae(mid_block_add_attention=False, layers_per_block=5)
    latent = overflowing(20, 60)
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


def test_fp32_runs_in_half_precision_only_while_the_switch_allows_tf32(allows_tf32):
    vae, latent = small_vae().to(allows_tf32), torch.randn(1, 4, 4, 4, device=allows_tf32)
    exact, decoder = exactly(vae, latent), labkit.Decoder(vae)
    for allowed in (True, True, True, False, False, False, True):
        torch.backends.cudnn.allow_tf32 = allowed
        image = decoder(latent)
        assert decoder.stats()["plan"]["precision"] == ("mixed" if allowed else "fp32")
        error = relative_error(image, exact)
        assert image.dtype == torch.float32 and error < 3e-3 and (error > 1e-5) == allowed
    for name in ("tf32", "fp32"):
        assert precision.resolve(name, allows_tf32, torch.float32).dtype == torch.float32


def test_the_switch_for_gpus_leaves_a_cpu_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert precision.resolve("auto", torch.device("cpu"), torch.float32) == precision.HOSTS_FP32


def test_an_fp32_vae_never_sums_in_fp16(allows_tf32, monkeypatch, request):
    matmul, seen, real = torch.backends.cuda.matmul, set(), group_norm.apply
    name = "allow_fp16_accumulation"
    request.addfinalizer(functools.partial(setattr, matmul, name, getattr(matmul, name)))
    matmul.allow_fp16_accumulation = True

    def apply(*arguments, **options):
        seen.add(matmul.allow_fp16_accumulation)
        return real(*arguments, **options)

    monkeypatch.setattr(group_norm, "apply", apply)
    labkit.Decoder(small_vae().to(allows_tf32))(torch.randn(1, 4, 2, 2))
    assert seen == {False} and matmul.allow_fp16_accumulation


@pytest.mark.filterwarnings("error:fp16 overflowed")
def test_an_fp32_vae_that_overflows_is_decoded_again_without_a_warning(allows_tf32):
    vae, latent = small_vae().to(allows_tf32), overflowing(3, 3, allows_tf32)
    decoder = labkit.Decoder(vae)
    assert relative_error(decoder(latent), exactly(vae, latent)) < 3e-3
    assert decoder.stats()["retries"]["overflow"] == 1


def faint_norm(decoder):
    block = decoder.up_blocks[-1].resnets[0]
    block.norm1.weight.mul_(1e-6), block.norm1.bias.mul_(1e-6), block.conv1.weight.mul_(1e6)


def one_faint_channel(decoder):
    block = decoder.up_blocks[-1].resnets[0]
    block.norm1.weight[0] *= 1e-7
    block.norm1.bias[0] *= 1e-7
    block.conv1.weight[:, 0] *= 1e7


def one_huge_channel(decoder):
    decoder.up_blocks[-1].resnets[0].conv1.weight[0] *= 1e7


def faint_image(decoder):
    decoder.conv_out.weight.mul_(1e-6), decoder.conv_out.bias.mul_(1e-6)


def large_mean(decoder):
    decoder.up_blocks[0].upsamplers[0].conv.bias.add_(300)


@pytest.mark.parametrize(
    "change", [faint_norm, one_faint_channel, one_huge_channel, faint_image, large_mean]
)
def test_an_fp32_vae_that_would_lose_digits_stays_in_fp32(allows_tf32, change):
    vae, latent = small_vae().to(allows_tf32), torch.randn(1, 4, 3, 3, device=allows_tf32)
    change(vae.decoder)
    decoder, exact = labkit.Decoder(vae), exactly(vae, latent)
    allowed = max(3e-3, 2 * relative_error(vae.decode(latent).sample, exact))
    for _ in range(2):
        assert relative_error(decoder(latent), exact) < allowed
    stats = decoder.stats()
    assert stats["plan"]["precision"] == "fp32" and stats["caches"]["weights"] == 0.5
    assert not stats["retries"]["overflow"]


def test_a_vae_for_faint_latents_stays_in_fp32(allows_tf32):
    vae = small_causal_vae().to(allows_tf32)
    vae.post_quant_conv.weight.mul_(1e7)
    latent = 1e-7 * clip_latent(vae, 2, 2, 2)
    assert relative_error(labkit.Decoder(vae)(latent), exactly(vae, latent)) < 5e-3


def test_fp16_by_name_warns_of_values_that_are_too_small():
    vae = small_vae()
    faint_norm(vae.decoder)
    with pytest.warns(RuntimeWarning, match="too small for fp16"):
        labkit.Decoder(vae, "fp16")(torch.randn(1, 4, 2, 2))


@pytest.mark.parametrize("way", ["accelerate", "Decoder"])
def test_a_cast_there_and_back_packs_and_plans_nothing_again(allows_tf32, way):
    vae = small_vae().to(allows_tf32, torch.float16)
    twin, latent = copy.deepcopy(vae).float(), torch.randn(1, 4, 4, 4, device=allows_tf32)
    counter = getattr(labkit, way)(vae)
    decode = counter if way == "Decoder" else lambda z: vae.decode(z).sample
    runner, engines = counter._runner if way == "Decoder" else decoding(counter), set()

    def as_a_pipeline():
        vae.to(dtype=torch.float32)
        image = decode(latent)
        engines.add(runner.engine)
        vae.to(dtype=torch.float16)
        assert relative_error(image, exactly(twin, latent)) < 3e-3

    for _ in range(4):
        as_a_pipeline()
    caches = counter.stats()["caches"]
    assert len(engines) == 1 and caches["weights"] == caches["plans"] == 0.75
    assert caches["graphs"] >= 0.5 if latent.is_cuda else caches["graphs"] is None
    for each in (vae, twin):
        each.decoder.conv_in.weight.data.neg_()
    as_a_pipeline()


@pytest.fixture
def has_fast_fp16(monkeypatch):
    """A GPU. Without one, the CPU takes its part."""
    monkeypatch.setattr(precision, "has_fast_fp16", lambda device: True)
    return devices.resolve(None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "size", "name", "retries"),
    [
        (None, 1, "fp16", 0),
        (large_mean, 1, "fp16", 0),
        (None, 1e6, "bf16", 1),
        (faint_norm, 1, "bf16", 0),
    ],
)
def test_a_bf16_vae_with_group_norms_runs_in_fp16_where_that_has_the_range(
    has_fast_fp16, change, size, name, retries
):
    vae, latent = (
        small_vae().to(has_fast_fp16),
        size * torch.randn(1, 4, 6, 6, device=has_fast_fp16),
    )
    if change:
        change(vae.decoder)
    exact = exactly(vae, latent)
    decoder, latent = labkit.Decoder(nn.Module.to(vae, torch.bfloat16)), latent.bfloat16()
    image, own = decoder(latent), relative_error(vae.decode(latent).sample, exact)
    assert image.dtype == torch.bfloat16
    assert relative_error(image, exact) < own * (1 if name == "fp16" else 1.25)
    stats = decoder.stats()
    assert (stats["plan"]["precision"], stats["retries"]["overflow"]) == (name, retries)


@pytest.mark.parametrize("name", ["fp16", "mixed"])
def test_equal_pixels_round_alike_in_the_first_levels(device, name, monkeypatch):
    """With circular padding there are no borders, so a flat latent has a flat image."""
    monkeypatch.setattr(HalfWinograd, "cost", lambda self, problem: 0)
    vae = small_vae((32, 32), mid_block_add_attention=False).to(device)
    del vae.decoder.up_blocks[-1].resnets[:]  # which come after those levels
    for layer in vae.modules():
        layer.padding_mode = "circular"
    latent = torch.randn(1, 4, 1, 1, device=device).repeat(1, 1, 4, 4)
    image = labkit.Decoder(vae, name)(latent)
    assert relative_error(image, exactly(vae, latent)) < ERRORS[name]
    assert torch.equal(image, image[..., :1, :1].expand_as(image))


@pytest.mark.gpu
@pytest.mark.parametrize("is_upcast", [False, True])
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_an_fp32_vae_is_at_most_twice_as_far_off_as_in_tf32(allows_tf32, family, method, is_upcast):
    vae = (small_vae((64, 128, 128)) if family == "SD" else small_causal_vae(width=32)).cuda()
    vae = vae.half().float() if is_upcast else vae
    x = torch.randn(1, 4, 32, 32).cuda() if family == "SD" else clip_latent(vae, 3, 16, 16)
    x = x if method == "decode" else exactly(vae, x)

    def own():
        return numbers(getattr(vae, method)(x, return_dict=False)[0])

    with devices.fp32_as(x.device, "ieee"):
        exact = own()
    coder = (labkit.Decoder if method == "decode" else labkit.Encoder)(vae)
    assert relative_error(numbers(coder(x)), exact) <= 2 * relative_error(own(), exact)
    assert coder.stats()["plan"]["precision"] == "mixed"
