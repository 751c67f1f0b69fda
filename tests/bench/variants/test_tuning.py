"""The search among a variant's settings, and what is kept of it."""

import contextlib
import json
import os
import random
import re
import statistics

import pandas as pd
import pytest
import torch
from helpers import small_suite

import labkit
from labkit import Variant
from labkit.bench.runner import Run
from labkit.bench.source.code_hash import code_hash
from labkit.bench.source.reload import Reloader
from labkit.results import tuning
from labkit.timing import roofline, timer
from labkit.timing.probe import Reading


class FakeClock:
    """A function says what it costs. Each series is also off by a factor of its own, as where its
    code and data lie in memory makes it, so no number of samples would undo a lucky draw.
    """

    clock_unit, clock_tolerance, asynchronous = "MHz", 0.03, False
    __slots__ = ("cost_s", "luck", "noise", "random", "time_s", "timed")  # or the check copies it

    def __init__(self):
        self.time_s, self.cost_s, self.noise, self.luck = 0.0, 0.0, 0.0, {}
        self.timed, self.random = [], random.Random(0)

    def costing(self, cost_s, x):
        self.cost_s = cost_s
        return x + x

    def now_s(self):
        return self.time_s

    def synchronize(self):
        pass

    def throttle_reasons(self):
        return ()

    def time_wall(self, fn, pace):
        fn()
        self.timed.append(self.cost_s)
        self.time_s += self.cost_s
        luck = self.luck.setdefault(fn, self.random.lognormvariate(0, self.noise))
        return Reading(self.cost_s * luck, 1000.0)


@pytest.fixture
def clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(timer, "exclusive", lambda device: contextlib.nullcontext(fake))
    return fake


def statuses(row):
    return [attempt["status"] for attempt in row["tuning"]]


def test_each_case_gets_its_best_setting_timed_in_turn_with_the_others(clock):
    variants = {
        "plain": lambda x: clock.costing(5.0, x),
        "mine": Variant(
            lambda x, block: clock.costing(1.0 + abs(block - len(x)), x), tune={"block": [6, 8, 16]}
        ),
    }
    mine = small_suite(variants).run().query("variant == 'mine'")
    assert list(mine["best_setting"]) == [{"block": 8}, {"block": 16}]
    assert [each["median_s"] for each in mine["tuning"].iloc[0]] == [3, 1, 9]
    assert list(mine["speedup"]) == [5, 5]
    assert clock.timed[-6:] == [5, 1, 1, 5, 5, 1]


def test_the_winners_luck_is_not_in_its_row(clock):
    clock.noise = 0.1
    alike = Variant(lambda x, block: clock.costing(1.0, x), tune={"block": range(8)})
    rows = small_suite({"mine": alike}, {"n": range(2, 22)}).run()
    in_search = [min(each["median_s"] for each in attempts) for attempts in rows["tuning"]]
    assert statistics.geometric_mean(in_search) < 0.91  # the least of 8 is 1.4 deviations down
    assert statistics.geometric_mean(rows["median_s"]) == pytest.approx(1, abs=0.05)


def faulty(x, block):
    if block == "raises":
        raise RuntimeError("out of resource: shared memory")
    if block == "crashes":
        os._exit(3)
    return x if block == "wrong" else x + x


def test_settings_that_are_wrong_or_fail_lose_and_are_named():
    variants = {
        "plain": lambda x: x + x,
        "mine": Variant(faulty, tune={"block": ["wrong", "raises", 64]}),
        "hopeless": Variant(faulty, tune={"block": ["raises", "wrong"]}),
    }
    _, mine, hopeless = small_suite(variants, [{"n": 8}]).run().to_dict("records")
    assert mine["status"] == "ok" and statuses(mine) == ["wrong", "error", "ok"]
    assert mine["warnings"][0].startswith("It is wrong with block=wrong: its output has")
    assert mine["warnings"][1].startswith("It fails with block=raises: RuntimeError: out of res")
    assert tuning.best_setting(mine) == "block=64, best of 3 (1 wrong, 1 failed)"
    assert hopeless["status"] == "wrong" and not tuning.best_setting(hopeless)
    assert "block=wrong" in hopeless["reason"] and "block=raises" in hopeless["reason"]


