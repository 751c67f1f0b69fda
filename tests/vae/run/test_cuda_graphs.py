"""What only a GPU shows: graph replay, and the real architecture at real sizes."""

import copy
import gc
import os
import sys

import pytest
import torch
from helpers import ROOT, relative_error, run, small_vae
from torch import nn

import labkit
from labkit import devices
from labkit.vae.files.models import seeded_vae
from labkit.vae.run import engine

pytestmark = pytest.mark.gpu


def test_replays_of_more_shapes_than_are_kept():
    vae = small_vae().cuda()
    decoder = labkit.Decoder(vae)
    sides = [side for side in range(1, 12) for _ in range(3)] + [11, 5, 11, 5, 1, 1, 1]
    latents = [torch.randn(2, 4, side, 7, device="cuda") for side in sides]
    images = []
    for index, latent in enumerate(latents):
        with torch.inference_mode(index % 2 == 1):
            images.append(decoder(latent))
    for image, latent in zip(images, latents, strict=True):
        assert relative_error(image, vae.decode(latent).sample) < 1e-4


@pytest.mark.parametrize("graphs", [True, False])
def test_a_shape_that_comes_back_is_replayed(graphs):
    decoder, latent = (
        labkit.Decoder(small_vae().cuda(), graphs=graphs),
        torch.randn(1, 4, 8, 8).cuda(),
    )
    first = decoder(latent)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert relative_error(decoder(latent), first) < 1e-6
    assert (torch.cuda.memory_stats()["allocation.all.allocated"] - before < 10) == graphs


@pytest.mark.parametrize("graphs", [True, False])
def test_twenty_decodes_of_three_sizes_by_the_pools_count_and_pytorchs(graphs):
    if not devices.runs_tma(torch.device("cuda", 0)):
        pytest.skip("other cards have no convolution that fills a planned buffer for nothing")
    vae = nn.Module.to(small_vae((128, 128)), "cuda", torch.bfloat16)
    decoder = labkit.Decoder(vae, graphs=graphs)
    latents = [torch.randn(1, 4, side, side).to("cuda", torch.bfloat16) for side in (64, 96, 128)]
    expected = [vae.decode(latent).sample for latent in latents]
    for index in range(20):
        assert relative_error(decoder(latents[index % 3]), expected[index % 3]) < 0.03
    assert decoder.stats()["caches"]["graphs"] == (17 / 20 if graphs else None)
    stats = decoder.stats()["pool"]
    assert stats["efficiency"] > 0.9 and stats["fragmentation"] < 0.05
    assert stats["requests"] == (3 if graphs else 20)  # graphs keep the block that they took
    assert stats["reserved_bytes"] == stats["peak_reserved_bytes"] * graphs
    before_bytes = torch.cuda.memory_allocated()
    decoder._runner.engine._drop_graphs()
    freed_bytes = before_bytes - torch.cuda.memory_allocated()
    assert freed_bytes == pytest.approx(stats["reserved_bytes"], abs=2**20)


def test_sizes_that_never_come_back_leave_no_graph_behind():
    decoder, before = labkit.Decoder(small_vae().cuda()), graph_segments()
    for side in range(20, 28):
        decoder(torch.randn(1, 4, side, side, device="cuda"))
        if side == 20:
            assert graph_segments() - before
    assert not graph_segments() - before


def graph_segments():
    torch.cuda.empty_cache()
    return {
        each["address"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])
    }


def test_a_replay_that_was_started_for_one_latent_serves_no_other():
    vae = small_vae().cuda()
    decoder = labkit.Decoder(vae)
    for items in (1, 1, 1, 1, 2, 1, 2, 2, 1):  # of this size, a batch goes one at a time
        latent = torch.randn(items, 4, 128, 128, device="cuda", dtype=torch.float64)
        with torch.inference_mode(items == 2):
            assert relative_error(decoder(latent), vae.decode(latent.float()).sample) < 1e-4


def test_an_edit_that_is_still_queued_shows_in_the_image():
    vae, latent = small_vae().cuda(), torch.randn(1, 4, 8, 8, device="cuda")
    decoder = labkit.Decoder(vae)
    for _ in range(4):
        decoder(latent)
    torch.cuda._sleep(200_000_000)
    vae.decoder.conv_out.bias.data += 1
    assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-4


def test_a_replay_follows_the_tf32_switch(monkeypatch):
    vae, latent = small_vae((64, 64)).cuda(), torch.randn(1, 4, 32, 32, device="cuda")
    decoder = labkit.Decoder(vae)
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        image = [decoder(latent) for _ in range(3)][-1]
    assert relative_error(image, vae.decode(latent).sample) < 2e-5


def test_the_vae_moves_and_the_latent_follows():
    vae, latent = small_vae().cuda(), torch.randn(1, 4, 4, 4)
    decoder = labkit.Decoder(vae)
    on_gpu = [decoder(z) for z in (latent, latent.cuda(), latent.cuda())][-1]
    vae.cpu()
    on_cpu = decoder(latent.cuda())
    assert on_gpu.is_cuda and on_cpu.is_cpu and relative_error(on_gpu, on_cpu) < 1e-4


