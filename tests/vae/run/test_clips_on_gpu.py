"""The real widths on a real card: its kernels, its allocator and its graphs."""

import copy
import gc

import pytest
import torch
from helpers import clip_latent, least_bytes, relative_error
from torch import nn

import labkit
from labkit import devices
from labkit.profiles.peak_memory import peak_call
from labkit.vae.families.diffusers_vae import numbers
from labkit.vae.files.models import seeded_family
from labkit.vae.run import engine

pytestmark = pytest.mark.gpu


def vaes(family, **config):
    wide = nn.Module.to(seeded_family(family, **config), "cuda")
    return wide, nn.Module.to(copy.deepcopy(wide), torch.bfloat16)


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2"])
def test_chunks_tiles_and_streams_are_no_further_from_fp32_than_diffusers(family):
    wide, vae = vaes(family, **{"Wan 2.2": {"decoder_base_dim": 128}}.get(family, {}))
    latent = clip_latent(vae, 4, 27, 45).bfloat16()
    exact = wide.decode(latent.float()).sample
    allowed = relative_error(vae.decode(latent).sample, exact)
    for options in ({}, {"chunk": 1}, {"memory_budget": 1.3 * least_bytes(vae, latent)}):
        decoder = labkit.Decoder(vae, **options)
        clip = decoder(latent)
        assert relative_error(clip, exact) < allowed and torch.equal(clip, decoder(latent))
        assert relative_error(torch.cat([*decoder.stream(latent)], 2), exact) < allowed
    assert decoder.stats()["plan"]["tile"]


@pytest.mark.parametrize("method", ["decode", "encode"])
def test_a_full_size_clip_whose_layers_go_in_pieces(method):
    _, vae = vaes("Wan 2.1")
    x = torch.randn((1, 16, 3, 60, 104) if method == "decode" else (1, 3, 9, 480, 832)).to("cuda")
    coder = (labkit.Decoder if method == "decode" else labkit.Encoder)(vae)
    results = coder(x.bfloat16()), getattr(vae, method)(x.bfloat16(), return_dict=False)[0]
    assert relative_error(*(getattr(each, "parameters", each) for each in results)) < 0.05


@pytest.mark.parametrize("on_hopper", [True, False])
@pytest.mark.parametrize("budget_gib", [1.25, 3.5])
def test_what_pytorch_reserves_stays_within_the_budget(budget_gib, on_hopper, monkeypatch):
    """Some versions of PyTorch take three times the memory for a half-precision Conv3d."""
    if not on_hopper:
        monkeypatch.setattr(devices, "runs_tma", lambda device: False)
    _, vae = vaes("Wan 2.1")
    latent = clip_latent(vae, 3, 60, 104).bfloat16()
    decoder = labkit.Decoder(vae, memory_budget=budget_gib * 2**30)
    expected = vae.decode(latent).sample.cpu()
    torch.cuda.empty_cache()  # or the weights would pin diffusers' blocks, to be used for free
    decoder(latent[:, :, :2, :1, :1])  # packs the weights
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    clip = decoder(latent)
    assert torch.cuda.max_memory_reserved() - before_bytes - clip.nbytes <= budget_gib * 2**30
    assert relative_error(clip, expected) < 0.05


@pytest.mark.parametrize(
    ("family", "size", "budget_gib"),
    [
        ("LTX-Video", (1, 128, 6, 11, 19), 0.5),
        ("LTX-2", (1, 128, 6, 11, 19), 0.75),
        ("HunyuanVideo 1.5", (1, 32, 4, 15, 26), 0.75),
        ("Qwen-Image 2.1", (1, 64, 1, 45, 64), 0.375),
        ("DC-AE", (1, 32, 21, 32), 0.375),
    ],
)
def test_the_further_families_replayed_and_within_a_small_budget(family, size, budget_gib):
    with torch.device("cuda"):
        vae, latent = seeded_family(family), torch.randn(size).bfloat16()
    exact = vae.decode(latent.float()).sample
    allowed = relative_error(nn.Module.to(vae, torch.bfloat16).decode(latent).sample, exact)
    decoder = labkit.Decoder(vae)
    first, _, third = (decoder(latent) for _ in range(3))
    assert torch.equal(first, third) and relative_error(first, exact) <= allowed
    assert decoder.stats()["graph_error"] is None
    decoder = labkit.Decoder(vae, memory_budget=budget_gib * 2**30)
    decoder(latent)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes, image = torch.cuda.memory_reserved(), decoder(latent)
    assert torch.cuda.max_memory_reserved() - before_bytes - image.nbytes <= budget_gib * 2**30
    assert relative_error(image, exact) <= allowed


