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
from labkit.memory import free
from labkit.ops import group_norm, running_norm
from labkit.vae.plan import schedule
from labkit.vae.plan.budget import Fitter
from labkit.vae.run import engine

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
    """Each call takes a random path of sweeps, spilling ones too, with random strips."""
    draw = random.Random(0)

    def plan(self, size):
        self._planner._scheduler = None
        return self._planner.named("tile", 1, size, 2**40)._replace(graph=False)

    monkeypatch.setattr(free, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(schedule.Scheduler, "_least_s", lambda *_: (0, 0))
    monkeypatch.setattr(
        schedule.Scheduler,
        "_time_s",
        lambda self, rows, launch_s, leg: (
            draw.random() ** 8 if self.sweep(leg).is_possible else 1e9
        ),
    )
    monkeypatch.setattr(schedule.Scheduler, "_arenas", lambda self: [2**30])
    monkeypatch.setattr(
        schedule.Scheduler, "_fitting_rows", lambda *_: draw.choice([1, 2, 3, 5, 16, 50])
    )
    monkeypatch.setattr(Fitter, "plan", plan)
    monkeypatch.setattr(running_norm, "MAX_PARTS", 3)


@pytest.mark.parametrize("kind", [labkit.Decoder, labkit.Encoder])
def test_every_kind_of_schedule_gives_the_same_result(kind, any_schedule, monkeypatch):
    seen, real, draw = set(), engine.run_sweeps, random.Random(0)

    def spy(planned, mode, convolver, x, arena, host, result, progress):
        seen.update((leg.into, len(leg.kept)) for leg, _, _ in planned.legs)
        legs = [(leg._replace(is_staged=draw.random() < 0.5), *rest) for leg, *rest in planned.legs]
        blocks = arena.fill_(255), host.fill_(255), result.fill_(torch.nan)
        real(planned._replace(legs=legs), mode, convolver, x, *blocks, progress)

    def check(vae, height):
        x = torch.randn(1, 4 if kind is labkit.Decoder else 3, height, 3 if height < 8 else 11)
        if kind is labkit.Decoder:
            assert_exact(kind(vae)(x), vae, x)
        else:
            expected = vae.encode(x).latent_dist.parameters
            assert (kind(vae)(x).parameters - expected).abs().max() < 1e-4

    monkeypatch.setattr(engine, "run_sweeps", spy)
    for config in CONFIGS:
        vae = small_vae(**config)
        for height in (1, 2, 3, 7) if kind is labkit.Decoder else (8, 13, 27):
            check(vae, height)
        check(make_seamless(vae), height)
    assert seen >= {(into, 1) for into in ("", "arena", "host", "over", "result")} | {("over", 2)}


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
    assert decoder._runner.engine.fitter.plan(latent.shape).large_weights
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
    monkeypatch.setattr(engine.Engine, "_is_tight", lambda self, plan: True)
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
    decoder = labkit.Decoder(small_vae((256, 256), norm_num_groups=32), "bf16")
    planner = decoder._current(torch.zeros(1, 4, 1, 1))[1].planner
    size = torch.Size((1, 4, 4096, 4096))  # its largest activation has 2³⁴ elements
    programs = planner.programs(size, planner.named("tile", 1280, size, 2**36))
    strips = [step.site.outputs[0] for steps, _ in programs for step in steps]
    assert max(strip.elements for strip in strips) < 2**30
