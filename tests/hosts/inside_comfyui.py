"""The nodes against the stock nodes, in the ComfyUI that COMFYUI_DIR names.

Importing ComfyUI changes a process for good, so test_comfyui.py runs this file in one of its own,
through comfyui_setup.py.
"""

import contextlib
import copy
import functools
import gc
import importlib
import json
import logging
import re
import weakref
from unittest import mock

import comfy.sd
import comfy.utils
import nodes
import pytest
import safetensors.torch
import torch
from comfy import model_management
from comfy.ldm.modules.diffusionmodules import model as sd_layers
from comfy.nested_tensor import NestedTensor
from comfyui_setup import HUNYUAN, LTX, hunyuan_weights, ltx_config, randomized, sd_weights
from helpers import make_seamless, relative_error
from PIL import Image

import labkit
from labkit.bench.peak_memory import Peak
from labkit.cli.app import app
from labkit.hosts.comfyui import _nodes, gather, lowering, memory, weight_check
from labkit.ops import fingerprint
from labkit.vae.calls import check_device
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.files.latent_file import for_vae, read_latent
from labkit.vae.files.models import load_vae
from labkit.vae.plan import images
from labkit.vae.plan.planner import Policy
from labkit.vae.run import clips, engine, side_stream, sweeps
from labkit.vae.run.graphs import lent

ON_GPU = torch.cuda.is_available()
NODES = _nodes.NODE_CLASS_MAPPINGS
TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 16, "temporal_overlap": 4}
FAMILIES = ["SD", "Flux.1", "Flux.2", "Wan 2.1", "Wan 2.2"]
FURTHER_FAMILIES = ["LTX 0.9.0", "LTX 0.9.5", "LTX 2, causal", "HunyuanVideo 1.5", "TAESD"]
BOTH = pytest.mark.parametrize("direction", [DECODE, ENCODE], ids=["decode", "encode"])


@pytest.fixture(autouse=True)
def _as_nodes_run(monkeypatch):
    # Or cuDNN's transposed convolutions add in any order, and no two decodes are equal to the bit.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with torch.inference_mode():
        yield
    gc.collect()  # ComfyUI fails if a model is collected while it unloads others
    model_management.unload_all_models()


@contextlib.contextmanager
def narrowed(*kinds, **widths):
    """ComfyUI builds each family at its real width, whatever the weights say."""
    with contextlib.ExitStack() as patches:
        for kind in kinds:

            def build(self, *args, _real=kind.__init__, **kwargs):
                _real(self, *args, **kwargs | widths)

            patches.enter_context(mock.patch.object(kind, "__init__", build))
        yield


def make_vae(family="SD"):
    """Through ComfyUI's own recognition of the weights."""
    if family.startswith("Wan"):
        module = "comfy.ldm.wan.vae" + "2_2" * (family == "Wan 2.2")
        kind = importlib.import_module(module).WanVAE
        widths = {"dim": 8, "dec_dim": 8, "z_dim": 48} if family == "Wan 2.2" else {"dim": 8}
        with narrowed(kind, **widths):
            weights = randomized(kind(z_dim=16, temperal_downsample=[False, True, True]))
            return comfy.sd.VAE(sd=weights)
    if family.startswith("LTX"):
        ltx = importlib.import_module("comfy.ldm.lightricks.vae.causal_video_autoencoder")
        config = ltx_config(LTX[family.removeprefix("LTX ")])
        with narrowed(ltx.Encoder, ltx.Decoder, base_channels=8):
            weights = randomized(ltx.VideoVAE(config=config))
            return comfy.sd.VAE(sd=weights, metadata={"config": json.dumps({"vae": config})})
    if family == "HunyuanVideo 1.5":
        refiner = importlib.import_module("comfy.ldm.hunyuan_video.vae_refiner")
        with narrowed(refiner.Encoder, refiner.Decoder, **HUNYUAN):
            return comfy.sd.VAE(sd=hunyuan_weights(**HUNYUAN))
    if family == "TAESD":
        return comfy.sd.VAE(sd=randomized(importlib.import_module("comfy.taesd.taesd").TAESD()))
    if family == "Flux.2":
        weights = sd_weights(32, batch_norm_latent=True)
    else:
        weights = sd_weights(16 if family == "Flux.1" else 4)
    if family == "Flux.1":
        weights = {name: weight for name, weight in weights.items() if "quant_conv" not in name}
    with narrowed(sd_layers.Encoder, sd_layers.Decoder, ch=32):
        return comfy.sd.VAE(sd=weights)


def latent_for(vae, items=1, frames=3, height=3, width=4):
    frames = [frames] * (vae.latent_dim == 3)
    return torch.randn(items, vae.latent_channels, *frames, height, width)


def input_for(vae, direction, frames=3, height=3, width=4):
    """One item, whose latent has this size."""
    if direction == DECODE:
        return latent_for(vae, 1, frames, height, width)
    scale = vae.spacial_compression_encode()
    frames = vae.upscale_ratio[0](frames) if vae.latent_dim == 3 else 1
    return torch.rand(frames, height * scale, width * scale, 3)


