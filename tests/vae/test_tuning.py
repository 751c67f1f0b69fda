import dataclasses
import functools
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    clip_latent,
    in_batches_of,
    least_bytes,
    preferring,
    relative_error,
    small_causal_vae,
    small_vae,
)

import labkit
from labkit.ops.conv import find
from labkit.ops.conv.database import Database, default_path
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solver import CausalSolver
from labkit.timing import timer
from labkit.vae import tuning
from labkit.vae.plan import images


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(find, "_SETTINGS", timer.Settings("none", max_time_s=0.001))
    monkeypatch.setattr(tuning, "_SETTINGS", find._SETTINGS)


@pytest.fixture
def ran(monkeypatch):
    """Counts each call of a solver, by its problem and its name."""
    calls = Counter()

    def count(name, real, problem, *arguments):
        calls[problem, name] += 1
        return real(problem, *arguments)

    for solver in SOLVERS.values():
        counted = functools.partial(count, solver.name, solver.run_all)
        monkeypatch.setattr(solver, "run_all", counted)
    return calls


def planned_problems(decoder, latent):
    engine = decoder._current(latent)[1]
    shape = latent.shape if engine.identity.takes_clips else engine.sample_of(latent).shape
    return engine.planner.problems(shape, engine.fitter.plan(shape))


@pytest.mark.parametrize("name", [n for n in SOLVERS if not isinstance(SOLVERS[n], CausalSolver)])
def test_a_decode_through_each_solver(device, name, ran):
    vae = small_vae((16, 136) if "wide" in name else (16, 32)).to(device)
    latent = torch.randn(2, 4, 3, 5, device=device)
    if "triton" in name and not labkit.devices.runs_triton(device):
        pytest.skip("a Triton solver")
    if "TMA" in name and not labkit.devices.runs_tma(device):
        pytest.skip("a solver for Hopper")
    precision, tolerance = ("fp16", 5e-3) if "TMA" in name else ("fp32", 2e-5)
    image = preferring(labkit.Decoder(vae, precision), name)(latent)
    assert relative_error(image, vae.decode(latent).sample) < tolerance
    assert name in {solver for _, solver in ran}


@pytest.mark.parametrize(
    "config", [{}, {"use_post_quant_conv": False, "out_channels": 12}], ids=str
)
def test_the_listed_problems_are_those_of_a_decode(device, config, ran, monkeypatch):
    in_batches_of(monkeypatch, 12)  # so a batch of two, and one of one
    vae, latent = small_vae(**config).to(device), torch.randn(3, 4, 2, 3, device=device)
    decoder = labkit.Decoder(vae, graphs=False)
    decoder(latent)
    listed = planned_problems(decoder, latent)
    assert listed == {problem: count for (problem, _), count in ran.items()}


@pytest.mark.parametrize("family", ["Wan 2.1", "Wan 2.2"])
@pytest.mark.parametrize(("frames", "tiled"), [(1, False), (4, False), (2, True)])
def test_the_listed_problems_are_those_of_a_clip(family, frames, tiled, ran):
    vae = small_causal_vae(family)
    latent = clip_latent(vae, frames, 2, 20 if tiled else 3, items=2)
    budget_bytes = least_bytes(vae, latent) if tiled else None
    decoder = labkit.Decoder(vae, memory_budget=budget_bytes, chunk=None if tiled else 2)
    decoder(latent)
    assert bool(decoder.stats()["plan"]["tile"]) == tiled
    listed = planned_problems(decoder, latent)
    assert listed == {problem: count for (problem, _), count in ran.items()}


def test_a_tuned_chunk_serves_clips_of_any_length_and_their_streams(monkeypatch):
    def time(engine, latent, plan):
        time_s = 1e-3 if plan.chunks.length == 2 else 1.0
        return SimpleNamespace(median=time_s, interval=(time_s, time_s))

    vae = small_causal_vae(dim_mult=[1, 2], temperal_downsample=[True], num_res_blocks=0)
    monkeypatch.setattr(tuning, "_time", time)
    table = labkit.Decoder(vae).tune(clip_latent(vae, 20, 2, 3), progress=False)
    assert [plan["plan"] for plan in table.attrs["plans"]] == [f"chunk {n}" for n in (4, 1, 2, 8)]
    assert table["shape"].str.contains("causal").any() and not any(table["rejected"])
    decoder, latent = labkit.Decoder(vae), clip_latent(vae, 7, 2, 3, items=2)
    for call in (decoder, lambda latent: torch.cat([*decoder.stream(latent)], 2)):
        assert relative_error(call(latent), vae.decode(latent).sample) < 1e-5
        assert decoder.stats()["plan"]["chunk"] == 2
    chosen = labkit.Decoder(vae, chunk=3)
    chosen(latent)
    assert chosen.stats()["plan"]["chunk"] == 3


