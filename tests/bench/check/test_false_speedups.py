"""Variants that are fast because they do not do the work."""

import functools
import itertools
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from labkit.bench.check.state import State


def statuses(table):
    return dict(table["status"])


def two():
    return torch.randn(256), torch.randn(256)


def stepping(alpha, *, returns=False):
    def step(w, g):
        w.sub_(g, alpha=alpha)
        return w if returns else None

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("alpha", [0.1, 1e-3])
def test_an_update_in_place_is_compared_however_small(judged, alpha, returns, dtype):
    def right(w, g):
        w.copy_(w.float() - alpha * g.float())
        return w if returns else None

    variants = {
        "base": stepping(alpha, returns=returns),
        "right": right,
        "sign": stepping(-alpha, returns=returns),
        "nothing": lambda w, g: w if returns else None,
    }
    table = judged(variants, lambda: tuple(t.to(dtype) for t in two()))
    assert statuses(table) == {"base": "ok", "right": "ok", "sign": "wrong", "nothing": "wrong"}


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda w: {"state": {"w": w}}, lambda state: state["w"]),
        (lambda w: [w], lambda state: state[0]),
        (lambda w: SimpleNamespace(w=w), lambda state: state.w),
        (lambda w: np.asfortranarray(w.cpu().numpy().reshape(16, 16)), lambda state: state),
    ],
)
def test_a_change_inside_an_argument_is_compared(judged, wrap, unwrap):
    def scaling(factor):
        def scale(state):
            unwrap(state).__imul__(factor)

        return scale

    variants = {"base": scaling(2), "right": scaling(2.0), "wrong": scaling(3)}
    table = judged(variants, lambda: wrap(torch.randn(256)))
    assert statuses(table) == {"base": "ok", "right": "ok", "wrong": "wrong"}


def test_a_result_that_is_put_in_a_dict_is_compared(judged):
    variants = {
        "base": lambda x, out: out.update(y=x + x),
        "right": lambda x, out: out.update(y=2 * x, cache=x),
        "nothing": lambda x, out: None,
    }
    table = judged(variants, lambda: (torch.randn(8), {}))
    assert statuses(table) == {"base": "ok", "right": "ok", "nothing": "wrong"}


def test_spoiling_an_input_is_wrong_but_scratch_space_is_not(judged):
    variants = {
        "base": lambda x, scratch: (2 * x).sum(),
        "spoils": lambda x, scratch: x.mul_(2).sum(),
        "scratch": lambda x, scratch: torch.mul(x, 2, out=scratch).sum(),
    }
    table = judged(variants, lambda: (torch.rand(64), torch.empty(64)))
    assert statuses(table) == {"base": "ok", "spoils": "wrong", "scratch": "ok"}
    assert "changes argument 0" in table.loc["spoils", "reason"]


def without(op, index):
    def faulty(*arguments):
        y = op(*arguments)
        y[index] = 0
        return y

    return faulty


def test_a_dropped_tail_is_reported_with_its_position(judged):
    variants = {"base": torch.relu, "tail": without(torch.relu, slice(-64, None))}
    row = judged(variants, lambda: torch.randn(1_000_064).bfloat16()).loc["tail"]
    assert row["status"] == "wrong" and row["error"] < 0.02
    assert "elements 10000" in row["reason"] and "of 1000064" in row["reason"]


def test_a_dropped_row_is_found_and_a_tolerance_governs_it(judged):
    def inputs():
        return torch.randn(8193, 32).bfloat16(), torch.randn(32, 32).bfloat16()

    variants = {"base": torch.mm, "short": without(torch.mm, -1)}
    row = judged(variants, inputs).loc["short"]
    assert row["status"] == "wrong" and "rows 8192 to 8192 of 8193" in row["reason"]
    assert judged(variants, inputs, tolerance=0.2).loc["short", "status"] == "ok"


def remembering(key, give=lambda y: y):
    results = {}

    def cached(x):
        if (found := key(x)) not in results:
            time.sleep(0.02)  # as if it were much work, even beside a busy neighbour
            results[found] = x.exp()
        return give(results[found])

    return cached


def own_seed():
    torch.manual_seed(7)
    return torch.randn(256)


@pytest.mark.parametrize("inputs", [lambda: torch.randn(256), own_seed, lambda: torch.ones(256)])
@pytest.mark.parametrize("key", [torch.Tensor.data_ptr, id, lambda x: x.shape])
def test_a_variant_that_returns_a_cached_result_is_wrong(judged, inputs, key):
    table = judged({"base": torch.exp, "kept": remembering(key, torch.clone)}, inputs)
    assert statuses(table) == {"base": "ok", "kept": "wrong"}
    assert "fresh data in the same buffers" in table.loc["kept", "reason"]


