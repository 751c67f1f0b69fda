"""The same pixels in any memory budget, and no more memory than that."""

import copy
import random

import pytest
import torch
from helpers import added_bytes, least_bytes, make_seamless, relative_error, small_vae
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.bench.peak_memory import Peak
from labkit.decode import _engine, _schedule
from labkit.decode._layers import layers_of
from labkit.decode._lower import lower
from labkit.decode._pack import pack
from labkit.decode._stream import spans
from labkit.memory import free
from labkit.ops import group_norm, running_norm
from labkit.vae.files.models import seeded_vae

CPU = torch.device("cpu")
CONFIGS = [
    {"widths": (16, 32)},
    {"widths": (8, 16, 32, 32)},
    {"widths": (32, 16, 16), "layers_per_block": 2, "use_post_quant_conv": False},
    {"widths": (16, 16), "mid_block_add_attention": False},
    {"widths": (24,)},
]


def decoded_with_peak(decoder, latent):
    image, peak_bytes = added_bytes(decoder, lambda: decoder(latent))
    return image, peak_bytes - image.nbytes


def assert_exact(image, vae, latent):
    assert (image - vae.decode(latent).sample).abs().max() < 1e-4


@settings(max_examples=20)
@given(
    st.sampled_from(CONFIGS),
    st.tuples(st.integers(1, 2), st.just(4), st.integers(1, 20), st.integers(1, 40)),
    st.floats(0, 1.5),
    st.sampled_from([False, False, True]),
)
def test_any_shape_in_any_budget(config, shape, doublings, seamless):
    vae, latent = small_vae(**config), torch.randn(shape)
    if seamless:
        make_seamless(vae)
    budget_bytes = int(least_bytes(vae, latent) * 2**doublings)
    decoder, original = labkit.Decoder(vae, memory_budget=budget_bytes), latent.clone()
    image, peak_bytes = decoded_with_peak(decoder, latent)
    assert_exact(image, vae, latent)
    assert peak_bytes <= decoder.stats()["peak_bytes"] <= budget_bytes
    assert torch.equal(latent, original) and image.is_contiguous()


@pytest.fixture
def any_schedule(monkeypatch):
    """Each decode takes a random path of legs, spilling ones too, with random strips."""
    draw = random.Random(0)
    real = _schedule.Scheduler._shortest

    def fitted(self, room_bytes, tile_bytes, sweep):
        return draw.random() ** 8, draw.choice([1, 1, 2, 3, 5, 50])

    def shortest(self, arena_bytes, *costs):
        self._legs = [leg for leg in self._legs if draw.random() < 0.7 or len(leg.sweeps) < 3]
        return real(self, arena_bytes, *costs)

    def plan(self, shape):
        return self.planner._strips(shape, 2**40, 1, False)._replace(graph=False)

    monkeypatch.setattr(free, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(_schedule.Scheduler, "_fitted", fitted)
    monkeypatch.setattr(_schedule.Scheduler, "_shortest", shortest)
    monkeypatch.setattr(_engine.Engine, "plan", plan)
    monkeypatch.setattr(running_norm, "MAX_PARTS", 3)


def test_every_kind_of_schedule_gives_the_same_pixels(any_schedule, monkeypatch):
    kinds, real = set(), _engine.execute_sweeps

    def spy(layers, sweeps, conv, latent, arena, image, between):
        kinds.update((sweep.into, sweep.has_middle) for sweep in sweeps)
        return real(layers, sweeps, conv, latent, arena.fill_(255), image.fill_(torch.nan), between)

    monkeypatch.setattr(_engine, "execute_sweeps", spy)
    for config in CONFIGS:
        vae = small_vae(**config)
        decoder = labkit.Decoder(vae)
        for height in (1, 2, 3, 4, 7, 9):
            latent = torch.randn(1, 4, height, 3)
            assert_exact(decoder(latent), vae, latent)
        assert_exact(labkit.Decoder(make_seamless(vae))(latent), vae, latent)
    plain = {(into, False) for into in ("", "arena", "host", "base", "image")}
    assert kinds == plain | {("base", True), ("middle", True)}


def test_strips_are_as_close_to_fp32_as_whole_frames(device, dtype, request):
    wide = small_vae().to(device)
    vae = nn.Module.to(copy.deepcopy(wide), dtype)
    # The two errors are random, so they are compared over many pixels.
    latent = torch.randn(1, 4, *((3, 3) if dtype == torch.float32 else (4, 24)), device=device)
    exact = wide.decode(latent.to(dtype).float()).sample
    whole_error = relative_error(labkit.Decoder(vae)(latent), exact)
    request.getfixturevalue("any_schedule")
    assert relative_error(labkit.Decoder(vae)(latent), exact) < max(1.2 * whole_error, 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "mixed"])