def test_a_winner_that_goes_wrong_after_the_search_gives_way(clock):
    built = []

    def inputs(n):
        built.append(n)
        return torch.randn(n)

    def racy(x, block):
        return clock.costing(block, x) + (block == 1 and len(built) > 2)

    variants = {
        "plain": lambda x: clock.costing(5, x),
        "mine": Variant(racy, tune={"block": [1, 2]}),
    }
    row = small_suite(variants, [{"n": 8}], inputs=inputs).run().iloc[1]
    assert (row["status"], row["median_s"], statuses(row)) == ("ok", 2, ["wrong", "ok"])


def test_settings_that_share_a_cache_do_not_hide_it():
    kept = {}

    def slow(x):
        return sum(x.sin() for _ in range(300))

    def cached(x, block):
        if (key := tuple(x.tolist())) not in kept:
            kept[key] = slow(x)
        return kept[key].clone()

    variants = {"plain": slow, "mine": Variant(cached, tune={"block": [1, 2]})}
    row = small_suite(variants, [{"n": 8}]).run().iloc[1]
    assert row["status"] == "unchecked" and "data that it has seen" in row["reason"]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [(["raises", 1, "wrong"], ["ok", "ok"]), (["raises"], ["error", "unchecked"])],
)
def test_a_tuned_baselines_first_setting_that_runs_is_the_reference(blocks, expected):
    variants = {"mine": Variant(faulty, tune={"block": blocks}), "plain": lambda x: 2 * x}
    rows = small_suite(variants, [{"n": 8}]).run()
    assert list(rows["status"]) == expected
    assert statuses(rows.iloc[0]) == ["error", "ok", "wrong"][: len(blocks)]


def test_in_isolation_a_crash_costs_one_setting_and_a_case_is_tuned_once():
    def crashing(x, block):  # in here, so that it travels by value
        return os._exit(3) if block == 0 else x + x

    variants = {"plain": lambda x: 2 * x, "mine": Variant(crashing, tune={"block": [0, 1, 2]})}
    with Run(small_suite(variants, isolate=True), labkit.Store()) as run:
        (plain, first), (_, again) = run.measure({"n": 8}), run.measure({"n": 8})
        assert not run.profile([first])
    assert plain["status"] == first["status"] == "ok" and statuses(first) == ["error", "ok", "ok"]
    assert "block=0: its process" in first["warnings"][0]
    assert again["tuning"] == first["tuning"] and again["samples_s"] != first["samples_s"]


def test_the_profile_is_of_the_chosen_setting():
    def fn(x, dtype):
        return x.to(dtype).tanh().float() if dtype == torch.float64 else x.cos()

    variant = Variant(fn, tune={"dtype": [torch.float32, torch.float64]})
    rows = small_suite({"mine": variant}, [{"n": 8}], reference=torch.tanh).run(profile=True)
    assert rows["best_setting"][0] == {"dtype": "torch.float64"}
    names = labkit.Store().profiles()["profile"][0]._tree.to_json()["names"]
    assert "aten::tanh" in names and "aten::cos" not in names


def test_the_hash_covers_the_function_the_setup_and_the_settings():
    def hashed(fn=lambda x, block: x, setup=lambda x: x, blocks=(1, 2)):
        return code_hash(Variant(fn, setup=setup, tune={"block": blocks}))

    others = hashed(fn=lambda x, block: -x), hashed(setup=lambda x: -x), hashed(blocks=[1, 3])
    assert len({hashed(), hashed(blocks=[1, 2]), *others}) == 4