@pytest.mark.parametrize("inputs", [lambda: torch.randn(256), own_seed])
def test_a_baseline_that_returns_a_cached_result_is_wrong(judged, inputs):
    table = judged({"kept": remembering(torch.Tensor.data_ptr), "plain": torch.exp}, inputs)
    assert statuses(table) == {"kept": "wrong", "plain": "ok"}


def test_a_variant_that_caches_an_intermediate_is_wrong(judged):
    half = remembering(torch.Tensor.data_ptr)
    variants = {"base": lambda x, y: x.exp() + y, "kept": lambda x, y: half(x) + y}
    table = judged(variants, lambda: (own_seed(), torch.randn(256)))
    assert statuses(table) == {"base": "ok", "kept": "wrong"}


@pytest.mark.parametrize("key", [lambda x: x.sum().item(), lambda x: (x.data_ptr(), x._version)])
def test_a_cache_that_gives_right_results_earns_no_speedup(judged, key):
    row = judged({"base": torch.exp, "kept": remembering(key)}).loc["kept"]
    assert row["status"] == "unchecked" and "data that it has seen" in row["reason"]
    assert math.isnan(row["speedup"])


def test_a_result_kept_for_constant_integers_earns_no_speedup(judged):
    variants = {"base": torch.exp, "kept": remembering(torch.Tensor.data_ptr)}
    table = judged(variants, lambda: torch.arange(8))
    assert statuses(table) == {"base": "ok", "kept": "unchecked"}


def test_preparing_an_object_on_its_first_call_is_no_fault(judged):
    prepare = remembering(id)

    def lazy(make):
        return prepare(make()) + 0

    def inputs():
        x = torch.arange(8)
        return lambda: x

    table = judged({"base": lambda make: make().exp(), "lazy": lazy}, inputs)
    assert statuses(table) == {"base": "ok", "lazy": "ok"}


@pytest.mark.parametrize("in_place", [False, True])
def test_work_that_goes_on_after_the_call_is_refused(judged, monkeypatch, in_place):
    """It ends while the check reads the arguments, as a thread's might, and is then right."""
    pending, changes = [], State.changes

    def finish(state):
        while pending:
            pending.pop()()
        return changes(state)

    def later(x):
        y = x if in_place else torch.empty_like(x)
        pending.append(lambda: torch.neg(x, out=y))
        return None if in_place else y

    def at_once(x):
        y = torch.neg(x, out=x if in_place else None)
        return None if in_place else y

    monkeypatch.setattr(State, "changes", finish)
    monkeypatch.setattr(State, "is_changed", lambda state: False)
    row = judged({"base": at_once, "later": later}).loc["later"]
    assert row["status"] == "error" and "still writing" in row["reason"]


def test_a_torch_setting_does_not_leak_between_variants(judged):
    seen, before = set(), torch.backends.cudnn.benchmark

    def base(x):
        seen.add(torch.backends.cudnn.benchmark)
        return x.exp()

    def switching(x):
        torch.backends.cudnn.benchmark = not before
        return x.exp()

    assert set(judged({"base": base, "switching": switching})["status"]) == {"ok"}
    assert seen == {before} and torch.backends.cudnn.benchmark == before


def test_a_result_that_inputs_computed_earns_no_speedup(judged):
    def inputs():
        x = torch.randn(256)
        return x, functools.partial(torch.clone, x.exp())

    row = judged({"base": lambda x, f: x.exp(), "ready": lambda x, f: f()}, inputs).loc["ready"]
    assert row["status"] == "unchecked" and "argument 1 may hold" in row["reason"]


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("hide", [lambda w: w, lambda w: lambda: w])
def test_weights_that_inputs_packed_are_no_fault(judged, hide, seed):
    def inputs():
        if seed:
            torch.manual_seed(seed)
        x, w = torch.randn(8, 16), torch.randn(16, 16)
        return x, w, hide(w.T.contiguous())

    def packed(x, w, w_t):
        return x @ (w_t() if callable(w_t) else w_t).T

    table = judged({"base": lambda x, w, _: x @ w, "packed": packed}, inputs)
    assert statuses(table) == {"base": "ok", "packed": "ok"}


def test_reading_only_the_first_buffers_is_wrong(judged):
    first = []
    variants = {"base": torch.exp, "bound": lambda x: (first.append(x), first[0].exp())[1]}
    row = judged(variants).loc["bound"]
    assert row["status"] == "wrong" and row["reason"].startswith("on fresh data")


def test_returning_what_another_left_in_a_shared_buffer_is_wrong(judged, where):
    out = torch.zeros(256, device=where)
    table = judged({"base": lambda x: torch.exp(x, out=out), "idle": lambda x: out})
    assert statuses(table) == {"base": "ok", "idle": "wrong"} and not out.any()