def call(kinds, prefix, vae, x, direction, **options):
    kind = kinds[f"{prefix}VAE{direction.method.title()}{'Tiled' * ('tile_size' in options)}"]
    source = {"samples": {"samples": x}} if direction == DECODE else {"pixels": x}
    (result,) = getattr(kind(), kind.FUNCTION)(vae=vae, **source, **options)
    assert direction == DECODE or list(result) == ["samples"]
    return result if direction == DECODE else result["samples"]


def stock(vae, x, direction=DECODE, **options):
    return call(nodes.NODE_CLASS_MAPPINGS, "", vae, x, direction, **options)


def stats(**inputs):
    return json.loads(NODES["LabkitDecodeStats"]().report(**inputs)["result"][0])


def ours(vae, x, direction=DECODE, *, falls_back=False, **options):
    result = call(NODES, "Labkit", vae, x, direction, **options)
    assert (stats()["fallback"] is not None) == falls_back, stats()["fallback"]
    return result


def assert_same(image, expected):
    assert (image.dtype, image.device) == (expected.dtype, expected.device)
    assert expected.std() > 0.05  # it is not all clamped
    assert relative_error(image, expected) < 1e-4


def kept(vae, direction=DECODE):
    return memory.runner_of(vae, direction).engine


def test_the_inputs_and_outputs_are_the_stock_nodes():
    for name in ("VAEDecode", "VAEDecodeTiled", "VAEEncode", "VAEEncodeTiled"):
        theirs, mine = nodes.NODE_CLASS_MAPPINGS[name], NODES[f"Labkit{name}"]
        assert mine.RETURN_TYPES == theirs.RETURN_TYPES
        required, my_required = theirs.INPUT_TYPES()["required"], mine.INPUT_TYPES()["required"]
        assert list(my_required) == list(required)
        for key, (kind, *options) in required.items():
            assert my_required[key][0] == kind
            if kind == "INT":
                limits = ("default", "min", "max", "step")
                assert [my_required[key][1][k] for k in limits] == [options[0][k] for k in limits]
        assert list(mine.INPUT_TYPES()["optional"]) == ["precision", "memory_budget"]
    assert list(NODES["LabkitDecodeStats"].INPUT_TYPES()["optional"]) == ["images", "latent"]


@pytest.mark.parametrize("family", FAMILIES)
def test_images_batches_and_clips(family):
    vae = make_vae(family)
    for items, frames in [(1, 1), (3, 1), (2, 4)]:
        latent = latent_for(vae, items, frames)
        expected = stock(vae, latent)
        assert_same(ours(vae, latent), expected)
        assert_same(ours(vae, latent, **TILES), expected)


