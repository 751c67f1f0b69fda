import weakref

import pytest
import torch
from helpers import convolver, relative_error, small_causal_vae, small_vae

import labkit
from labkit.decode._buffers import list_pasts, plan_buffers
from labkit.decode._execute import execute
from labkit.decode._lower import lower
from labkit.decode._pack import pack
from labkit.decode._tiles import Grid, for_first_frame
from labkit.memory.sources import Tally
from labkit.ops import strips


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"widths": (8, 16, 16), "layers_per_block": 2},
        {"widths": (8,), "mid_block_add_attention": False, "use_post_quant_conv": False},
    ],
)
def test_the_plan_has_the_executors_own_lifetimes(config):
    steps, latent = pack(lower(small_vae(**config)), torch.float32), torch.randn(2, 4, 3, 5)
    image = executed_in_fresh_buffers(steps, latent)
    assert relative_error(image, execute(steps, convolver(), latent)) < 1e-5


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2"])
@pytest.mark.parametrize("side", [None, 4])
@pytest.mark.parametrize("is_first", [True, False])
def test_so_has_a_causal_vaes_in_each_kind_of_chunk(family, side, is_first):
    vae = small_causal_vae(family)
    latent = torch.randn(1 if is_first else 2, vae.config.z_dim, 2, 30)
    steps = next(iter(Grid(pack(lower(vae), torch.float32), 2, 30, side))).steps
    steps = for_first_frame(steps) if is_first else steps
    shapes = list_pasts(steps, latent.shape, latent.dtype)
    pasts = {weight: torch.zeros(past.shape) for weight, past in shapes.items()}
    assert executed_in_fresh_buffers(steps, latent, pasts).isfinite().all()
    assert all(past[1].any() for past in pasts.values())


def executed_in_fresh_buffers(steps, latent, pasts=None):
    specs, layout = plan_buffers(steps, latent.shape, latent.dtype, latent.device)
    live, peaks = {}, []

    def fresh(index):
        """Python's reference counts say when the executor is done with a tensor."""
        shape, dtype = specs[index]
        tensor, start = torch.full(shape, torch.nan, dtype=dtype), layout.offsets[index]
        assert all(start + tensor.nbytes <= a or b <= start for a, b in live.values())
        live[index] = start, start + tensor.nbytes
        peaks.append(sum(b - a for a, b in live.values()))
        weakref.finalize(tensor.untyped_storage(), live.pop, index)
        return tensor

    image = execute(steps, convolver(), latent, map(fresh, range(len(specs))), pasts)
    assert len(peaks) == len(specs) and max(peaks) == layout.peak_live_bytes and not live
    return image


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
