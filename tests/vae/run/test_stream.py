"""`Decoder.stream`, and the faults that users have reported of video decoders."""

import gc
import warnings

import pytest
import torch
from helpers import (
    added_bytes,
    clip_latent,
    in_batches_of,
    least_bytes,
    small_causal_vae,
    small_vae,
    tiny_causal_vae,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.vae.graph.ops.frames import SumTaps
from labkit.vae.plan import clips as clip_plans
from labkit.vae.plan.regions import leads
from labkit.vae.run import clips, side_stream
from labkit.vae.run.clip_source import ClipSource


class Cancelled(BaseException):
    """As ComfyUI's."""


@pytest.fixture
def vae():
    return small_causal_vae()


def worst_error(pieces, vae, latent):
    return (torch.cat(list(pieces), 2) - vae.decode(latent).sample).abs().max()


def live_bytes(decoder):
    return decoder.stats()["pool"]["live_bytes"]


@pytest.fixture(params=[False, True], ids=["in turn", "a piece ahead"])
def runs_ahead(request, monkeypatch):
    """As on a GPU, where the next piece is launched before the last is checked."""
    monkeypatch.setattr(side_stream, "queues", lambda device: request.param)
    return request.param


@pytest.fixture
def fails(monkeypatch):
    """Append (call, error): that call of the last step raises it."""
    failures, real, calls = [], SumTaps.run, []

    def run(*arguments):
        calls.append(True)
        if failures and len(calls) >= failures[0][0]:
            raise failures.pop(0)[1]
        return real(*arguments)

    monkeypatch.setattr(SumTaps, "run", run)
    return failures


def test_frames_do_not_blink_at_chunk_borders_and_come_as_they_are_ready(vae, runs_ahead):
    latent, reports = clip_latent(vae, 6, 4, 4, items=2), []
    decoder = labkit.Decoder(vae, chunk=4)
    stream = decoder.stream(latent, progress=lambda *report: reports.append(report))
    assert not reports
    first = next(stream)
    assert reports[-1] == (17 if runs_ahead else 1, 21)
    pieces = [first, *stream]
    assert [piece.shape[2] for piece in pieces] == [1, 16, 4]
    assert worst_error(pieces, vae, latent) < 1e-4
    assert reports == sorted(reports) and reports[-1] == (21, 21)
    assert decoder.stats()["calls"] == 1 and live_bytes(decoder) == 0


@pytest.mark.parametrize(("latent_frames", "frames"), [(1, 1), (2, 5), (7, 25)])
def test_clips_shorter_than_a_chunk(vae, latent_frames, frames):
    latent = clip_latent(vae, latent_frames, 2, 2)
    pieces = list(labkit.Decoder(vae, chunk=16).stream(latent))
    assert sum(piece.shape[2] for piece in pieces) == frames
    assert worst_error(pieces, vae, latent) < 1e-4


@settings(max_examples=4)
@given(
    st.sampled_from(["Wan 2.1", "Wan 2.2"]),
    st.integers(1, 2),
    st.integers(2, 4),
    st.floats(1.05, 1.5),
)
def test_a_stream_keeps_any_budget(family, items, frames, times_least):
    vae = small_causal_vae(family, num_res_blocks=0)
    latent = clip_latent(vae, frames, 2, 16, items)
    budget_bytes = times_least * least_bytes(vae, latent)
    decoder = labkit.Decoder(vae, memory_budget=budget_bytes)
    assert worst_error(decoder.stream(latent), vae, latent) < 1e-4
    sizes, peak_bytes = added_bytes(decoder, lambda: [*map(torch.numel, decoder.stream(latent))])
    assert peak_bytes <= budget_bytes + 4 * sizes[0] * 4 * decoder.stats()["plan"]["chunk"]


@pytest.mark.parametrize("chunk", [1, 3])
def test_a_cache_that_is_built_up_again_is_the_carried_one(chunk, monkeypatch):
    """Two items share one cache, over a clip that is longer than any frame can see back."""
    vae = small_causal_vae(num_res_blocks=0)
    latent = clip_latent(vae, 40, 1, 1, items=2)
    decoder = labkit.Decoder(vae, chunk=chunk)
    carried, engine = decoder(latent), decoder._runner.engine
    plan = engine.fitter.plan(latent.shape)
    plan = plan._replace(chunks=plan.chunks._replace(segment=16))

    def error():
        pieces = [piece.frames for piece in engine.pieces(ClipSource(latent), plan)]
        return (torch.cat(pieces, 2) - carried).abs().max()

    assert leads(engine.graph)[0] < 32 and error() < 1e-5
    monkeypatch.setattr(clips, "leads", lambda graph: [lead - 1 for lead in leads(graph)])
    assert error() > 1e-3


@pytest.mark.parametrize(("tiled", "longer"), [(False, 50), (True, 13)])
def test_working_memory_is_flat_in_the_clips_length(tiled, longer, monkeypatch):
    monkeypatch.setattr(clip_plans, "_SEGMENT", 4)
    vae = tiny_causal_vae()
    latents = [clip_latent(vae, frames, 2, 64) for frames in (5, longer)]
    budget_bytes = 1.3 * least_bytes(vae, latents[0]) if tiled else None
    decoder, peaks = labkit.Decoder(vae, memory_budget=budget_bytes), []
    for latent in latents:
        _, streamed = added_bytes(decoder, lambda x=latent: [*map(len, decoder.stream(x))])
        assert bool(decoder.stats()["plan"]["tile"]) == tiled
        clip, whole = added_bytes(decoder, lambda x=latent: decoder(x))
        # A stream keeps a copy of its latent, and a call holds the clip once.
        peaks.append((streamed - latent.nbytes, whole - clip.nbytes))
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize("streams", [False, True])
def test_running_out_of_memory_mid_clip_gives_the_same_frames(vae, fails, streams, runs_ahead):
    latent, decoder = clip_latent(vae, 10, 2, 3), labkit.Decoder(vae)
    fails.append((3, torch.OutOfMemoryError("CUDA")))
    assert worst_error(decoder.stream(latent) if streams else [decoder(latent)], vae, latent) < 1e-4
    stats = decoder.stats()
    assert stats["retries"]["out_of_memory"] == 1 and stats["plan"]["chunk"] == 1


@pytest.mark.parametrize("how", ["close", "drop", "raise", "fail", "out of memory"])
def test_a_cancelled_or_failed_stream_leaves_nothing_behind(vae, fails, how, runs_ahead):
    latent, decoder = clip_latent(vae, 4, 2, 2), labkit.Decoder(vae, chunk=1)

    def progress(done, total):
        if how == "raise" and done > 8:
            raise Cancelled

    stream = decoder.stream(100 * latent, progress=progress)
    next(stream)
    assert live_bytes(decoder) > 0
    if how == "close":
        stream.close()
    elif how == "raise":
        with pytest.raises(Cancelled) as kept:  # as a notebook keeps the last traceback
            list(stream)
        assert kept.tb is not None
    elif how != "drop":
        fails += [(0, KeyError())] if how == "fail" else [(0, MemoryError())] * 2
        with pytest.warns(UserWarning, match="its engine failed"):
            list(stream)
        assert not fails
    del stream
    by_host = how in ("fail", "out of memory")
    assert live_bytes(decoder) == 0 and decoder.stats()["calls"] == by_host
    assert worst_error([decoder(latent)], vae, latent) < 1e-4


def test_no_second_piece_is_made_in_a_budget_or_from_frames_still_to_be_read(vae, runs_ahead):
    latent, reports = clip_latent(vae, 3, 2, 2), []
    decoder = labkit.Decoder(vae, memory_budget="1GiB", chunk=1)
    next(decoder.stream(latent, progress=lambda *report: reports.append(report)))
    assert reports[-1] == (1, 9)
    parts = iter(torch.rand(1, 3, 13, 16, 16).split([5, 4, 4], 2))
    next(labkit.Encoder(vae, chunk=1).stream(parts, progress=lambda *done: reports.append(done)))
    assert reports[-1] == (1, None)


def test_the_collector_may_close_a_stream_while_the_pool_is_locked(vae):
    decoder = labkit.Decoder(vae)
    cycle = [decoder.stream(clip_latent(vae, 3, 2, 2))]
    cycle.append(cycle)
    next(cycle[0])
    with decoder._runner.setting.pools(torch.device("cpu"))._lock:
        del cycle
        gc.collect()
    assert live_bytes(decoder) == 0


def test_streams_and_calls_interleave_and_each_keeps_the_weights_it_began_with(vae):
    a, b = clip_latent(vae, 3, 2, 2), clip_latent(vae, 3, 2, 2)
    decoder, expected = labkit.Decoder(vae, chunk=1), vae.decode(torch.cat([a, b])).sample
    pieces = []
    for pair in zip(decoder.stream(a), decoder.stream(b), strict=True):
        pieces.append(torch.cat(pair))
        vae.decoder.conv_out.bias += 0.1
        assert worst_error([decoder(a)], vae, a) < 1e-4
    assert (torch.cat(pieces, 2) - expected).abs().max() < 1e-4


def test_the_callers_modes_hold_between_pieces(vae):
    stream = labkit.Decoder(vae, chunk=1).stream(clip_latent(vae, 3, 2, 2))
    with torch.inference_mode():
        next(stream)
        assert torch.is_inference_mode_enabled()
    with torch.autocast("cpu"):
        assert next(stream).dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    assert not next(stream).requires_grad and torch.is_grad_enabled()


def test_after_an_fp16_overflow_the_rest_is_decoded_wider(vae, runs_ahead):
    latent, decoder = clip_latent(vae, 5, 2, 2), labkit.Decoder(vae, "fp16", chunk=1)
    latent[:, :, 3] *= 1e6
    for call in (decoder.stream, lambda latent: [decoder(latent)]):
        with pytest.warns(RuntimeWarning, match="fp16 overflowed") as notices:
            assert worst_error(call(latent), vae, latent) < 0.02
        assert len(notices) == 1
    assert decoder.stats()["retries"]["overflow"] == 2 and live_bytes(decoder) == 0


def test_nan_in_a_latent_is_named_once_and_spares_earlier_frames_and_other_items(vae, runs_ahead):
    latent = clip_latent(vae, 4, 2, 2, items=2)
    expected, latent[0, 0, 2, 0, 0] = vae.decode(latent).sample, torch.nan
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        clip = torch.cat([*labkit.Decoder(vae, chunk=1).stream(latent)], 2)
    assert ["latent holds NaN" in str(notice.message) for notice in notices] == [True]
    errors = (clip - expected).abs()
    assert errors[1].max() < 1e-4 and errors[0, :, :5].max() < 1e-4 and clip[0, :, 5].isnan().all()


@pytest.mark.parametrize(("shape", "axis"), [((2, 4, 5, 8, 8), 2), ((5, 4, 8, 8), 0)])
def test_an_image_vae_streams_its_batches(shape, axis, monkeypatch, capsys):
    in_batches_of(monkeypatch, 128)
    decoder, latent = labkit.Decoder(small_vae()), torch.randn(shape)
    pieces = list(decoder.stream(latent, progress=True))
    assert [piece.shape[axis] for piece in pieces] == [2, 2, 1] and "5/5" in capsys.readouterr().err
    assert (torch.cat(pieces, axis) - decoder(latent)).abs().max() < 1e-5


def test_a_small_budget_and_a_wrong_progress_are_refused_before_the_first_frame(vae, monkeypatch):
    monkeypatch.setattr(clips, "execute", None)
    latent = clip_latent(vae, 3, 2, 2)
    with pytest.raises(
        ValueError, match=rf"least is {least_bytes(vae, latent)} bytes .* 16×16 clip"
    ):
        labkit.Decoder(vae, memory_budget=1000).stream(latent)
    with pytest.raises(ValueError, match="progress must be True or False"):
        labkit.Decoder(vae).stream(latent, progress="yes")