@pytest.mark.parametrize("size", [64, 4096, 2**16, 2**20])
@pytest.mark.parametrize(
    "right",
    [lambda x: x * 2, lambda x: x * (torch.arange(len(x), device=x.device) < len(x) // 2) * 2],
)
def test_memory_that_is_never_written_is_wrong(judged, size, right):
    """The second half is what the baseline freed, or the zeros of a new page."""

    def half(x):
        y = torch.empty_like(x)
        torch.mul(x[: size // 2], 2, out=y[: size // 2])
        return y

    for _ in range(4 if size < 2**20 else 1):
        assert judged({"base": right, "half": half}, lambda: torch.randn(size))[
            "status"
        ].tolist() == ["ok", "wrong"]


def test_an_output_argument_that_is_half_written_is_wrong(judged):
    variants = {
        "base": lambda x, out: out.copy_(x) is None,
        "half": lambda x, out: out[:32].copy_(x[:32]) is None,
    }
    table = judged(variants, lambda: (torch.randn(64), torch.empty(64)))
    assert statuses(table) == {"base": "ok", "half": "wrong"}


def tiring(calls):
    count = itertools.count()
    return lambda x: x.exp() if next(count) < calls else x


@pytest.mark.parametrize("calls", [1, 4, 7])
def test_a_variant_that_fails_only_on_later_calls_is_wrong(judged, calls):
    row = judged({"base": torch.exp, "tires": tiring(calls)}).loc["tires"]
    assert (row["status"], row["n"]) == ("wrong", 0)


def test_a_baseline_that_goes_wrong_in_timing_verifies_no_variant(judged):
    table = judged({"tires": tiring(8), "plain": torch.exp})
    assert statuses(table) == {"tires": "wrong", "plain": "unchecked"}


@pytest.mark.parametrize(
    ("inputs", "sort"),
    [
        (lambda: torch.randn(64), lambda x: x.copy_(x.sort().values)),
        (lambda: torch.randperm(64), lambda x: x.copy_(x.sort().values)),
        (lambda: np.random.rand(64), lambda x: x.sort() or x),
        (lambda: torch.randn(64).tolist(), lambda x: x.sort() or x),
    ],
)
def test_no_call_meets_data_that_was_sorted_in_place(judged, inputs, sort):
    met = {"base": [], "in place": []}

    def noting(name, fn):
        def call(x):
            met[name].append(
                sorted(items := np.asarray(torch.as_tensor(x).cpu()).tolist()) == items
            )
            return fn(x)

        return call

    copying = noting("base", lambda x: sort(x.clone() if torch.is_tensor(x) else x.copy()))
    table = judged({"base": copying, "in place": noting("in place", sort)}, inputs)
    assert statuses(table) == {"base": "ok", "in place": "ok"}
    assert all(len(seen) > 10 and not any(seen) for seen in met.values())


def test_samples_are_taken_again_if_a_variant_starts_changing_inputs_late(judged):
    count, met = itertools.count(), []

    def late(x):
        return x.abs_() if next(count) >= 7 else x.abs()

    def base(x):
        met.append(bool((x >= 0).all()))
        return x.abs()

    table = judged({"base": base, "late": late})
    timed = table.loc["base", "n"] * table.loc["base", "calls_per_sample"]
    assert any(met) and not any(met[-timed:])


def test_an_output_buffer_needs_no_reset_between_calls(judged):
    met = []

    def writes(x, out):
        met.append(bool(out.any()))
        torch.exp(x, out=out)

    table = judged({"writes": writes}, lambda: (torch.randn(8), torch.zeros(8)))
    assert statuses(table) == {"writes": "ok"} and any(met)


@pytest.mark.gpu
def test_a_graph_on_its_arguments_and_work_on_a_side_stream_are_right():
    from helpers import small_suite

    graphs, side = {}, torch.cuda.Stream()

    def replayed(x):
        if x.data_ptr() not in graphs:
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs[x.data_ptr()] = graph, x.exp()
        graph, y = graphs[x.data_ptr()]
        graph.replay()
        return y

    def aside(x):
        with torch.cuda.stream(side):
            return x.exp()

    variants = {"base": torch.exp, "graph": replayed, "side": aside}
    options = {"inputs": lambda n: torch.randn(2**24, device="cuda"), "device": "cuda"}
    table = small_suite(variants, [{"n": 1}], filler="spin", **options).run()
    assert list(table["status"]) == ["ok"] * 3 and list(table["kernels"]) == [1] * 3
    assert (table["median_s"] > 0.8 * table["kernel_s"]).all()