def test_a_decode_times_nothing_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(timer, "alternate", None)
    vae, latent = small_vae(), torch.randn(1, 4, 3, 3)
    assert relative_error(labkit.Decoder(vae)(latent), vae.decode(latent).sample) < 1e-5
    assert not default_path().exists()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_is_tuned_is_used_by_this_decoder_and_the_next(where, ran, capsys):
    vae, latent = small_vae().to(where), torch.randn(1, 4, 4, 4, device=where)
    decoder = labkit.Decoder(vae)
    for _ in range(3):
        decoder(latent)
    table = decoder.tune(latent, mode="find")
    passes = 2 if where == "cuda" else 1  # the first call also captures its graph
    assert f"{len(table)}/{len(table)}" in capsys.readouterr().err
    assert (table["time_s"] <= table["before_s"]).all() and not any(table["rejected"])
    tuned = {(row.shape, row.solver): passes * row.calls for row in table.itertuples()}
    for each in (decoder, labkit.Decoder(vae)):
        ran.clear()
        images = [each(latent)]
        assert {(str(problem), name): count for (problem, name), count in ran.items()} == tuned
        images += [each(latent), each(latent)]
        assert all(relative_error(image, vae.decode(latent).sample) < 1e-4 for image in images)

    again = labkit.Decoder(vae).tune(latent, progress=False)
    assert again["time_s"].isna().all() and list(again["solver"]) == list(table["solver"])
    assert not capsys.readouterr().err


def test_a_workspace_limit_overrides_an_earlier_winner(ran):
    vae, latent = small_vae((16,)), torch.randn(1, 4, 1, 1)
    database = Database(default_path())
    for problem in planned_problems(labkit.Decoder(vae), latent):
        database.record(problem, "winograd", 1.0)
    decoder = labkit.Decoder(vae)
    decoder(latent)
    assert "winograd" in {name for _, name in ran}
    table = decoder.tune(latent, workspace_limit="2 KiB", progress=False)
    ran.clear()
    decoder(latent)
    assert table["workspace_bytes"].max() <= 2048 and "winograd" not in {name for _, name in ran}


def test_tiles_are_timed_and_the_fastest_is_remembered(monkeypatch):
    monkeypatch.setattr(images, "TILES", (8, 16, 1280))
    real = tuning._time

    def favouring_16(engine, latent, plan):
        timing = real(engine, latent, plan)
        scale = 1e-3 if plan == engine.planner.candidates(latent.shape, 2**30)["tile 16"] else 1
        return dataclasses.replace(timing, samples=(scale,) * timing.n)

    monkeypatch.setattr(tuning, "_time", favouring_16)
    vae, latent = small_vae(), torch.randn(2, 4, 12, 12)
    plans = labkit.Decoder(vae).tune(latent, progress=False).attrs["plans"]
    assert [row["plan"] for row in plans] == ["batch 2", "batch 1", "tile 16", "tile 8"]
    assert [row["chosen"] for row in plans] == [False, False, True, False]

    later = labkit.Decoder(vae)
    assert relative_error(later(latent), vae.decode(latent).sample) < 1e-5
    assert later.stats()["plan"]["tile"] <= 16 and "tuning" in later.stats()["plan"]["why"]
    assert not later.tune(latent, progress=False).attrs["plans"]
    later(latent[:, :, :11])
    assert later.stats()["plan"]["tile"] is None


@pytest.mark.parametrize("pick", [min, max], ids=["least workspace wins", "most workspace wins"])
def test_tuning_within_a_budget_times_the_strips_own_convolutions(ran, monkeypatch, pick):
    """A winner's workspace leaves less for the strips, which then have other heights."""

    def race(problem, solvers, database, limit_bytes):
        winner = pick(solvers, key=lambda solver: solver.workspace_bytes(problem))
        database.record(problem, winner.name, 1.0)
        return find.Found(winner, {winner.name: 1.0})

    monkeypatch.setattr(find, "_race", race)
    vae, latent = small_vae((16, 16, 16)), torch.randn(1, 4, 24, 24)
    decoder = labkit.Decoder(vae, memory_budget=least_bytes(vae, latent) + 2**19)
    table = decoder.tune(latent, progress=False)
    ran.clear()
    assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-5
    used = Counter((str(problem), name) for problem, name in ran.elements())
    assert decoder.stats()["plan"]["tile"] and len(table) > 4
    assert all(used[row.shape, row.solver] >= row.calls for row in table.itertuples())


