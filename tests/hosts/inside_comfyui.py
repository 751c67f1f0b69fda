"""The nodes against the stock nodes, in the ComfyUI that COMFYUI_DIR names.

Importing ComfyUI changes a process for good, so test_comfyui.py runs this file in one of its own,
through comfyui_setup.py.
"""

import contextlib
import copy
import gc
import importlib
import json
import logging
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
from comfyui_setup import randomized, sd_weights
from helpers import make_seamless, relative_error

import labkit
from labkit.bench.peak_memory import Peak
from labkit.decode import _calls, _clips, _engine
from labkit.hosts.comfyui import _lower, _nodes, gather, memory
from labkit.vae.files.latent_file import for_vae, read_latent
from labkit.vae.files.models import load_vae

ON_GPU = torch.cuda.is_available()
NODES = _nodes.NODE_CLASS_MAPPINGS
TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 16, "temporal_overlap": 4}
FAMILIES = ["SD", "Flux.1", "Flux.2", "Wan 2.1", "Wan 2.2"]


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


def call(kind, vae, latent, **options):
    (image,) = getattr(kind(), kind.FUNCTION)(vae=vae, samples={"samples": latent}, **options)
    return image


def stock(vae, latent):
    return call(nodes.VAEDecode, vae, latent)


def stats(images=None):
    return json.loads(NODES["LabkitDecodeStats"]().report(images)["result"][0])


def ours(vae, latent, *, falls_back=False, **options):
    kind = NODES["LabkitVAEDecode" + "Tiled" * ("tile_size" in options)]
    image = call(kind, vae, latent, **options)
    assert (stats()["fallback"] is not None) == falls_back, stats()["fallback"]
    return image


def assert_same(image, expected):
    assert (image.dtype, image.device) == (expected.dtype, expected.device)
    assert expected.std() > 0.05  # it is not all clamped
    assert relative_error(image, expected) < 1e-4


def kept(vae):
    return memory.runner_of(vae).engine


def test_the_inputs_and_outputs_are_the_stock_nodes():
    for name in ("VAEDecode", "VAEDecodeTiled"):
        theirs, mine = nodes.NODE_CLASS_MAPPINGS[name], NODES[f"Labkit{name}"]
        assert mine.RETURN_TYPES == theirs.RETURN_TYPES
        required, my_required = theirs.INPUT_TYPES()["required"], mine.INPUT_TYPES()["required"]
        assert list(my_required) == list(required)
        for key, (kind, *options) in required.items():
            assert my_required[key][0] == kind
            if kind == "INT":
                limits = ("default", "min", "max", "step")
                assert [my_required[key][1][k] for k in limits] == [options[0][k] for k in limits]


@pytest.mark.parametrize("family", FAMILIES)
def test_images_batches_and_clips(family):
    vae = make_vae(family)
    for items, frames in [(1, 1), (3, 1), (2, 4)]:
        latent = latent_for(vae, items, frames)
        expected = stock(vae, latent)
        assert_same(ours(vae, latent), expected)
        assert_same(ours(vae, latent, **TILES), expected)


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
def test_the_image_is_gathered_in_strips(family, monkeypatch):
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


@pytest.mark.parametrize("key", ["decoder.conv_out.bias", "decoder.conv_in.weight"])
def test_a_patch_on_a_clone_of_the_patcher_shows(key):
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


@pytest.mark.parametrize(("family", "where"), [("SD", _engine), ("Wan 2.1", _clips)])
def test_running_out_of_memory_midway(family, where, monkeypatch):
    """Fault 14."""
    vae, calls, real = make_vae(family), [], where.execute
    latent = latent_for(vae, 1, 11, 8, 8)

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == (3 if where is _clips else 1):
            raise torch.OutOfMemoryError("out of memory")
        return real(*args, **kwargs)

    monkeypatch.setattr(where, "execute", failing)
    assert_same(ours(vae, latent), stock(vae, latent))
    assert stats()["retries"]["out_of_memory"] == 1


def test_a_long_clip_takes_no_more_than_one_copy_of_its_frames():
    """Fault 14. On a GPU, the frames are on the host."""
    vae, beyond = make_vae("Wan 2.1"), {}
    for frames in (5, 50):
        latent = latent_for(vae, 1, frames, 4, 4)
        ours(vae, latent)
        memory.runner_of(vae).setting.pools(vae.device).trim()
        image, peak_bytes = Peak(vae.device).call(lambda latent=latent: ours(vae, latent))
        beyond[frames] = peak_bytes - image.nbytes * (not ON_GPU)
    assert 0 < beyond[50] <= 1.02 * beyond[5]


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


@pytest.mark.parametrize(("family", "options"), WAYS)
def test_progress_and_cancel(family, options):
    vae, seen = make_vae(family), []
    latent = latent_for(vae, 1, 9, *([16, 16] if options else [3, 3]))
    with watching(lambda value, total: seen.append(value / total)):
        expected = ours(vae, latent, **options)
    assert len(seen) > 2 and seen == sorted(seen) and seen[-1] == 1
    seen.clear()

    def cancel(value, total):
        seen.append(value / total)
        model_management.interrupt_current_processing()

    with watching(cancel), pytest.raises(model_management.InterruptProcessingException):
        ours(vae, latent, **options)
    assert len(seen) == 1 and seen[0] < 0.5
    assert torch.equal(ours(vae, latent, **options), expected)


