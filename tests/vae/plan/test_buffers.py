import weakref

import pytest
import torch
from helpers import clip_latent, relative_error, small_causal_vae, small_vae

import labkit
from labkit.memory.pool import Pool
from labkit.memory.sources import Tally
from labkit.ops import strips


@pytest.fixture
def in_fresh_buffers(monkeypatch):
    """Each planned buffer is a tensor of its own, so reference counts say when it is done with."""
    live = {}

    def fresh(index, shape, dtype, start):
        tensor = torch.full(shape, torch.nan, dtype=dtype)
        assert all(start + tensor.nbytes <= a or b <= start for a, b in live.values())
        live[index] = start, start + tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), live.pop, index)
        return tensor

    def carve(pool, block, specs, offsets):
        assert len(specs) > 10
        pairs = enumerate(zip(specs, offsets, strict=True))
        return (fresh(index, *spec, start) for index, (spec, start) in pairs)

    monkeypatch.setattr(Pool, "_carve", carve)


@pytest.mark.parametrize(
    "make",
    [
        small_vae,
        lambda: small_vae((8, 16, 16), layers_per_block=2),
        lambda: small_vae((8,), mid_block_add_attention=False, use_post_quant_conv=False),
        small_causal_vae,
        lambda: small_causal_vae("Wan 2.2"),
    ],
)
def test_no_buffer_is_planned_over_one_that_is_still_held(make, in_fresh_buffers):
    vae = make()
    latent = clip_latent(vae, 1, 3, 5) if "z_dim" in vae.config else torch.randn(2, 4, 3, 5)
    image = labkit.Decoder(vae)(latent)
    assert relative_error(image, vae.decode(latent).sample) < 1e-5
    moments = labkit.Encoder(vae)(image).parameters
    assert relative_error(moments, vae.encode(image).latent_dist.parameters) < 1e-5


@pytest.mark.parametrize("elements", [1, 700])
def test_strips_of_any_size_give_the_hosts_image(monkeypatch, elements):
    monkeypatch.setattr(strips, "CPU_ELEMENTS", elements)
    vae, latent = small_vae(), torch.randn(2, 4, 7, 5)
    assert relative_error(labkit.Decoder(vae)(latent), vae.decode(latent).sample) < 1e-5


@pytest.mark.parametrize("sides", [(8, 12, 16), (16, 8, 12)])
def test_twenty_decodes_of_three_sizes(sides):
    decoder, mapped = labkit.Decoder(small_vae()), Tally()
    for index in range(20):
        decoder(torch.randn(1, 4, sides[index % 3], sides[index % 3]))
    stats = decoder.stats()["pool"]
    assert stats["efficiency"] > 0.9 and stats["fragmentation"] < 0.05
    assert (stats["requests"], stats["hit_rate"]) == (20, (20 - stats["heaps_created"]) / 20)
    assert stats["heaps_created"] == (3 if sides[0] == 8 else 1) and stats["live_bytes"] == 0
    assert mapped.peak_bytes == stats["peak_reserved_bytes"]


def test_a_suites_peak_memory_counts_the_pool():
    decoder, latent = labkit.Decoder(small_vae()), torch.randn(1, 4, 32, 32)
    options = {"device": "cpu", "filler": "none", "max_time_s": 0.01}
    table = labkit.Suite("s", [{}], lambda: latent, {"v": decoder}, **options).run()
    unpooled = labkit.Suite("s", [{}], lambda: latent, {"v": decoder}, **options).run()  # warm now
    pooled_bytes = table["peak_bytes"][0] - unpooled["peak_bytes"][0]
    assert pooled_bytes == decoder.stats()["pool"]["peak_reserved_bytes"] > 0