@pytest.mark.parametrize(
    "stored", ["tile 0", "tile", "batch -1", "tile " + "9" * 5000, "x 3"], ids=len
)
def test_a_stored_plan_that_makes_no_sense_is_passed_over(stored):
    vae, latent = small_vae(), torch.randn(1, 4, 3, 3)
    subject = labkit.Decoder(vae)._current(latent)[1].planner.subject(latent.shape)
    Database(default_path()).record(subject, stored, 1.0)
    assert relative_error(labkit.Decoder(vae)(latent), vae.decode(latent).sample) < 1e-5


@pytest.mark.parametrize(
    ("make", "shape", "key"),
    [
        (
            small_vae,
            (2, 4, 3, 3),
            '{"decode":[[1,4],[1,4],[1,32],[1,32],[1,32],[1,32],[1,32],[1,32],[1,32],[1,32],[1,32],[1,32],[2,32],[2,16],[2,16],[2,16],[2,16],[2,3]],'
            '"precision":"fp32","shape":[2,4,3,3],"budget_bytes":null}',
        ),
        (
            small_causal_vae,
            (2, 16, 1, 3, 3),
            '{"decode":[16,16,16,16,16,16,16,16,16,16,8,16,16,16,16,8,8,8,8,8,4,4,4,4,4,8],'
            '"precision":"fp32","shape":[2,16,3,3],"budget_bytes":null}',
        ),
        (
            small_causal_vae,
            (1, 16, 9, 3, 3),
            '{"decode":[16,16,16,16,16,16,16,16,16,16,32,8,16,16,16,16,32,8,8,8,8,8,4,4,4,4,4,16],'
            '"precision":"fp32","shape":[3,3],"budget_bytes":null}',
        ),
    ],
)
def test_a_plan_that_the_release_stored_is_still_used(make, shape, key):
    winner = "chunk 2" if shape[2] == 9 else "batch 1"
    Database(default_path()).record(SimpleNamespace(device=torch.device("cpu"), key=key), winner, 1)
    decoder = labkit.Decoder(make())
    decoder(torch.randn(shape))
    assert decoder.stats()["plan"]["why"] == "tuning found it the fastest"


def test_a_damaged_database_stops_neither_decoding_nor_tuning():
    Path(os.environ["LABKIT_SOLVERS"]).write_text("damaged " * 100)
    vae, latent = small_vae((16,)), torch.randn(1, 4, 2, 2)
    decoder = labkit.Decoder(vae)
    with pytest.warns(UserWarning, match="cannot read its solver database"):
        assert relative_error(decoder(latent), vae.decode(latent).sample) < 1e-5
    with pytest.warns(UserWarning, match="cannot write to its solver database"):
        assert decoder.tune(latent, progress=False)["time_s"].notna().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "fast"}, "hybrid, find, not 'fast'"),
        ({"workspace_limit": "a lot"}, "number of bytes"),
        ({"workspace_limit": -1}, "number of bytes"),
        ({"workspace_limit": 0}, "the least is"),
        ({"progress": "no"}, "True or False"),
        ({"latent": torch.zeros(1, 16, 2, 2)}, "16 channels"),
        ({"latent": (1, 4, 2, 2)}, "not tuple"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_timed(options, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.Decoder(small_vae()).tune(**{"latent": torch.zeros(1, 4, 2, 2), **options})
    assert not default_path().exists()


def test_a_vae_that_falls_back_cannot_be_tuned():
    vae = small_vae()
    vae.decoder.conv_in.padding_mode = "reflect"
    with pytest.raises(ValueError, match="nothing to tune, since a convolution has reflect"):
        labkit.Decoder(vae).tune(torch.zeros(1, 4, 2, 2))


@pytest.mark.parametrize(
    ("typed", "size_bytes"),
    [("64MiB", 2**26), (" 1.5 gb ", 1_500_000_000), ("12", 12), ("12 B", 12), (2e3, 2000), (0, 0)],
)
def test_sizes_as_typed(typed, size_bytes):
    assert labkit.units.parse_size("limit", typed) == size_bytes
