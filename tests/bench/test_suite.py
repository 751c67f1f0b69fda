import itertools
import math
import sys

import numpy as np
import pytest
import torch
from helpers import small_suite

import labkit


def by_variant(suite):
    return suite.run().set_index("variant")


def one_case(variants, **options):
    return by_variant(small_suite(variants, [{"n": 8}], **options))


def test_a_row_per_case_and_variant():
    table = small_suite(baseline="mul").run()
    assert list(zip(table["case"], table["variant"], strict=True)) == list(
        itertools.product(["n=8", "n=16"], ["add", "mul"])
    )
    assert set(table["status"]) == {"ok"} and set(table["error"]) == {0}
    add, mul = table.iloc[0], table.iloc[1]
    assert add["speedup"] == mul["median_s"] / add["median_s"] and mul["speedup"] == 1
    assert add["median_s"] == np.median(add["samples_s"]) and add["code_hash"] != mul["code_hash"]
    assert add["environment"]["versions"]["torch"] == torch.__version__


def test_variants_alternate():
    calls = []
    one_case({name: lambda x, name=name: calls.append(name) for name in "ab"})
    assert len(list(itertools.groupby(calls))) >= 6


def test_a_wrong_variant_is_not_timed_and_has_no_speedup():
    table = one_case({"right": torch.relu, "wrong": torch.abs})
    wrong = table.loc["wrong"]
    assert (wrong["status"], wrong["n"]) == ("wrong", 0) and math.isnan(wrong["speedup"])
    assert wrong["error"] > 0.1 and "relative error" in wrong["reason"]


def test_a_variant_that_goes_wrong_once_warm_is_caught():
    calls = itertools.count()
    table = one_case({"right": torch.clone, "stale": lambda x: x * (next(calls) == 0)})
    assert table.loc["stale", "status"] == "wrong"


def test_variants_that_share_an_output_buffer_are_still_told_apart():
    out = torch.empty(8)
    table = one_case(
        {"a": lambda x: torch.add(x, 1, out=out), "b": lambda x: torch.add(x, 2, out=out)}
    )
    assert list(table["status"]) == ["ok", "wrong"]


@pytest.mark.parametrize("inputs", [lambda n: torch.randn(n), lambda n: np.ones(n)])
def test_an_in_place_variant_does_not_spoil_the_others(inputs):
    table = one_case({"in place": lambda x: x.__iadd__(1), "new": lambda x: x + 1}, inputs=inputs)
    assert list(table["status"]) == ["ok", "ok"]


def test_failures_are_rows_and_the_rest_go_on():
    calls = itertools.count()
    variants = {
        "fine": torch.clone,
        "raises": lambda x: x[99],
        "huge": lambda x: torch.empty(2**60, dtype=torch.uint8),
        "exits": lambda x: sys.exit(0),
        "later": lambda x: x if next(calls) < 6 else 1 / 0,
    }
    table = small_suite(variants, [{"n": -1}, {"n": 8}]).run()
    assert list(table["status"]) == ["error"] * 5 + ["ok", "error", "oom", "error", "error"]
    assert "negative dimension" in table["reason"][0] and "IndexError" in table["reason"][6]


def test_without_a_reference_nothing_gets_a_speedup():
    other = one_case({"base": lambda x: 1 / 0, "other": torch.clone}).loc["other"]
    assert other["status"] == "unchecked" and other["n"] and math.isnan(other["speedup"])


def test_a_separate_reference_checks_the_baseline_too():
    variants = {"coarse": lambda x: x.bfloat16(), "fine": lambda x: x.half()}
    table = one_case(variants, reference=torch.Tensor.double, tolerance=lambda n: 5e-4)
    assert list(table["status"]) == ["wrong", "ok"] and table["speedup"].isna().all()


@pytest.mark.parametrize("inputs", [lambda n: (n, 2), lambda n: {"b": 2, "a": n}])
def test_arguments_by_position_and_by_keyword(inputs):
    table = one_case({"pow": lambda a, b: a**b, "known": lambda a, b: 64}, inputs=inputs)
    assert list(table["status"]) == ["ok", "ok"]


