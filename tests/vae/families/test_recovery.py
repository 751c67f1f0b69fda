"""The further families when a clip fails midway, when they are offloaded, and when tuned."""

import itertools

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from helpers import SHALLOW_FAMILIES, by_diffusers, relative_error, small_family

import labkit
from labkit.timing import timer
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.families.diffusers_vae import graph_of, numbers, usual_options
from labkit.vae.run import clips
from labkit.vae.sizes import input_size

KINDS = {DECODE: labkit.Decoder, ENCODE: labkit.Encoder}
BOTH = pytest.mark.parametrize("direction", KINDS, ids=["decode", "encode"])
CLIPS = pytest.mark.parametrize("family", ["LTX-2", "HunyuanVideo 1.5"])


def case(family, direction, latent_frames=1):
    """A VAE, an input, the other arguments of its call, and diffusers' result."""
    conditioned = {"timestep_conditioning": True} if family == "LTX-2" else {}
    vae = small_family(family, **SHALLOW_FAMILIES[family] | conditioned)
    graph, options = graph_of(vae, direction), usual_options(vae, direction)
    side, stretch = max(graph.scales.values()), max(graph.stretches.values())
    frames = 1 + (latent_frames - 1) * stretch if graph.links_frames else 1
    x = torch.randn(input_size(graph, 1, 2 * side, 2 * side, frames))
    return vae, x, options, by_diffusers(vae, direction, x, **options)


def fail_once(monkeypatch, chunk, error):
    execute, counter = clips.execute, itertools.count()

    def failing(*arguments, **options):
        if next(counter) == chunk:
            raise error
        execute(*arguments, **options)

    monkeypatch.setattr(clips, "execute", failing)


def joined(pieces):
    return torch.cat([*map(numbers, pieces)], 2)


@BOTH
@CLIPS
@pytest.mark.parametrize("chunk", [1, 4, 5])
def test_a_stream_goes_on_after_running_out_of_memory(family, direction, chunk, monkeypatch):
    vae, x, options, expected = case(family, direction, 22)
    fail_once(monkeypatch, chunk, torch.OutOfMemoryError("CUDA"))
    coder, reports = KINDS[direction](vae), []
    pieces = coder.stream(x, progress=lambda *report: reports.append(report), **options)
    assert relative_error(joined(pieces), expected) < 1e-5
    assert coder.stats()["retries"]["out_of_memory"] == 1
    assert reports == sorted(reports) and reports[-1] == (max(x.shape[2], expected.shape[2]),) * 2


@BOTH
@CLIPS
def test_the_host_gives_the_rest_of_a_stream_that_fails(family, direction, monkeypatch):
    vae, x, options, expected = case(family, direction, 22)
    fail_once(monkeypatch, 5, RuntimeError("no kernel"))
    with pytest.warns(UserWarning, match="no kernel"):
        pieces = list(KINDS[direction](vae).stream(x, **options))
    assert len(pieces) > 2 and relative_error(joined(pieces), expected) < 1e-5


def test_a_clip_in_parts_cannot_start_again_if_its_attention_needs_what_is_gone(monkeypatch):
    vae, x, _, _ = case("HunyuanVideo 1.5", ENCODE, 60)
    fail_once(monkeypatch, 13, torch.OutOfMemoryError("CUDA"))
    with pytest.raises(RuntimeError, match="Pass the clip as one tensor"):
        list(labkit.Encoder(vae).stream(iter(x.split(2, 2))))


@CLIPS
def test_a_late_overflow_is_mended_in_a_stream(family):
    vae, x, options, _ = case(family, DECODE, 22)
    x[:, :, 17] *= 1e6
    with pytest.warns(RuntimeWarning, match="fp16 overflowed"):
        clip = joined(labkit.Decoder(vae, "fp16").stream(x, **options))
    assert relative_error(clip, by_diffusers(vae, DECODE, x, **options)) < 0.02


@BOTH
@pytest.mark.parametrize("offload", [cpu_offload, cpu_offload_with_hook])
@pytest.mark.parametrize("family", SHALLOW_FAMILIES)
def test_an_offloaded_vae_runs_on_the_engine(family, offload, direction):
    vae, x, options, expected = case(family, direction, 2)
    offload(vae, torch.device("cpu"))
    coder = KINDS[direction](vae)
    assert relative_error(numbers(coder(x, **options)), expected) < 1e-5
    assert coder.stats()["fallback"] is None


@pytest.mark.parametrize("family", ["LTX-2", "HunyuanVideo 1.5", "DC-AE", "TAESD"])
def test_tuning_rejects_no_solver_and_changes_no_pixel(family, monkeypatch):
    for module in ("labkit.ops.conv.find", "labkit.vae.tuning"):
        monkeypatch.setattr(f"{module}._SETTINGS", timer.Settings("none", max_time_s=0.001))
    vae, x, options, expected = case(family, DECODE, 2)
    decoder = labkit.Decoder(vae)
    assert not any(decoder.tune(x, progress=False, **options)["rejected"])
    assert relative_error(decoder(x, **options), expected) < 1e-5
