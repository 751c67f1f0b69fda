"""Real diffusers pipelines, before and after `accelerate`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from helpers import (
    clip_latent,
    decoding,
    make_seamless,
    relative_error,
    small_causal_vae,
    small_family,
    small_pipeline,
    small_vae,
    tiny_causal_vae,
    unknown_vae,
)

import labkit
from labkit.bench.peak_memory import Peak
from labkit.vae.families.offload import execution_device

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:labkit is using")


@pytest.fixture
def pipe():
    return small_pipeline()


def generate(pipe):
    generator = torch.Generator().manual_seed(0)
    images = pipe([1, 2], num_inference_steps=2, generator=generator, output_type="np").images
    return torch.from_numpy(images)


def vae_and_latent(family):
    if family.startswith("Autoencoder"):
        return small_vae(kind=family, latent_channels=4), torch.randn(2, 4, 3, 3)
    vae = small_causal_vae(family)
    return vae, clip_latent(vae, 1 if family == "Qwen-Image" else 3, 2, 2)


FAMILIES = ["AutoencoderKL", "AutoencoderKLFlux2", "Wan 2.1", "Wan 2.2", "Qwen-Image"]


def test_a_pipeline_gives_the_same_image_and_can_be_restored(pipe):
    before, attributes = generate(pipe.to(DEVICE)), set(vars(pipe.vae))
    handle = labkit.accelerate(pipe.vae)
    assert before.std() > 0.05 and 0 < relative_error(generate(pipe), before) < 1e-5
    assert (handle.stats()["calls"], handle.stats()["fallback"]) == (1, None)
    handle.remove()
    handle.remove()
    assert torch.equal(generate(pipe), before) and set(vars(pipe.vae)) == attributes
    assert handle.stats()["calls"] == 1 and decoding(handle).engine is None


def by_model(pipe):
    pipe.enable_model_cpu_offload(device=DEVICE)


def by_layer(pipe):
    if DEVICE.type != "cpu":
        return pipe.enable_sequential_cpu_offload(device=DEVICE)
    # The same, but for the index that it would give the CPU, which accelerate fails on.
    for model in (pipe.transformer, pipe.vae):
        cpu_offload(model, DEVICE)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("way", [by_model, by_layer])
def test_cpu_offload(pipe, way, is_first):
    before = generate(pipe.to(DEVICE))
    handle = labkit.accelerate(pipe.vae) if is_first else None
    way(pipe)
    handle = handle or labkit.accelerate(pipe.vae)
    for _ in range(2):
        assert 0 < relative_error(generate(pipe), before) < 1e-5
        assert handle.stats()["fallback"] is None and decoding(handle).engine is None
        assert decoding(handle)._device.type == DEVICE.type
    assert pipe.vae.decoder.conv_in.weight.device.type in ("cpu", "meta")
    handle.remove()
    assert relative_error(generate(pipe), before) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_and_way_to_call(family):
    vae, latent = vae_and_latent(family)
    expected = vae.decode(latent)
    handle = labkit.accelerate(vae)
    result, (first,) = vae.decode(z=latent), vae.decode(latent, False)
    assert type(result) is type(expected) and torch.equal(result[0], first)
    assert 0 < relative_error(result.sample, expected.sample) < 1e-4
    decoder = labkit.Decoder(vae)
    assert torch.equal(decoder(latent), first) and decoder.stats()["fallback"] is None
    cpu_offload(vae, DEVICE, offload_buffers=True)
    streamed = torch.cat(list(decoder.stream(latent)), 2 * (latent.ndim == 5))
    for image in (vae.decode(latent, return_dict=False)[0], streamed):
        assert image.device == DEVICE and relative_error(image, first) < 1e-4
    assert handle.stats()["calls"] == 3 and handle.stats()["fallback"] is None


@pytest.mark.parametrize("family", FAMILIES)
def test_sequential_offload_computes_where_its_layers_would(family):
    vae, _ = vae_and_latent(family)
    cpu_offload(vae, torch.device("meta"))  # the only other device that any machine has
    assert execution_device(vae, vae.decoder).type == "meta"


def test_the_offload_hook_fires_first_and_may_be_removed(monkeypatch):
    vae, latent, fired = small_vae(), torch.randn(1, 4, 2, 2), []
    handle = labkit.accelerate(vae)
    cpu_offload_with_hook(vae, DEVICE)
    hook = vae._hf_hook
    monkeypatch.setattr(hook, "pre_forward", lambda module: fired.append(module.to(DEVICE)))
    vae.decode(latent)
    assert fired == [vae]
    cpu_offload(vae, DEVICE)
    remove_hook_from_module(vae, recurse=True)
    vae.decode(latent)
    assert handle.stats()["fallback"] is None and decoding(handle).engine is not None


@pytest.mark.parametrize("family", ["AutoencoderKL", "Wan 2.1"])
def test_tiling_saves_memory_and_is_exact(family):
    if family == "Wan 2.1":
        vae = tiny_causal_vae()
        latent, tiles = clip_latent(vae, 2, 64, 64), (16, 16, 12, 12)
    else:
        vae, latent, tiles = (
            small_vae((16, 16, 16, 16), sample_size=64),
            torch.randn(1, 4, 48, 48),
            (),
        )
    latent[..., 24:] += 2
    whole = vae.decode(latent).sample
    handle, peaks = labkit.accelerate(vae), []
    for _ in range(2):
        vae.decode(latent[..., :1, :1])
        image, peak_bytes = Peak(vae.device).call(lambda: vae.decode(latent).sample)
        assert relative_error(image, whole) < 1e-4
        peaks.append(peak_bytes - image.nbytes)
        vae.enable_tiling(*tiles)
    assert handle.stats()["plan"]["tile"] and peaks[1] < 0.7 * peaks[0]


def test_slicing_bounds_the_batch():
    vae, latent = small_vae(), torch.randn(8, 4, 16, 16)
    handle = labkit.accelerate(vae)
    whole = vae.decode(latent).sample
    vae.enable_slicing()
    assert relative_error(vae.decode(latent).sample, whole) < 1e-5
    assert handle.stats()["plan"]["batch"] < 8


def test_changes_show_in_the_next_call():
    vae, latent = small_vae(), torch.randn(1, 4, 4, 4)
    twin = copy.deepcopy(vae)
    labkit.accelerate(vae)
    for change in (lambda v: v, make_seamless, lambda v: v.decoder.conv_in.weight.data.neg_()):
        for each in (vae, twin):
            change(each)
        assert relative_error(vae.decode(latent).sample, twin.decode(latent).sample) < 1e-4


def test_a_vae_that_moves_leaves_nothing_behind():
    vae = small_vae()
    handle = labkit.accelerate(vae)
    vae.decode(torch.randn(1, 4, 2, 2))
    weight = weakref.ref(decoding(handle).engine.graph.flattened()[1][2])
    assert vae.to("cpu") is vae and weight() is not None
    gc.disable()
    try:
        assert vae.to("meta") is vae and weight() is None
    finally:
        gc.enable()


class Negated(ModelHook):
    def post_forward(self, module, output):
        return -output


def patch_the_class(vae, monkeypatch):
    real = torch.nn.GroupNorm.forward
    monkeypatch.setattr(torch.nn.GroupNorm, "forward", lambda self, x: -real(self, x))


CHANGES = {
    "not for offloading": lambda vae, _: add_hook_to_module(vae.decoder, Negated()),
    "GroupNorm's forward has been replaced": patch_the_class,
    "diffusers hook": lambda vae, _: vae.enable_layerwise_casting(torch.bfloat16, torch.float32),
    "weights require gradients": lambda vae, _: vae.eval().requires_grad_(),
    "decode has been replaced": lambda vae, _: setattr(
        vae, "decode", lambda z, own=vae.decode: own(-z)
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_what_labkit_cannot_honour_goes_to_diffusers_with_one_notice(cause, monkeypatch):
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2)
    CHANGES[cause](vae, monkeypatch)
    expected, attached = vae.decode(latent).sample, vars(vae).get("decode")
    handle = labkit.accelerate(vae)
    with pytest.warns(UserWarning, match=cause) as notices:
        images = [vae.decode(latent).sample for _ in range(2)]
    assert len(notices) == 1 and notices[0].filename == __file__
    assert torch.equal(images[1], expected) and images[1].requires_grad == expected.requires_grad
    handle.remove()
    assert vars(vae).get("decode") is attached


def test_a_vae_without_weights_goes_to_diffusers():
    vae = small_vae().to("meta")
    labkit.accelerate(vae)
    with pytest.warns(UserWarning, match="weights are not loaded"):
        assert vae.decode(torch.empty(1, 4, 2, 2, device="meta")).sample.shape == (1, 3, 4, 4)


def test_gradients_reach_the_latent():
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(vae.decode(latent).sample.sum(), latent)
    labkit.accelerate(vae)
    with pytest.warns(UserWarning, match="requires gradients"):
        vae.decode(latent).sample.sum().backward()
    assert torch.equal(latent.grad, expected)


def test_each_family_takes_its_own_arguments_and_gives_its_own_classes():
    clip, timestep, image = torch.randn(1, 8, 2, 2, 2), torch.tensor([0.05]), torch.rand(1, 3, 8, 8)
    calls = [
        ("TAESD", lambda vae: vae.decode(x=torch.ones(1, 4, 2, 2), return_dict=False)),
        ("TAESD", lambda vae: vae.decode(torch.ones(1, 4, 2, 2), torch.Generator())),
        ("TAESD", lambda vae: vae.encode(image)),
        ("DC-AE", lambda vae: vae.encode(image)),
        ("LTX-Video", lambda vae: vae.decode(clip, None, False)),
        ("LTX-Video 0.9.5", lambda vae: vae.decode(clip, timestep, False)),
        ("LTX-2", lambda vae: vae.decode(clip, None, True)),
        ("LTX-2", lambda vae: vae.decode(clip, causal=False, return_dict=False)),
    ]
    for family, call in calls:
        expected = call(vae := small_family(family))
        handle = labkit.accelerate(vae)
        result, stats = call(vae), handle.stats()
        assert type(result) is type(expected) and relative_error(result[0], expected[0]) < 1e-5
        assert stats["calls"] + stats["encode"]["calls"] == 1


def test_an_unknown_family_gets_its_own_arguments():
    vae, latent = unknown_vae(), torch.randn(1, 3, 2, 2)
    expected = vae.decode(latent, True, False)[0]
    labkit.accelerate(vae)
    with pytest.warns(UserWarning, match="no lowering for VQModel"):
        assert torch.equal(vae.decode(latent, True, False)[0], expected)


def test_a_wrapper_around_it_is_fast_and_outlasts_it():
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2)
    expected = vae.decode(-latent).sample
    handle = labkit.accelerate(vae)
    vae.decode = lambda z, inner=vae.decode: inner(-z)
    assert 0 < relative_error(vae.decode(latent).sample, expected) < 1e-5
    handle.remove()
    assert torch.equal(vae.decode(latent).sample, expected)


def test_torch_compile_traces_the_vaes_own_decode():
    vae, latent = small_vae((16,)), torch.randn(1, 4, 2, 2)
    expected = vae.decode(latent).sample
    handle = labkit.accelerate(vae)
    compiled = torch.compile(vae.decode, backend="eager", fullgraph=True)
    assert torch.equal(compiled(latent).sample, expected) and not handle.stats()["calls"]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_decodes_with_its_own_weights(copied):
    vae, latent = small_vae(), torch.randn(1, 4, 2, 2)
    handle = labkit.accelerate(vae)
    first, twin = vae.decode(latent).sample, copied(vae)
    twin.decoder.conv_out.bias += 1
    assert relative_error(twin.decode(latent).sample, first + 1) < 1e-5
    assert torch.equal(vae.decode(latent).sample, first) and handle.stats()["calls"] == 2


def test_saving_is_as_before(tmp_path):
    vae = small_vae()
    vae.save_pretrained(tmp_path / "before")
    labkit.accelerate(vae)
    vae.save_pretrained(tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert path.read_bytes() == (tmp_path / "after" / path.name).read_bytes()


def test_options_and_bad_arguments(pipe):
    vae, latent = pipe.vae, torch.randn(1, 4, 2, 2)
    with pytest.raises(ValueError, match=r"not DiTPipeline; pass its \.vae"):
        labkit.accelerate(pipe)
    with pytest.raises(ValueError, match="precision must be one of"):
        labkit.accelerate(vae, precision="half")
    assert "decode" not in vars(vae)
    handle = labkit.accelerate(vae)
    assert labkit.accelerate(vae, precision="fp16") is handle
    assert vae.decode(latent).sample.dtype == torch.float32
    assert handle.stats()["plan"]["precision"] == "fp16"
    with pytest.raises(ValueError, match="has 16 channels"):
        vae.decode(torch.randn(1, 16, 2, 2))