@pytest.mark.parametrize("times_least", [1, 1.7, 20])
def test_half_precision_keeps_its_budget(precision, times_least):
    vae, latent = small_vae((16, 32, 32)), torch.randn(1, 4, 14, 30)
    budget_bytes = times_least * least_bytes(vae, latent, precision)
    decoder = labkit.Decoder(vae, precision, budget_bytes)
    image, peak_bytes = decoded_with_peak(decoder, latent)
    assert peak_bytes <= decoder.stats()["peak_bytes"] <= budget_bytes
    assert relative_error(image, vae.decode(latent).sample) < 0.03


def test_64_channels_make_320_by_320_in_12_mib():
    vae, latent = small_vae((64,) * 4), torch.randn(1, 4, 40, 40)
    image, peak_bytes = decoded_with_peak(labkit.Decoder(vae, memory_budget="12MiB"), latent)
    assert_exact(image, vae, latent)
    assert peak_bytes <= 12 * 2**20  # one activation at full resolution is 25 MiB


@pytest.mark.parametrize("times_frame", [0.55, 2])
def test_winograds_larger_weights_count_against_the_budget(times_frame):
    vae, latent = small_vae((96, 96)), torch.randn(1, 4, 64, 64)
    unlimited = labkit.Decoder(vae)
    unlimited(latent)
    decoder = labkit.Decoder(
        vae, memory_budget=times_frame * unlimited.stats()["peak_bytes"] + 2**23
    )
    decoder._current(latent)  # the plain copy of the weights
    image, peak_bytes = Peak(CPU).call(lambda: decoder(latent))
    assert_exact(image, vae, latent)
    assert decoder._runner.engine.plan(latent.shape).solvers.large_weights
    assert peak_bytes - image.nbytes <= decoder.stats()["peak_bytes"]
    assert bool(decoder.stats()["plan"]["tile"]) == (times_frame < 1)


def test_the_least_grows_with_the_latent_and_not_with_the_image():
    vae = small_vae((64,) * 4)
    short, tall = (least_bytes(vae, torch.zeros(1, 4, height, 40)) for height in (40, 400))
    assert tall - short <= 2.1 * 360 * 40 * 64 * 4
    assert least_bytes(vae, torch.zeros(50, 4, 40, 40)) == short


def test_the_least_is_enough_and_less_is_refused_before_any_work(monkeypatch):
    vae, latent = small_vae((16, 16, 16)), torch.randn(1, 4, 20, 20)
    least = least_bytes(vae, latent)
    assert_exact(labkit.Decoder(vae, "auto", least)(latent), vae, latent)
    monkeypatch.setattr(group_norm, "gather", None)
    decoder = labkit.Decoder(vae, memory_budget=least - 1)
    for call in (decoder, decoder.tune):
        with pytest.raises(ValueError, match=rf"least is {least} bytes \(.* MiB\) for a 80×80"):
            call(latent)


@pytest.mark.parametrize("budget", ["lots", "2 GiBs", -1, True, float("nan"), [1]], ids=str)
def test_budgets_that_are_no_size(budget):
    with pytest.raises(ValueError, match="memory_budget is a number of bytes"):
        labkit.Decoder(small_vae(), memory_budget=budget)