@BOTH
@pytest.mark.parametrize("family", FURTHER_FAMILIES)
def test_the_further_families_whole_and_in_their_least_memory(family, direction):
    """One seed, since an LTX decoder that takes a timestep adds noise to its latent."""
    vae = make_vae(family)
    for frames, width in [(1, 3), (4, 2), (2, 24)]:
        x = input_for(vae, direction, frames, 2, width)
        runs = [stock, ours, functools.partial(ours, **TILES)]
        if width == 24:
            with pytest.raises(ValueError, match="the least is") as refusal:
                ours(vae, x, direction, memory_budget="1")
            least = re.search(r"the least is (\d+)", str(refusal.value))[1]
            runs[1:] = [functools.partial(ours, memory_budget=least)]
        results = []
        for run in runs:
            torch.manual_seed(1)
            results.append(run(vae, x, direction))
        for result in results[1:]:
            assert_same(result, results[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_encoding_crops_the_centre_and_drops_alpha_and_spare_frames(family):
    vae = make_vae(family)
    for shape in [(1, 32, 48, 3), (3, 37, 31, 4), (11, 19, 45, 3)]:
        pixels = torch.rand(shape)
        before, expected = pixels.clone(), stock(vae, pixels, ENCODE)
        for options in ({}, TILES):
            latent = ours(vae, pixels, ENCODE, **options)
            assert_same(latent, expected)
            assert latent.is_contiguous() and latent.untyped_storage().nbytes() == latent.nbytes
        assert torch.equal(pixels, before)


@pytest.mark.parametrize(("family", "setting"), [("SD", "crop_input"), ("Wan 2.1", "not_video")])
def test_encoding_follows_the_vaes_settings(family, setting):
    vae, pixels = make_vae(family), torch.rand(5, 21, 30, 3)
    usual = ours(vae, pixels, ENCODE)
    setattr(vae, setting, not getattr(vae, setting))
    latent = ours(vae, pixels, ENCODE)
    assert_same(latent, stock(vae, pixels, ENCODE))
    assert latent.shape != usual.shape or relative_error(latent, usual) > 0.05


@BOTH
def test_the_result_has_the_dtype_that_newer_comfyui_asks_for(direction):
    vae = make_vae("Flux.2")
    x = input_for(vae, direction, 1, 1, 2)
    expected = stock(vae, x, direction)
    vae.vae_output_dtype = lambda: torch.float16
    result = ours(vae, x.half(), direction)
    assert result.dtype == torch.float16 and relative_error(result, expected) < 1e-2


@pytest.mark.parametrize(
    ("family", "size", "slack"), [("Flux.2", (1, 8, 8), 1.3), ("Wan 2.1", (2, 3, 30), 1)]
)
def test_a_latent_is_the_same_in_a_small_budget(family, size, slack):
    vae = make_vae(family)
    pixels = input_for(vae, ENCODE, *size)
    pixels[:, :, 64:] /= 4  # so that a tile's statistics are not the image's
    with pytest.raises(ValueError, match="budget is too small") as refusal:
        ours(vae, pixels, ENCODE, memory_budget="1kB")
    budget = int(slack * int(re.search(r"the least is (\d+)", str(refusal.value))[1]))
    assert_same(ours(vae, pixels, ENCODE, memory_budget=budget), stock(vae, pixels, ENCODE))
    assert stats()["plan"]["size_bytes"] <= budget and (ON_GPU or stats()["plan"]["tile"])


def test_a_tiled_encode_saves_memory_and_gives_the_whole_images_latent():
    vae, pixels = make_vae(), torch.rand(1, 256, 256, 3)
    pixels[:, :, 128:] /= 4
    ours(vae, pixels, ENCODE)
    whole_bytes = stats()["plan"]["size_bytes"]
    assert_same(ours(vae, pixels, ENCODE, **TILES), stock(vae, pixels, ENCODE))
    assert ON_GPU or (stats()["plan"]["tile"] and stats()["plan"]["size_bytes"] < whole_bytes / 1.5)


def test_encoding_in_another_precision():
    vae, pixels = make_vae(), torch.rand(1, 16, 16, 3)
    latent = ours(vae, pixels, ENCODE, precision="fp16")
    assert stats()["plan"]["precision"] == "fp16" and latent.dtype == torch.float32
    assert 1e-5 < relative_error(latent, stock(vae, pixels, ENCODE)) < 1e-2


@pytest.mark.parametrize("family", ["Flux.2", "Wan 2.2"])
def test_the_wrong_pixels(family):
    vae = make_vae(family)
    for pixels, cause in [
        (torch.rand(1, 40, 15, 3), "this image is 15×40, and this VAE takes sides of at least 16$"),
        (torch.rand(1, 32, 32, 1), "this image has 1 channels; this VAE takes 3$"),
        (torch.rand(32, 32, 3), r"\[frames, height, width, colours\].* not \[32, 32, 3\]$"),
        (torch.rand(0, 32, 32, 3), r"none of them 0, not \[0, 32, 32, 3\]$"),
        (torch.zeros(1, 32, 32, 3, dtype=torch.uint8), "floating-point tensor, not torch.uint8$"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ours(vae, pixels, ENCODE)


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
@pytest.mark.parametrize("is_staged", [False, True])
def test_the_image_is_gathered_in_strips(family, is_staged, as_if_queuing, monkeypatch):
    monkeypatch.setattr(gather.args, "disable_pinned_memory", not is_staged)
    monkeypatch.setattr(gather, "_LEAST_PART_BYTES", 1000)
    vae = make_vae(family)
    latent = latent_for(vae, 2)
    for elements in (50, 500, 5000):
        monkeypatch.setattr(gather, "_STRIP_ELEMENTS", elements)
        assert_same(ours(vae, latent), stock(vae, latent))


@pytest.mark.parametrize("family", ["SD", "Flux.2", "Wan 2.1"])
def test_nothing_that_is_shared_changes(family):
    vae = make_vae(family)
    latent = latent_for(vae)
    stock(vae, latent)
    model, before = vae.first_stage_model, latent.clone()
    weights = {name: (w.data_ptr(), w.clone()) for name, w in model.state_dict().items()}
    attributes = [set(vars(module)) for module in model.modules()]
    image = ours(vae, latent, precision="fp16")
    first = image.clone()
    ours(vae, -latent, precision="fp16")
    assert torch.equal(latent, before) and torch.equal(image, first)
    assert attributes == [set(vars(module)) for module in model.modules()]
    for name, weight in model.state_dict().items():
        is_reloaded = memory.is_dynamic(vae) and weight.is_cuda  # by ComfyUI, for any decode
        assert is_reloaded or weight.data_ptr() == weights[name][0]
        assert torch.equal(weight, weights[name][1])


def test_precision_and_budget():
    vae, latent = make_vae(), torch.randn(1, 4, 16, 16)
    expected = stock(vae, latent)
    image = ours(vae, latent[:, :, :2, :2], precision="fp16")
    assert stats()["plan"]["precision"] == "fp16" and image.dtype == torch.float32
    assert 1e-5 < relative_error(image, stock(vae, latent[:, :, :2, :2])) < 1e-2
    if not ON_GPU:
        assert_same(ours(vae, latent, memory_budget=" 8 MiB"), expected)
        assert stats()["plan"]["tile"] and stats()["plan"]["size_bytes"] <= 8 * 2**20
    with pytest.raises(ValueError, match="memory_budget is a number of bytes"):
        ours(vae, latent, memory_budget="plenty")
    with pytest.raises(ValueError, match="budget is too small: the least is"):
        ours(vae, latent, memory_budget="1kB")
    assert_same(ours(vae, latent, memory_budget=""), expected)


def test_tiles_save_memory_and_leave_no_seam_or_colour_shift():
    """Faults 1 and 2."""
    vae, latent = make_vae(), torch.randn(1, 4, 48, 48)
    latent[..., 24:] += 2
    expected = stock(vae, latent)
    ours(vae, latent)
    whole_bytes = stats()["plan"]["size_bytes"]
    assert_same(ours(vae, latent, **TILES), expected)
    assert ON_GPU or (stats()["plan"]["tile"] and stats()["plan"]["size_bytes"] < whole_bytes / 1.5)


@pytest.mark.parametrize("frames", [1, 2, 6, 7])
def test_a_tiled_clip_does_not_blink(frames):
    """Faults 4 and 11."""
    vae = make_vae("Wan 2.1")
    latent = latent_for(vae, 1, frames, 4, 4)
    image = ours(vae, latent, **TILES)
    assert len(image) == 4 * frames - 3
    assert (image - stock(vae, latent)).abs().amax((1, 2, 3)).max() < 1e-4


@pytest.mark.parametrize("options", [{}, TILES])
def test_padding_and_weights_changed_after_a_call_show_in_the_next(options):
    """Fault 7."""
    vae, latent = make_vae(), torch.randn(1, 4, 4, 4)
    ours(vae, latent, **options)
    make_seamless(vae.first_stage_model)
    image = ours(vae, latent, **options)
    assert_same(image, stock(vae, latent))
    assert_same(ours(vae, latent.roll(1, 3), **options), image.roll(8, 2))
    for weight in vae.first_stage_model.decoder.conv_out.parameters():
        weight.neg_()
    edited = ours(vae, latent, **options)
    assert_same(edited, 1 - image)
    if not memory.is_dynamic(vae):  # there the stock node would undo this edit
        assert_same(edited, stock(vae, latent))


@pytest.fixture
def as_if_queuing(monkeypatch):
    """The host goes on as if the device were still at work. On a GPU it is so anyway."""
    monkeypatch.setattr(side_stream, "queues", lambda device: True)


@BOTH
@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_weights_are_hashed_beside_the_launches_and_a_change_shows_at_once(
    family, direction, as_if_queuing, monkeypatch
):
    monkeypatch.setattr(fingerprint, "_THREAD_BYTES", 2**18)  # as for the real widths
    vae, order = make_vae(family), []
    x = input_for(vae, direction, 7)
    first, built = ours(vae, x, direction), weakref.ref(kept(vae, direction))

    def launching(*args, _real=engine.execute, **kwargs):
        order.append("launch")
        return _real(*args, **kwargs)

    def starting(*args, _real=weight_check.start_fingerprint):
        order.append("start")
        finish = _real(*args)
        return lambda: order.append("finish") or finish()

    for module in (engine, clips, lent):
        monkeypatch.setattr(module, "execute", launching)
    monkeypatch.setattr(weight_check, "start_fingerprint", starting)
    assert torch.equal(ours(vae, x, direction), first) and kept(vae, direction) is built()
    assert order[:2] == ["start", "launch"] and order.count("finish") == 1

    def packed(*args, _real=engine.pack):
        assert built() is None  # or the device would hold two copies of the weights
        return _real(*args)

    monkeypatch.setattr(engine, "pack", packed)
    weights = getattr(vae.first_stage_model, direction.network).parameters()
    max(weights, key=torch.numel).data.mul_(-4)
    gc.disable()
    try:
        edited = ours(vae, x, direction)
    finally:
        gc.enable()
    assert relative_error(edited, first) > 0.01
    model_management.unload_all_models()  # or dynamic VRAM would keep its pages of the old weights
    assert_same(edited, stock(vae, x, direction))


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_a_run_on_outdated_weights_leaves_no_warning_or_retry(family, as_if_queuing, caplog):
    vae = make_vae(family)
    latent, weight = latent_for(vae), max(decoder(vae).parameters(), key=torch.numel)
    sound = weight.clone()
    weight.fill_(torch.nan)
    ours(vae, latent, precision="fp16")
    retries = stats()["retries"]
    weight.copy_(sound)
    caplog.clear()
    image = ours(vae, latent, precision="fp16")
    assert stats()["retries"] == retries and not any("NaN" in line for line in caplog.messages)
    assert relative_error(image, stock(vae, latent)) < 1e-2


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_a_call_that_ran_ahead_follows_its_options_and_mends_an_overflow(family, as_if_queuing):
    vae = make_vae(family)
    latent = latent_for(vae, 2, 7)
    for frames in (1, 7):  # a video VAE has one engine for stills, and another for clips
        part = latent[:, :, :frames] if latent.ndim == 5 else latent[:frames]
        assert_same(ours(vae, part), stock(vae, part))
    ours(vae, latent, precision="fp16")
    assert stats()["plan"]["precision"] == "fp16" and not stats()["retries"]["overflow"]
    latent[1, :, -1] *= 1e6
    assert relative_error(ours(vae, latent, precision="fp16"), stock(vae, latent)) < 2e-2
    assert stats()["retries"]["overflow"] == 1
    decoder(vae).register_forward_hook(lambda module, x, y: y)
    ours(vae, latent_for(vae), precision="fp16", falls_back=True)
    assert kept(vae) is None


@pytest.mark.parametrize("key", ["decoder.conv_out.bias", "decoder.conv_in.weight"])
def test_a_patch_on_a_clone_of_the_patcher_shows(key, as_if_queuing):
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    plain, patched = ours(vae, latent), copy.copy(vae)
    patched.patcher = vae.patcher.clone()
    assert patched.patcher.add_patches({key: (torch.full(vae.get_sd()[key].shape, 0.25),)})
    # Dynamic VRAM patches a large layer each time that it pages it in.
    image = ours(patched, latent, falls_back=memory.is_dynamic(vae) and "weight" in key)
    assert relative_error(image, plain) > 0.05
    assert_same(image, stock(patched, latent))
    assert_same(ours(vae, latent), stock(vae, latent))


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
@pytest.mark.parametrize("options", [{}, TILES])
def test_video_with_audio(family, options):
    """Fault 12."""
    vae = make_vae(family)
    parts = latent_for(vae), torch.randn(1, 8, 5)
    assert_same(ours(vae, NestedTensor(parts), **options), stock(vae, parts[0]))


def test_an_image_vae_takes_the_first_frame():
    vae, latent = make_vae(), torch.randn(2, 4, 3, 2, 2)
    assert_same(ours(vae, latent), stock(vae, latent[:, :, 0]))


@pytest.mark.parametrize(
    ("family", "shape", "cause"),
    [
        ("SD", (1, 16, 4, 4), "has 16 channels, like SD3, Flux or Wan; this VAE takes 4$"),
        ("SD", (1, 16, 3, 4, 4), "has 16 channels, like SD3, Flux or Wan; this VAE takes 4$"),
        ("SD", (0, 4, 4, 4), "is empty"),
        ("SD", (1, 4, 0, 4, 4), "is empty"),
        ("SD", (1, 4, 4), r"takes \[batch, 4, height, width\]"),
        ("Flux.2", (1, 16, 4, 4), "has 16 channels, .* this VAE takes 128$"),
        ("Wan 2.1", (1, 4, 4, 4), "has 4 channels, like SD 1.5 or SDXL; this VAE takes 16$"),
        ("Wan 2.1", (1, 16, 4, 4), r"takes \[batch, 16, frames, height, width\]"),
    ],
)
def test_the_wrong_latent(family, shape, cause):
    """Fault 13."""
    vae = make_vae(family)
    for options in ({}, TILES):
        with pytest.raises(ValueError, match=cause):
            ours(vae, torch.zeros(shape), **options)


@BOTH
@pytest.mark.parametrize(("family", "where"), [("SD", engine), ("Wan 2.1", clips)])
def test_running_out_of_memory_midway(family, where, direction, monkeypatch):
    """Fault 14."""
    vae, calls, real = make_vae(family), [], where.execute
    x = input_for(vae, direction, 11 if direction == DECODE else 7, 8, 8)

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == (3 if where is clips else 1):
            raise torch.OutOfMemoryError("out of memory")
        return real(*args, **kwargs)

    for module in (where, lent):
        monkeypatch.setattr(module, "execute", failing)
    assert_same(ours(vae, x, direction), stock(vae, x, direction))
    assert stats()["retries"]["out_of_memory"] == 1


def test_a_long_clip_takes_no_more_than_one_copy_of_its_frames():
    """Fault 14. On a GPU, the frames are on the host."""
    vae, beyond = make_vae("Wan 2.1"), {}
    for frames in (9, 50):  # from two whole chunks on, since a GPU holds two pieces
        latent = latent_for(vae, 1, frames, 4, 4)
        ours(vae, latent)
        memory.runner_of(vae, DECODE).setting.pools(vae.device).trim()
        image, peak_bytes = Peak(vae.device).call(lambda latent=latent: ours(vae, latent))
        beyond[frames] = peak_bytes - image.nbytes * (not ON_GPU)
    assert 0 < beyond[50] <= 1.02 * beyond[9]


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_a_long_clip_is_not_copied_to_be_encoded(family, monkeypatch):
    monkeypatch.setattr(Policy, "batch", lambda *_: 16)  # as for larger frames
    vae, peaks = make_vae(family), {}
    ours(vae, torch.rand(17, 32, 32, 3), ENCODE)
    # A copy has to outweigh the 32 MiB that cudaMallocAsync takes whenever a graph is captured.
    long = 16385 if ON_GPU else 49
    for frames in (17, long):
        pixels = torch.rand(frames, 34, 34, 4)
        memory.runner_of(vae, ENCODE).setting.pools(vae.device).trim()
        _, peaks[frames] = Peak(vae.device).call(lambda x=pixels: ours(vae, x, ENCODE))
    assert 0 < peaks[long] < peaks[17] + pixels.nbytes / 4


@contextlib.contextmanager
def watching(hook):
    comfy.utils.set_progress_bar_global_hook(lambda value, total, *_, **__: hook(value, total))
    try:
        with mock.patch.object(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0, create=True):
            yield
    finally:
        comfy.utils.set_progress_bar_global_hook(None)


WAYS = [("SD", {}), ("SD", {"memory_budget": "8MiB"}), ("Wan 2.1", {})]
WAYS = [way for way in WAYS if not (ON_GPU and way[1])]


@BOTH
@pytest.mark.parametrize(("family", "options"), WAYS)
def test_progress_and_cancel(family, options, direction, as_if_queuing, monkeypatch):
    monkeypatch.setattr(images, "_GRAPH_LATENT_PIXELS", 0)  # a small image's replay is one step
    vae, seen = make_vae(family), []
    x = input_for(vae, direction, 9, *([16, 16] if options else [3, 3]))
    with watching(lambda value, total: seen.append(value / total)):
        expected = ours(vae, x, direction, **options)
    assert len(seen) > 2 and seen == sorted(seen) and seen[-1] == 1
    seen.clear()

    def cancel(value, total):
        seen.append(value / total)
        model_management.interrupt_current_processing()

    with watching(cancel), pytest.raises(model_management.InterruptProcessingException):
        ours(vae, x, direction, **options)
    assert len(seen) == 1 and seen[0] < 0.5
    assert torch.equal(ours(vae, x, direction, **options), expected)


@BOTH
def test_comfyui_is_asked_for_what_the_plan_takes(direction, as_if_queuing, monkeypatch):
    vae, asked, real = make_vae(), [], model_management.load_models_gpu

    def spy(models, memory_required=0, **options):
        if not isinstance(models[0].model, memory.LabkitWeights):
            assert models == [vae.patcher]
            asked.append(memory_required)
        return real(models, memory_required, **options)

    monkeypatch.setattr(model_management, "load_models_gpu", spy)
    ours(vae, input_for(vae, direction), direction)
    assert len(asked) == 1  # where there is room
    other = ENCODE if direction == DECODE else DECODE
    ours(vae, input_for(vae, other), other)
    assert kept(vae, direction) and kept(vae, other)
    monkeypatch.setattr(memory, "_free_bytes", lambda vae: 0)
    for side in (4, 24):
        result = ours(vae, input_for(vae, direction, 1, side, side), direction)
        needed = stats()["plan"]["size_bytes"] + result.nbytes
        assert needed < asked[-1] < 1.2 * needed
    assert kept(vae, other) is None


def test_unloading_frees_what_labkit_keeps(as_if_queuing):
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    ours(vae, ours(vae, latent), ENCODE)
    engines = [weakref.ref(kept(vae, direction)) for direction in (DECODE, ENCODE)]
    weights = [weakref.ref(weight) for each in engines for weight in each().graph.flattened()[1]]
    ours(vae, ours(vae, latent), ENCODE)
    assert [kept(vae), kept(vae, ENCODE)] == [each() for each in engines]
    gc.disable()  # for a GPU's memory must not wait for a collection
    try:
        model_management.unload_all_models()
        assert all(each() is None for each in engines + weights)
    finally:
        gc.enable()
    assert_same(ours(vae, latent), stock(vae, latent))


@pytest.fixture
def as_if_dynamic(monkeypatch):
    """On a GPU, with ComfyUI's defaults, it is so anyway."""
    monkeypatch.setattr(memory, "is_dynamic", lambda vae: True)


def test_under_dynamic_vram_what_is_kept_can_be_evicted(as_if_dynamic, monkeypatch):
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    first, built = ours(vae, latent), weakref.ref(kept(vae))
    ours(vae, first, ENCODE)
    assert torch.equal(ours(vae, latent), first) and kept(vae) is built()
    decoder(vae).conv_in.weight.neg_()
    assert relative_error(ours(vae, latent), first) > 0.05

    loaded = model_management.current_loaded_models
    (own,) = (each for each in loaded if each.model is vae.patcher)
    assert len(loaded) == 2
    model_management.free_memory(1e30, vae.device, keep_loaded=[own])
    assert kept(vae) is kept(vae, ENCODE) is None and len(loaded) == 1

    monkeypatch.setattr(model_management, "minimum_inference_memory", lambda: 1e30)
    monkeypatch.setattr(memory, "load", lambda *_: None)
    ours(vae, ours(vae, latent), ENCODE)
    assert kept(vae) is kept(vae, ENCODE) is None and len(loaded) == 1


@pytest.mark.parametrize("change", ["nothing", "layer", "weight", "callback", "clone"])
def test_under_dynamic_vram_only_a_change_loads_it_again(as_if_dynamic, change):
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    ours(vae, latent)
    patcher, layer = vae.patcher, sd_layers.ops.Conv2d(32, 3, 3, padding=1)
    randomized(layer)
    if change == "layer":
        patcher.add_object_patch("decoder.conv_out", layer.to(vae.device))
    elif change == "weight":
        patcher.add_patches({"decoder.conv_out.bias": (torch.ones(3) / 4,)})
    elif change == "callback":
        patcher.add_callback("on_load_after", lambda *_: None)
    elif change == "clone":
        model_management.load_models_gpu([clone := patcher.clone()])
        assert clone in model_management.loaded_models()
    with mock.patch.object(memory, "load", wraps=memory.load) as load:
        image = ours(vae, latent)
    assert load.call_count == (change != "nothing")
    assert_same(image, stock(vae, latent))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_dropping_the_vae_frees_what_labkit_keeps(is_dynamic, request):
    if is_dynamic:
        request.getfixturevalue("as_if_dynamic")
    vae = make_vae()
    image = ours(vae, torch.randn(1, 4, 2, 2))
    ours(vae, image, ENCODE)
    held = [weakref.ref(each) for each in (vae.first_stage_model, kept(vae), kept(vae, ENCODE))]
    del vae
    gc.collect()
    assert all(each() is None for each in held) and stats(images=image)["calls"] == 1
    assert not model_management.current_loaded_models


def test_weights_that_comfyui_casts_for_each_call():
    vae, latent = make_vae(), torch.randn(1, 4, 3, 3)
    if memory.is_dynamic(vae):
        pytest.skip("under dynamic VRAM, all other tests are of this")
    stock(vae, latent)
    for layer in vae.first_stage_model.modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.to("cpu", torch.bfloat16).comfy_cast_weights = True
    assert_same(ours(vae, latent), stock(vae, latent))
    assert stats()["plan"]["precision"] == "fp32"


def patch_on_each_call(vae):
    if memory.is_dynamic(vae):  # loading would undo what follows
        return vae.patcher.add_weight_wrapper("decoder.conv_in.weight", torch.neg)
    layer = vae.first_stage_model.decoder.conv_in
    layer.comfy_cast_weights = True
    layer.weight_function = [torch.neg]


def decoder(vae):
    return vae.first_stage_model.decoder


CHANGES = {
    "forward hook": lambda vae: decoder(vae).conv_in.register_forward_hook(lambda m, x, y: -y),
    "patched on every call": patch_on_each_call,
    "attention function": lambda vae: setattr(
        decoder(vae).mid.attn_1, "optimized_attention", lambda q, k, v: v
    ),
    "process_output": lambda vae: setattr(vae, "process_output", torch.sigmoid),
    "decode has been replaced": lambda vae: setattr(
        vae, "decode", lambda z, own=vae.decode: own(-z)
    ),
    "tanh": lambda vae: setattr(decoder(vae), "tanh_out", True),
    "unknown layer gate": lambda vae: setattr(decoder(vae).mid.block_1, "gate", torch.nn.Tanh()),
    "reflect padding": lambda vae: setattr(decoder(vae).conv_in, "padding_mode", "reflect"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_that_labkit_cannot_honour_goes_to_comfyui_with_one_notice(
    cause, caplog, as_if_queuing
):
    vae, latent = make_vae(), torch.randn(1, 4, 3, 3)
    ours(vae, latent)
    CHANGES[cause](vae)
    with caplog.at_level(logging.WARNING):
        results = [ours(vae, latent, falls_back=True) for _ in range(2)]
    (notice,) = (line for line in caplog.messages if "labkit" in line)
    assert cause in notice and cause in stats()["fallback"] and kept(vae) is None
    assert torch.equal(results[1], stock(vae, latent))


def regularizer(vae):
    return vae.first_stage_model.regularization


def negated(owner, method):
    own = getattr(owner, method)
    setattr(owner, method, functools.wraps(own)(lambda x: -own(x)))


ENCODE_CHANGES = {
    "encode has been replaced": lambda vae: negated(vae, "encode"),
    "VAE's encode has been": lambda vae: negated(vae.first_stage_model, "encode"),
    "process_input": lambda vae: negated(vae, "process_input"),
    "crop has been replaced": lambda vae: negated(vae, "vae_encode_crop_pixels"),
    "format_encoded": lambda vae: setattr(vae, "format_encoded", torch.neg),
    "regularizer samples": lambda vae: setattr(regularizer(vae), "sample", True),
    "Regularizer's forward": lambda vae: setattr(
        regularizer(vae), "forward", lambda z: (z[:, 32:], 0)
    ),
    "patches or their norm": lambda vae: setattr(vae.first_stage_model, "bn_eps", 0.5),
}


@pytest.mark.parametrize("cause", ENCODE_CHANGES)
def test_a_changed_encode_goes_to_comfyui_with_one_notice(cause, caplog, as_if_queuing):
    vae, pixels = make_vae("Flux.2"), torch.rand(1, 16, 32, 3)
    ours(vae, pixels, ENCODE)
    ENCODE_CHANGES[cause](vae)
    with caplog.at_level(logging.WARNING):
        ours(vae, pixels, ENCODE, falls_back=True)
        torch.manual_seed(0)
        latent = ours(vae, pixels, ENCODE, falls_back=True)
    (notice,) = (line for line in caplog.messages if "labkit" in line)
    assert cause in notice and "own encode" in notice and kept(vae, ENCODE) is None
    torch.manual_seed(0)
    assert torch.equal(latent, stock(vae, pixels, ENCODE))


def test_weights_and_padding_changed_after_an_encode_show_in_the_next():
    vae, pixels = make_vae("Flux.2"), torch.rand(1, 32, 32, 3)
    ours(vae, pixels, ENCODE)
    make_seamless(vae.first_stage_model)
    assert_same(latent := ours(vae, pixels, ENCODE), stock(vae, pixels, ENCODE))
    vae.patcher = vae.patcher.clone()
    assert vae.patcher.add_patches({"encoder.conv_out.bias": (torch.ones(64),)})
    # Under dynamic VRAM, ComfyUI patches all but its smallest layers anew on every call.
    patched = ours(vae, pixels, ENCODE, falls_back=memory.is_dynamic(vae))
    assert_same(patched, stock(vae, pixels, ENCODE))
    assert relative_error(patched, latent) > 0.05


def break_the_engine(monkeypatch):
    for module in (engine, clips, lent, sweeps):
        monkeypatch.setattr(module, "execute", mock.Mock(side_effect=RuntimeError("no kernel")))


OBSTACLES = {
    "needs PyTorch 2.9": lambda patch: patch.setattr(torch, "__version__", "2.8.0+cu128"),
    "RuntimeError: no kernel": break_the_engine,
    "does not run on mps": lambda patch: patch.setattr(
        lowering, "check_device", lambda device: check_device(torch.device("mps"))
    ),
}


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
@pytest.mark.parametrize("cause", OBSTACLES)
def test_where_labkit_cannot_run_the_generation_is_not_lost(family, cause, monkeypatch, caplog):
    vae = make_vae(family)
    OBSTACLES[cause](monkeypatch)
    for direction in (DECODE, ENCODE):
        x = input_for(vae, direction, 2)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            results = [ours(vae, x, direction, falls_back=True) for _ in range(2)]
        (notice,) = (line for line in caplog.messages if "labkit" in line)
        assert cause in notice and kept(vae, direction) is None and stats()["kernels"] is None
        assert torch.equal(results[1], stock(vae, x, direction))


def test_another_family_goes_to_comfyui_with_the_tiles_that_were_asked_for():
    vae, latent = make_vae("TAESD"), torch.randn(1, 4, 3, 3)
    model = vae.first_stage_model
    model.__class__ = type("Other", (type(model),), {"__module__": "custom"})
    assert torch.equal(ours(vae, latent, falls_back=True), stock(vae, latent))
    assert "no lowering for custom.Other" in stats()["fallback"]
    with mock.patch.object(vae, "decode_tiled", wraps=vae.decode_tiled) as tiled:
        image = ours(vae, latent, falls_back=True, **TILES | {"tile_size": 320})
    assert image.shape == (1, 24, 24, 3) and tiled.call_args.kwargs["tile_x"] == 40
    pixels = torch.rand(1, 24, 72, 3)
    for options in ({}, TILES):
        latent = ours(vae, pixels, ENCODE, falls_back=True, **options)
        assert torch.equal(latent, stock(vae, pixels, ENCODE, **options))


def test_the_statistics_are_of_the_connected_call_or_the_last():
    vae = make_vae()
    first, _ = (ours(vae, torch.randn(items, 4, 2, 2)) for items in (1, 2))
    found = stats(images=first), stats(), stats(images=-first)
    assert [each["plan"]["batch"] for each in found] == [1, 2, 2]
    assert stats()["time_s"] > 0
    latent = ours(vae, first, ENCODE)
    assert (stats()["direction"], stats(images=first)["direction"]) == ("encode", "decode")
    ours(vae, latent)
    assert stats(latent={"samples": latent})["direction"] == "encode"


@pytest.mark.parametrize("family", FAMILIES)
def test_comfyuis_own_files_decode_without_it(family, tmp_path, monkeypatch):
    vae = make_vae(family)
    latent, weights = latent_for(vae), {name: w.cpu() for name, w in vae.get_sd().items()}
    safetensors.torch.save_file(weights, tmp_path / "vae.safetensors")
    monkeypatch.setattr(nodes.folder_paths, "get_output_directory", lambda: str(tmp_path))
    nodes.SaveLatent().save({"samples": latent}, "saved")
    loaded = load_vae(tmp_path / "vae.safetensors", config={"norm_num_groups": 32})
    own = labkit.Decoder(loaded)
    image = own(for_vae(read_latent(tmp_path / "saved_00001_.latent"), loaded))
    image = ((image + 1) / 2).clamp(0, 1).movedim(1, -1).flatten(0, -4)
    assert own.stats()["fallback"] is None and loaded.encoder is not None
    assert_same(image, stock(vae, latent))


@pytest.mark.parametrize("family", ["SD", "Flux.2", "Wan 2.1"])
def test_comfyui_loads_what_labkit_encode_writes(family, tmp_path, monkeypatch):
    vae, path = make_vae(family), tmp_path / "vae.safetensors"
    safetensors.torch.save_file({name: w.cpu() for name, w in vae.get_sd().items()}, path)
    (tmp_path / "config.json").write_text('{"norm_num_groups": 32}')
    picture = tmp_path / "picture.png"
    Image.fromarray(torch.randint(256, (37, 51, 3), dtype=torch.uint8).numpy()).save(picture)
    arguments = "encode", picture, "--vae", path, "--config", tmp_path / "config.json"
    with torch.inference_mode(False):
        app([*map(str, arguments), "-o", str(tmp_path / "picture.latent")], standalone_mode=False)
    monkeypatch.setattr(nodes.folder_paths, "get_input_directory", lambda: str(tmp_path))
    pixels, (loaded,) = (
        nodes.LoadImage().load_image(picture.name)[0],
        nodes.LoadLatent().load("picture.latent"),
    )
    assert_same(loaded["samples"], stock(vae, pixels, ENCODE))