def test_a_stream_may_be_advanced_and_read_on_any_cuda_stream():
    _, vae = vaes("Wan 2.1")
    latent, decoder = clip_latent(vae, 6, 60, 104).bfloat16(), labkit.Decoder(vae, chunk=1)
    expected = [piece.cpu() for piece in decoder.stream(latent)]
    stream = decoder.stream(latent)
    for frames in expected:
        with torch.cuda.stream(torch.cuda.Stream()):
            piece = next(stream)
        with torch.cuda.stream(torch.cuda.Stream()):  # which waits for no other
            assert torch.equal(piece.cpu(), frames)
    assert next(stream, None) is None


def test_a_still_is_replayed_as_a_graph_that_sees_new_latents_and_weights():
    wide, vae = vaes("Qwen-Image")
    decoder = labkit.Decoder(vae)
    for call in range(5):
        latent = clip_latent(vae, 1, 24, 17, items=2).bfloat16()
        if call == 4:
            assert decoder.stats()["caches"]["graphs"] == 0.75
            for each in (wide, vae):
                each.decoder.norm_out.gamma.data *= -1
        exact = wide.decode(latent.float()).sample
        allowed = relative_error(vae.decode(latent).sample, exact)
        assert relative_error(decoder(latent), exact) < allowed


@pytest.mark.parametrize("kind", [labkit.Decoder, labkit.Encoder])
def test_replayed_chunks_give_the_same_frames_wherever_their_block_lies(kind):
    _, vae = vaes("Wan 2.1")
    coder, plain, others = kind(vae, chunk=1), kind(vae, chunk=1, graphs=False), []

    for call in range(5):
        size = (2, 16, 4, 9, 10) if kind is labkit.Decoder else (2, 3, 13, 72, 80)
        x = torch.randn(size, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(numbers(coder(x)), numbers(plain(x)))
        if call == 2:  # this takes the block's place, and no replay may write there
            size_bytes = coder._runner.engine.fitter.plan(x.shape).chunks.block_bytes
            others = [torch.zeros(size_bytes, dtype=torch.uint8, device="cuda") for _ in range(4)]
    assert not any(other.any() for other in others)
    assert coder.stats()["caches"]["graphs"] > 0.5 and coder.stats()["graph_error"] is None
    assert plain.stats()["caches"]["graphs"] is None


def test_streams_that_take_turns_replay_their_own_chunks():
    _, vae = vaes("Wan 2.1")
    decoder, latents = labkit.Decoder(vae, chunk=1), clip_latent(vae, 5, 9, 10, items=2).split(1)
    expected = [decoder(latent) for latent in latents]
    pieces = zip(*zip(*map(decoder.stream, latents), strict=True), strict=True)
    for clip, frames in zip(expected, pieces, strict=True):
        assert torch.equal(torch.cat(frames, 2), clip)


@pytest.mark.parametrize(
    ("family", "size"), [("LTX-2", (1, 128, 2, 8, 8)), ("HunyuanVideo 1.5", (1, 32, 2, 8, 8))]
)
def test_compiling_takes_no_more_memory_than_a_small_clip(family, size, monkeypatch):
    monkeypatch.setattr(engine, "_REHEARSED", set())
    with torch.device("cuda"):
        vae = nn.Module.to(seeded_family(family), torch.bfloat16)
        latent = torch.randn(size).bfloat16()

    def first_call_bytes():
        gc.collect()
        return peak_call(lambda: labkit.Decoder(vae)(latent), latent.device)[1]

    compiling_bytes, compiled_bytes = first_call_bytes(), first_call_bytes()
    assert engine._REHEARSED and compiling_bytes < 1.1 * compiled_bytes