def test_reruns_get_the_same_data_and_leave_the_random_stream_alone():
    seen, state = [], torch.get_rng_state()
    suite = small_suite({"look": lambda x: seen.append(x[0].item())}, [{"n": 8}])
    suite.run()
    assert torch.equal(torch.get_rng_state(), state)
    first = set(seen)
    torch.manual_seed(9)
    suite.run()
    assert set(seen) == first


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_row_has_its_peak_memory(where):
    variants = {"two": lambda x: (x + x).relu(), "one": lambda x: (x + x).relu_()}
    table = one_case(variants, inputs=lambda n: torch.randn(2**18, device=where), device=where)
    assert list(table["peak_bytes"]) == [2 * 2**20, 2**20]


def test_the_roofline_follows_the_work():
    suite = small_suite({"x": torch.clone}, work=lambda n: (n * 1e9, 0, torch.float32))
    small, large = suite.run().to_dict("records")
    assert large["floor_s"] == pytest.approx(2 * small["floor_s"]) and small["floor_s"] > 0
    assert small["floor_s"] == 8e9 / small["ceilings"]["flops_per_s"]
    assert small["tflop_per_s"] == pytest.approx(8e-3 / small["median_s"])
    assert math.isnan(small["gb_per_s"])


@pytest.mark.parametrize("work", [8, (8, 8), (8, 8, "fp32"), (-1, 8, torch.float32)])
def test_a_bad_work_is_a_row_with_its_reason(work):
    reason = one_case({"x": torch.clone}, work=lambda n: work)["reason"].iloc[0]
    assert reason == f"work gives (flops, bytes, a torch.dtype), not {work!r}"


def test_each_case_is_recorded_before_the_next_starts():
    def interrupted(x):
        if len(x) == 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small_suite({"x": interrupted}).run()
    assert list(labkit.Store().results()["case"]) == ["n=8"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cases": []}, "at least one case"),
        ({"cases": {"n": 1}}, "list of dicts"),
        ({"cases": [3]}, "a case is a dict"),
        ({"cases": [{"dtype": torch.half}]}, "'dtype' is torch.float16"),
        ({"cases": [{"a": 1, "b": 2}, {"b": 2, "a": 1}]}, "listed twice"),
        ({"variants": {"x": 3}}, "variant 'x' must be a function"),
        ({"baseline": "sub"}, "one of add, mul, not 'sub'"),
        ({"tolerance": -1}, "tolerance"),
        ({"check": "no"}, "check is True, False or a function"),
        ({"check": torch.allclose, "tolerance": 0.1}, "leave out the tolerance"),
        ({"backward": "yes"}, "backward must be True or False"),
    ],
)
def test_a_bad_suite_definition_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        small_suite(**options)


def test_a_dict_of_lists_is_a_grid():
    axes = {"n": range(1, 3), "k": np.array([4, 5]), "dtype": "bf16", "shape": [[2, 3]]}
    cases = small_suite(cases=axes).cases
    assert [(case["n"], case["k"]) for case in cases] == [(1, 4), (1, 5), (2, 4), (2, 5)]
    assert cases[0] == {"n": 1, "k": 4, "dtype": "bf16", "shape": [2, 3]}
    for axes, words in [
        ({"n": []}, "no value for 'n'"),
        ({"n": range(10**12)}, "limit is 100,000"),
    ]:
        with pytest.raises(ValueError, match=words):
            small_suite(cases=axes)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_work_in_a_dtype_without_a_ceiling_still_gives_throughput(dtype):
    suite = small_suite({"a": torch.sin}, work=lambda **case: (2e6, 1e3, dtype), max_time_s=0.002)
    row = suite.run().iloc[0]
    assert row["status"] == "ok" and math.isnan(row["floor_s"])
    assert row["tflop_per_s"] == pytest.approx(2e-6 / row["median_s"])