def test_a_rerun_takes_an_edited_function_setup_or_grid():
    cell = {"__name__": "notebook", "labkit": labkit}
    exec(
        "def fn(x, block): return x\n"
        "def setup(x): return x\n"
        "mine = labkit.Variant(fn, setup=setup, tune={'block': [1]})\n"
        "suite = labkit.Suite('s', [{}], list, {'mine': mine}, device='cpu')",
        cell,
    )
    edits = Reloader(cell["suite"])
    assert edits.latest().variants == cell["suite"].variants
    exec("def fn(x, block): return -x\ndef setup(x): return -x", cell)
    latest = edits.latest().variants["mine"]
    assert (latest.fn, latest.setup) == (cell["fn"], cell["setup"]) and not edits.warning
    exec("mine = labkit.Variant(fn, tune={'block': [2, 3]})", cell)
    assert len(edits.latest().variants["mine"].settings) == 2 and not edits.warning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fn": 3}, "takes a function"),
        ({"setup": "pack"}, "setup must be a function"),
        ({"tune": 64}, "dict of lists or a list of dicts"),
        ({"tune": [64, 128]}, "is a dict with string keys, not 64"),
        ({"tune": {}}, "at least one setting"),
        ({"tune": {"block": []}}, "tune has no value for 'block'"),
        ({"tune": {"block": [1, 1]}}, "block=1 twice"),
        ({"tune": {"block": [object()]}}, "JSON values or dtypes"),
        ({"tune": {"block": range(1001)}}, "limit is 1,000"),
        ({"tune": {"blok": [1]}}, "'blok', but the function has no parameter"),
        ({"tune": {"n": [1]}}, "tunes 'n', which the cases set too"),
    ],
)
def test_a_bad_variant_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        small_suite({"mine": Variant(**{"fn": lambda x, block=1, n=1: x} | options)})


SUITE = """
import labkit, torch
mine = labkit.Variant(lambda x, block: x + x * (block > 1), tune={"block": [1, 2]})
variants = {"plain": lambda x: 2 * x, "mine": mine, "abs": abs}
suite = labkit.Suite(
    "s", [{"n": 64}], lambda n: torch.randn(n), variants,
    work=lambda n: (n, 8 * n, torch.float32), device="cpu", filler="none", max_time_s=0.01,
)
"""


def test_settings_and_rates_are_in_the_terminal_the_json_a_merge_and_an_export(
    command, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        roofline, "ceilings", lambda *_: roofline.Ceilings("float32", 3e9, 1e9, 2e9)
    )
    (tmp_path / "op.py").write_text(SUITE)
    status, table, _ = command("run op.py --variant mine")
    assert not status and re.search(r"mine .*\n +block=2 ", table) and "block=1: wrong" in table
    assert "TFLOP/s" in table and "GB/s" in table and "It is wrong with block=1" in table

    row = json.loads(command("run op.py --variant mine --json")[1])[1]
    assert row["best_setting"] == {"block": 2} and statuses(row) == ["wrong", "ok"]
    assert row["tflop_per_s"] == pytest.approx(64e-12 / row["median_s"])
    assert row["gb_per_s"] == pytest.approx(512e-9 / row["median_s"])

    merged = labkit.Store(tmp_path / "merged.sqlite")
    assert merged.merge(labkit.Store()) == 4
    kept = ["best_setting", "tuning", "ceilings", "flops", "moved_bytes", "tflop_per_s", "gb_per_s"]
    assert dict(merged.results().iloc[-1][kept]) == {name: row[name] for name in kept}
    for name, read in [("all.csv", pd.read_csv), ("all.parquet", pd.read_parquet)]:
        merged.export(tmp_path / name)
        exported = read(tmp_path / name).iloc[-1]
        assert json.loads(exported["tuning"]) == row["tuning"]
        assert exported["gb_per_s"] == pytest.approx(row["gb_per_s"])
    assert not command("compare all.csv --baseline plain --candidate mine")[2]