def test_a_batch_is_split_to_fit_and_each_item_is_its_own_decode():
    vae, latent = small_vae(), torch.randn(7, 4, 16, 16)
    unlimited = labkit.Decoder(vae)
    singles = torch.cat([unlimited(item) for item in latent.split(1)])
    decoder = labkit.Decoder(vae, memory_budget=2 * unlimited.stats()["peak_bytes"])
    assert (decoder(latent) - singles).abs().max() < 1e-5
    assert (
        1 < decoder.stats()["plan"]["batch"] < 7 and "at a time" in decoder.stats()["plan"]["why"]
    )


def test_a_budget_replaces_the_vaes_own_tiling():
    vae, latent = small_vae(), torch.randn(1, 4, 8, 8)
    exact = vae.decode(latent).sample
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 4, 8
    assert relative_error(labkit.Decoder(vae, memory_budget="1GiB")(latent), exact) < 1e-5


@pytest.mark.parametrize("free_bytes", [3 * 2**20, 0])
def test_without_a_budget_it_takes_what_is_free(monkeypatch, free_bytes):
    vae, latent = small_vae((16, 16, 16)), torch.randn(1, 4, 24, 24)
    decoder = labkit.Decoder(vae)
    with monkeypatch.context() as short:
        short.setattr(free, "free_bytes", lambda device: free_bytes)
        assert_exact(decoder(latent), vae, latent)
    plan = decoder.stats()["plan"]
    assert plan["tile"] and plan["why"].endswith("is free")
    assert plan["size_bytes"] <= max(free_bytes, least_bytes(vae, latent))
    decoder(latent)
    assert decoder.stats()["plan"]["tile"] is None


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("can't allocate memory")],
    ids=repr,
)
def test_out_of_memory_replans_smaller_and_finishes(monkeypatch, error):
    vae, latent = small_vae((16, 16, 16)), torch.randn(2, 4, 32, 32)
    real, most_bytes = group_norm.apply, 2**19

    def apply(x, *arguments, **options):
        if x.nbytes > most_bytes:
            raise error
        return real(x, *arguments, **options)

    monkeypatch.setattr(group_norm, "apply", apply)
    decoder = labkit.Decoder(vae)
    assert_exact(decoder(latent), vae, latent)
    stats = decoder.stats()
    assert stats["retries"]["out_of_memory"] > 1 and "ran out" in stats["plan"]["why"]
    most_bytes = 0
    with pytest.warns(UserWarning, match=f"its engine failed with {type(error).__name__}"):
        assert_exact(decoder(latent), vae, latent)
    assert decoder.stats()["pool"]["live_bytes"] == 0


@pytest.mark.parametrize("times_least", [1, 50])
def test_a_gpus_tight_path_gives_the_same_pixels_and_its_block_back(monkeypatch, times_least):
    vae, latent, emptied = small_vae((16, 16, 16)), torch.randn(1, 4, 20, 20), []
    decoder = labkit.Decoder(vae, memory_budget=times_least * least_bytes(vae, latent))
    monkeypatch.setattr(_engine.Engine, "_is_tight", lambda self, plan: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    assert_exact(decoder(latent), vae, latent)
    assert emptied == [True, True]


def test_another_error_is_not_retried(monkeypatch):
    monkeypatch.setattr(group_norm, "apply", lambda *arguments, **options: 1 / 0)
    decoder = labkit.Decoder(small_vae())
    with pytest.warns(UserWarning, match="its engine failed with ZeroDivisionError"):
        decoder(torch.randn(1, 4, 2, 2))
    assert not decoder.stats()["retries"]["out_of_memory"]


def test_no_strip_of_a_huge_image_nears_two_billion_elements():
    layers = layers_of(pack(lower(seeded_vae()), torch.bfloat16))
    shape = torch.Size((1, 4, 1024, 1024))  # its largest activation has 2³⁴ elements
    schedule = _schedule.Scheduler(layers, shape, CPU, 0).fastest(2**36, 1280)
    for sweep in schedule.sweeps:
        if layers[sweep.end].attention is None:
            for layer, rows in zip(
                layers[sweep.base :], next(spans(layers, sweep, 1024)), strict=False
            ):
                assert (len(rows) + 4) * 1024 * layer.scale * layer.channels < 2**30