def test_dropping_the_decoder_frees_its_memory():
    vae, latent = small_vae().cuda(), torch.randn(1, 4, 128, 128, device="cuda")
    reserved = []
    for _ in range(3):
        decoder = labkit.Decoder(vae)
        for _ in range(3):
            decoder(latent)
        del decoder
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 128, 128), (3, 65, 67), (2, 96, 128)])
def test_sd_is_as_close_to_fp32_as_diffusers_in_bf16_and_half_as_close_in_fp16(dtype, shape):
    wide = seeded_vae().cuda()
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    latent = torch.randn(shape[0], 4, *shape[1:], device="cuda", dtype=dtype)
    exact, decoder = wide.decode(latent.float()).sample, labkit.Decoder(vae)
    allowed = relative_error(vae.decode(latent).sample, exact) * (1 + (dtype == torch.float16))
    for _ in range(3):
        assert relative_error(decoder(latent), exact) <= allowed


def test_an_activation_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB on the card")
    vae = nn.Module.to(seeded_vae(), "cuda", torch.float16)
    latent = torch.randn(1, 4, 384, 384, device="cuda").half()  # 3072² × 256 channels
    image, expected = labkit.Decoder(vae)(latent), vae.decode(latent).sample
    assert relative_error(image, expected) < 0.01
    assert relative_error(image[..., -64:, :], expected[..., -64:, :]) < 0.01


def reserved_peak(decoder, latent):
    """The last of three images, and what PyTorch reserved for them beyond weights and images."""
    decoder(latent[:1, :, :8, :8])
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    images = [decoder(latent) for _ in range(3)]
    return images[-1], torch.cuda.max_memory_reserved() - before_bytes - 3 * images[0].nbytes


@pytest.mark.parametrize(("side", "budget_gib"), [(128, 0.25), (128, 0.75), (128, 3.5), (256, 1)])
def test_a_budget_bounds_the_reserved_peak(side, budget_gib):
    wide = seeded_vae().cuda()
    vae = nn.Module.to(copy.deepcopy(wide), torch.bfloat16)
    latent = torch.randn(1, 4, side, side, device="cuda", dtype=torch.bfloat16)
    exact = wide.decode(latent.float()).sample
    whole_error = relative_error(labkit.Decoder(vae)(latent), exact)
    image, peak_bytes = reserved_peak(labkit.Decoder(vae, memory_budget=budget_gib * 2**30), latent)
    assert peak_bytes <= budget_gib * 2**30
    assert relative_error(image, exact) <= 1.05 * whole_error


@pytest.mark.parametrize(("items", "dtype"), [(17, torch.bfloat16), (8, torch.float16)])
def test_each_of_a_large_batch_is_its_single_decode(items, dtype):
    decoder = labkit.Decoder(nn.Module.to(seeded_vae(), "cuda", dtype))
    latent = torch.randn(items, 4, 128, 128, device="cuda", dtype=dtype)
    images = decoder(latent)
    assert all(relative_error(images[i], decoder(latent[i, None])[0]) < 1e-3 for i in range(items))


def test_a_capture_that_fails_shows_in_the_statistics(monkeypatch):
    vae, latent = small_vae().cuda(), torch.randn(1, 4, 8, 8, device="cuda")
    real, captures = engine.execute, []

    def execute(*args, **kwargs):
        if torch.cuda.is_current_stream_capturing():
            captures.append(None)
            torch.cuda.current_stream().synchronize()  # which CUDA refuses
        return real(*args, **kwargs)

    monkeypatch.setattr(engine, "execute", execute)
    decoder, expected = labkit.Decoder(vae), vae.decode(latent).sample
    assert all(relative_error(decoder(latent), expected) < 1e-4 for _ in range(5))
    assert len(captures) == 1 and "captur" in decoder.stats()["graph_error"]
    # The rest of the program can still draw random numbers, and give memory back.
    torch.cuda.empty_cache()
    before_bytes = torch.cuda.memory_reserved()
    assert torch.randn(2**26, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before_bytes + 2**26


def test_cuda_malloc_async_replays_graphs_and_gets_their_memory_back():
    program = """if True:
        import helpers, labkit, torch
        print(torch.cuda.get_allocator_backend())
        for vae, size in [
            (helpers.small_vae((128, 128)), (1, 4, 8, 8)),
            (helpers.small_causal_vae(width=32), (1, 16, 6, 4, 4)),
        ]:
            decoder = labkit.Decoder(vae.cuda(), "fp16", chunk=1)
            latents = torch.randn(6, *size, device="cuda")
            for latent, expected in [(each, vae.decode(each)[0].cpu()) for each in latents]:
                assert helpers.relative_error(decoder(latent), expected) < 0.01
            stats = decoder.stats()
            print(stats["fallback"], stats["graph_error"], bool(stats["caches"]["graphs"]))
        del decoder
        import ctypes
        reserved_bytes, attribute = ctypes.c_uint64(1), 2  # RESERVED_MEM_CURRENT
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuDeviceGetGraphMemAttribute(0, attribute, ctypes.byref(reserved_bytes))
        print(reserved_bytes.value)
    """
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = run("-c", program, command=[sys.executable], cwd=ROOT / "tests", env=env)
    assert done.stdout == "cudaMallocAsync\n" + 2 * "None None True\n" + "0\n", done.stderr


def test_a_real_shortage_is_survived():
    vae = nn.Module.to(seeded_vae(), "cuda", torch.bfloat16)
    latent = torch.randn(1, 4, 128, 128, device="cuda", dtype=torch.bfloat16)
    decoder = labkit.Decoder(vae, graphs=False)
    whole = decoder(latent)
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved() + 2**29) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        assert relative_error(decoder(latent), whole) < 0.04
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert decoder.stats()["retries"]["out_of_memory"]