def test_comfyui_is_asked_for_what_the_plan_takes(monkeypatch):
    vae, asked, real = make_vae(), [], model_management.load_models_gpu

    def spy(models, memory_required=0, **options):
        if models != [memory._DECLARED.get(vae.first_stage_model)]:
            assert models == [vae.patcher]
            asked.append(memory_required)
        return real(models, memory_required, **options)

    monkeypatch.setattr(model_management, "load_models_gpu", spy)
    ours(vae, torch.randn(1, 4, 2, 2))
    assert len(asked) == 1  # where there is room
    monkeypatch.setattr(memory, "_free_bytes", lambda vae: 0)
    for side in (4, 24):
        image = ours(vae, torch.randn(1, 4, side, side))
        needed = stats()["plan"]["size_bytes"] + image.nbytes
        assert needed < asked[-1] < 1.2 * needed


def test_unloading_frees_what_labkit_keeps():
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    ours(vae, latent)
    engine, weight = weakref.ref(kept(vae)), weakref.ref(kept(vae)._steps[1].weight)
    ours(vae, latent)
    assert kept(vae) is engine()
    gc.disable()  # for a GPU's memory must not wait for a collection
    try:
        model_management.unload_all_models()
        assert engine() is None and weight() is None
    finally:
        gc.enable()
    assert_same(ours(vae, latent), stock(vae, latent))


@pytest.fixture
def as_if_dynamic(monkeypatch):
    """On a GPU, with ComfyUI's defaults, it is so anyway."""
    monkeypatch.setattr(memory, "is_dynamic", lambda vae: True)


def test_under_dynamic_vram_what_is_kept_can_be_evicted(as_if_dynamic, monkeypatch):
    vae, latent = make_vae(), torch.randn(1, 4, 2, 2)
    first, engine = ours(vae, latent), weakref.ref(kept(vae))
    assert torch.equal(ours(vae, latent), first) and kept(vae) is engine()
    decoder(vae).conv_in.weight.neg_()
    assert relative_error(ours(vae, latent), first) > 0.05

    loaded = model_management.current_loaded_models
    (own,) = (each for each in loaded if each.model is vae.patcher)
    assert len(loaded) == 2
    model_management.free_memory(1e30, vae.device, keep_loaded=[own])
    assert kept(vae) is None and len(loaded) == 1

    monkeypatch.setattr(model_management, "minimum_inference_memory", lambda: 1e30)
    monkeypatch.setattr(memory, "load", lambda *_: None)
    ours(vae, latent)
    assert kept(vae) is None and len(loaded) == 1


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
    runner, model = weakref.ref(memory.runner_of(vae)), weakref.ref(vae.first_stage_model)
    del vae
    gc.collect()
    assert model() is None and runner() is None and stats(image)["calls"] == 1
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
def test_a_change_that_labkit_cannot_honour_goes_to_comfyui_with_one_notice(cause, caplog):
    vae, latent = make_vae(), torch.randn(1, 4, 3, 3)
    ours(vae, latent)
    CHANGES[cause](vae)
    with caplog.at_level(logging.WARNING):
        images = [ours(vae, latent, falls_back=True) for _ in range(2)]
    (notice,) = (line for line in caplog.messages if "labkit" in line)
    assert cause in notice and cause in stats()["fallback"] and kept(vae) is None
    assert torch.equal(images[1], stock(vae, latent))


def break_the_engine(monkeypatch):
    for module in (_engine, _clips):
        monkeypatch.setattr(module, "execute", mock.Mock(side_effect=RuntimeError("no kernel")))


OBSTACLES = {
    "needs PyTorch 2.9": lambda patch: patch.setattr(torch, "__version__", "2.8.0+cu128"),
    "RuntimeError: no kernel": break_the_engine,
    "does not run on mps": lambda patch: patch.setattr(
        _lower, "check_device", lambda device: _calls.check_device(torch.device("mps"))
    ),
}


@pytest.mark.parametrize("family", ["SD", "Wan 2.1"])
@pytest.mark.parametrize("cause", OBSTACLES)
def test_where_labkit_cannot_run_the_generation_is_not_lost(family, cause, monkeypatch, caplog):
    vae = make_vae(family)
    latent = latent_for(vae)
    OBSTACLES[cause](monkeypatch)
    with caplog.at_level(logging.WARNING):
        images = [ours(vae, latent, falls_back=True) for _ in range(2)]
    (notice,) = (line for line in caplog.messages if "labkit" in line)
    assert cause in notice and kept(vae) is None and stats()["kernels"] is None
    assert torch.equal(images[1], stock(vae, latent))


def test_another_family_goes_to_comfyui_with_the_tiles_that_were_asked_for():
    from comfy.taesd.taesd import TAESD

    vae, latent = comfy.sd.VAE(sd=randomized(TAESD())), torch.randn(1, 4, 3, 3)
    assert torch.equal(ours(vae, latent, falls_back=True), stock(vae, latent))
    assert "no lowering for comfy.taesd.taesd.TAESD" in stats()["fallback"]
    with mock.patch.object(vae, "decode_tiled", wraps=vae.decode_tiled) as tiled:
        image = ours(vae, latent, falls_back=True, **TILES | {"tile_size": 320})
    assert image.shape == (1, 24, 24, 3) and tiled.call_args.kwargs["tile_x"] == 40


def test_the_statistics_are_of_the_connected_decode_or_the_last():
    vae = make_vae()
    first, _ = (ours(vae, torch.randn(items, 4, 2, 2)) for items in (1, 2))
    assert [each["plan"]["batch"] for each in (stats(first), stats(), stats(-first))] == [1, 2, 2]
    assert stats()["time_s"] > 0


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
    assert own.stats()["fallback"] is None and (loaded.encoder is None) == ("Wan" in family)
    assert_same(image, stock(vae, latent))
