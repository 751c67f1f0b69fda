import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import result, small_suite

import labkit

ROUNDS = np.repeat(np.arange(16), 4)


def row(variant, samples, case="c", **fields):
    return {
        "case": case,
        "variant": variant,
        "status": "ok",
        "measurement": "m",
        "median_s": np.median(samples),
        "samples_s": list(samples),
        "rounds": list(ROUNDS),
        **fields,
    }


def judged(*rows):
    return labkit.compare(pd.DataFrame(rows), "old", "new").cases


def noise(rng, size):
    """Half of it is shared within a round, as on a real machine."""
    return np.exp(size * (rng.normal(size=16)[ROUNDS] + rng.normal(size=len(ROUNDS))))


@pytest.mark.parametrize(
    ("speedup", "size", "verdict"),
    [(2, 0.01, "faster"), (0.8, 0.01, "slower"), (1.004, 0.001, "same"), (1.01, 0.2, "unclear")],
)
def test_a_verdict_follows_from_the_speedup_and_its_interval(speedup, size, verdict):
    rng = np.random.default_rng(0)
    case = judged(row("old", speedup * noise(rng, size)), row("new", noise(rng, size))).iloc[0]
    assert (
        case["verdict"] == verdict and case["speedup"] == case["baseline_s"] / case["candidate_s"]
    )
    assert case["speedup_low"] <= speedup <= case["speedup_high"]


def test_equal_functions_are_seldom_called_different():
    rng = np.random.default_rng(0)
    rows = [row(name, noise(rng, 0.1), case) for case in range(400) for name in ("old", "new")]
    assert judged(*rows)["verdict"].isin(["faster", "slower"]).mean() <= 0.05


def test_only_rounds_that_alternated_are_paired():
    drift = np.linspace(1, 2, len(ROUNDS))
    assert judged(row("old", 1.05 * drift), row("new", drift))["verdict"][0] == "faster"
    apart = judged(row("old", 1.05 * drift), row("new", drift, measurement="later"))
    assert apart["verdict"][0] == "unclear"


def test_the_latest_result_counts_even_when_it_is_wrong():
    ones = np.ones(len(ROUNDS))
    case = judged(row("old", 2 * ones), row("new", ones), row("new", ones, status="wrong")).iloc[0]
    assert math.isnan(case["speedup"]) and "wrong" in case["reason"]


def test_two_devices_never_meet_in_a_ratio():
    ones = np.ones(len(ROUNDS))
    cases = judged(row("old", ones, device="a"), row("new", ones, device="b"))
    assert len(cases) == 2 and cases["speedup"].isna().all()


def test_without_samples_there_is_no_interval():
    case = judged(*({"case": 1, "variant": v, "median_s": t} for v, t in [("old", 3), ("new", 1)]))
    assert (case["speedup"][0], case["verdict"][0]) == (3, "unclear")
    assert math.isnan(case["speedup_low"][0])


def test_a_bad_table_is_refused():
    with pytest.raises(ValueError, match="no column of times"):
        judged({"case": "a", "variant": "old"}, {"case": "a", "variant": "new"})
    with pytest.raises(ValueError, match="no variant 'new'; it has 'old'"):
        judged({"case": 1, "variant": "old", "median_s": 1})


def test_unlike_devices_are_never_averaged():
    store = labkit.Store()
    for device, time_s in (("A", 0.5), ("B", 0.125)):
        store._append([result(1.0, device=device), result(time_s, device=device, variant="w")])
    both = labkit.compare(store.results(), "v", "w")
    assert pd.isna([both.geomean, both.median, both.total_ratio]).all() and both.worst == 2
    assert list(both.by("device")["geomean"]) == pytest.approx([2, 8])
    assert "| A | 1 | 2.00× |" in both.to_markdown() and "4.00" not in both.to_markdown()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"variants": {"add": lambda x: x + x, "mul": lambda x: x * 2.0}}, "the code has changed"),
        ({"tolerance": 0.5}, "tolerance was edited"),
        ({"inputs": lambda n: torch.rand(n)}, "inputs was edited"),
        ({"cache": "cold"}, "cache warm → cold"),
    ],
)
def test_results_from_before_an_edit_are_left_out(edit, cause):
    small_suite().run()
    small_suite(cases=[{"n": 8}], **edit).run()
    comparison = labkit.compare(labkit.Store().path, "add", "mul")
    new, old = comparison.cases.to_dict("records")
    assert comparison.geomean == pytest.approx(new["speedup"]) and cause in old["reason"]
    assert cause in comparison.warnings[0]


def test_two_sides_of_other_settings_have_no_ratio():
    small_suite({"add": lambda x: x + x}).run()
    small_suite({"mul": lambda x: 2 * x}, inputs=lambda n: torch.randn(n, n)).run()
    cases = labkit.compare(labkit.Store().path, "add", "mul").cases
    assert cases["speedup"].isna().all() and "float32[8, 8]" in cases["reason"][0]
