"""What a variant's setup may prepare, and what it must not get away with."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from helpers import small_suite

from labkit import Variant


def rows_of(variants, inputs, **options):
    options = {"max_time_s": 0.001, **options}
    return small_suite(variants, [{"n": 8}], inputs=inputs, **options).run().set_index("variant")


def vector(n):
    return torch.randn(n)


def layer(n):
    return torch.randn(n, n), torch.randn(n, n), torch.randn(n)


def linear(x, w, b):
    return x @ w + b


def in_blocks(x, w, b):
    return x, w.unflatten(1, (2, -1)).transpose(0, 1).contiguous(), b


PACKED = Variant(lambda x, w, b: torch.cat([*(x @ w)], 1) + b, setup=in_blocks)


def through_a_global():
    kept = {}
    return Variant(lambda *_: kept["y"].clone(), setup=lambda *a: kept.update(y=linear(*a)))


CHEATS = {
    "returned": Variant(torch.clone, setup=linear),
    "beside the inputs": Variant(lambda x, w, b, y: y + 0, setup=lambda *a: (*a, linear(*a))),
    "in a closure": Variant(operator.call, setup=lambda *a: linear(*a).clone),
    "in a global": through_a_global(),
}


def test_honest_setups_pass_and_answers_computed_in_advance_do_not():
    honest = {
        "packed": PACKED,
        "transposed": Variant(F.linear, setup=lambda x, w, b: (x, w.T.contiguous(), b)),
        "data in another layout": Variant(
            lambda x, w, b: (x.T @ w + b).float(),
            setup=lambda x, w, b: (x.T.contiguous().double(), w.double(), b),
        ),
        "a buffer": Variant(
            lambda x, w, b, out: torch.addmm(b, x, w, out=out),
            setup=lambda x, w, b: {"x": x, "w": w, "b": b, "out": torch.empty_like(x)},
        ),
        "only warms up": Variant(linear, setup=lambda *_: None),
    }
    partly = {"the product": Variant(torch.add, setup=lambda x, w, b: (x @ w, b))}
    rows = rows_of({"plain": linear} | honest | CHEATS | partly, layer)
    assert set(rows.loc[list(honest), "status"]) == {"ok"}, dict(rows["reason"])
    assert set(rows.loc[list(CHEATS), "status"]) == {"wrong"}
    assert all("gives its old result" in reason for reason in rows.loc[list(CHEATS), "reason"])
    row = rows.loc["the product"]
    assert row["status"] == "unchecked" and "fresh data in argument 0" in row["reason"]
    assert not any("undone" in " ".join(warnings) for warnings in rows["warnings"])


@pytest.mark.parametrize("name", ["packed", "returned", "in a global"])
def test_a_baseline_with_a_setup_is_checked_too_and_wrongs_no_other(name):
    rows = rows_of({"first": CHEATS.get(name, PACKED), "plain": linear}, layer)
    assert list(rows["status"]) == ["ok" if name == "packed" else "wrong", "ok"]


@pytest.mark.parametrize(
    ("inputs", "op", "status"),
    [
        (lambda n: torch.randn(n, 3), lambda x: x.T.contiguous(), "wrong"),
        (lambda n: torch.arange(1.0, n), torch.sqrt, "wrong"),
        (lambda n: torch.randint(99, (n,)), lambda x: x.sort()[0], "wrong"),
        (lambda n: torch.arange(n), lambda x: x * x, "unchecked"),
        (lambda n: [3, 1, 2], lambda x: torch.tensor(sorted(x)), "unchecked"),
    ],
    ids=["a change of layout", "fixed data", "integers", "fixed integers", "a list"],
)
def test_no_kind_of_input_lets_setup_compute_the_answer(inputs, op, status):
    rows = rows_of({"plain": op, "cheat": Variant(torch.clone, setup=op)}, inputs)
    assert list(rows["status"]) == ["ok", status]


def test_an_answer_that_is_kept_for_the_data_that_setup_saw_is_not_ok():
    def slow(x):
        return sum(x.sin() for _ in range(300))

    def remembering(x, seen, answer):
        return answer.clone() if torch.equal(-x, seen) else slow(x)

    def setup(x):
        return x, -x, slow(x)

    rows = rows_of({"plain": slow, "cheat": Variant(remembering, setup=setup)}, vector)
    assert list(rows["status"]) == ["ok", "unchecked"]


def test_the_data_is_the_first_tensor_that_matters_and_may_have_a_twin():
    def inputs(n):
        x = torch.randn(n, n)
        return torch.empty(n, n), x, x.T.contiguous(), torch.randn(n, n)

    variants = {
        "plain": lambda out, x, x_t, w: torch.mm(x, w, out=out),
        "packed": Variant(
            lambda out, x, w: torch.mm(x, w / 2, out=out), setup=lambda o, x, _, w: (o, x, 2 * w)
        ),
        "twin": Variant(lambda out, x, x_t, w: torch.mm(x_t.T, w, out=out), setup=lambda *a: a),
    }
    assert set(rows_of(variants, inputs)["status"]) == {"ok"}


def test_setup_gets_what_it_names_and_runs_outside_the_timed_calls():
    seen, calls = [], []

    def setup(x, n, scale, unrelated=None):
        seen.append((len(x), n, scale, unrelated))

    def fn(x, *, block, n=None):
        calls.append((block, n))
        return x + x

    variant = Variant(fn, setup=setup, tune={"scale": 2, "block": [1, 2, 3]})
    assert rows_of({"mine": variant}, vector, reference=lambda x: 2 * x)["n"].iloc[0]
    assert set(seen) == {(8, 8, 2, None)} and set(calls) == {(1, None), (2, None), (3, None)}
    assert len(seen) == 4  # for two sets of inputs, in the search and after it


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, block: x, {"block": 1}),
        (lambda x, mode, block: x, {"mode": "a", "block": 1}),
        (lambda mode, block: mode, {"block": 1}),
        (operator.call, {"block": 1}),
        (torch.clone, {"block": 1}),
    ],
)
def test_the_function_gets_a_setting_that_setup_names_only_if_it_names_it_too(fn, expected):
    variant = Variant(fn, setup=lambda x, mode: x, tune={"mode": ["a"], "block": [1]})
    assert variant.fn_keywords(positional=1) == expected


def test_a_buffer_of_setups_that_the_call_changes_is_put_back():
    met = []

    def accumulate(x, total):
        met.append(bool(total.any()))
        return total.add_(x)

    variant = Variant(accumulate, setup=lambda x: (x, torch.zeros_like(x)))
    assert set(rows_of({"plain": torch.clone, "mine": variant}, vector)["status"]) == {"ok"}
    assert sum(met) == 1 < len(met)  # the one call that finds out whether it reads the buffer


def test_a_setup_that_changes_an_input_is_undone_and_told():
    variants = {"plain": torch.neg, "mine": Variant(torch.clone, setup=torch.Tensor.neg_)}
    rows = rows_of(variants, vector)
    assert list(rows["status"]) == ["ok", "wrong"] and "undone" in rows.loc["mine", "warnings"][0]


def test_gradients_flow_through_what_setup_made():
    def detached(x, w, b):
        return in_blocks(x, w.detach(), b)

    variants = {"plain": linear, "packed": PACKED, "cut": Variant(PACKED.fn, setup=detached)}
    rows = rows_of(variants, layer, backward=True)
    assert list(rows["status"]) == ["ok", "ok", "wrong"]
    assert rows.loc["cut", "reason"] == "the gradient of argument 1 is missing"


@pytest.mark.gpu
def test_on_a_gpu_setup_may_capture_a_graph_but_not_the_answer():
    def captured(x, w, b):
        linear(x, w, b)  # cuBLAS cannot start during a capture
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = linear(x, w, b)
        return graph, y

    variants = {
        "plain": linear,
        "packed": PACKED,
        "graph": Variant(lambda graph, y: graph.replay() or y, setup=captured),
        "cheat": CHEATS["returned"],
    }
    rows = rows_of(variants, lambda n: tuple(t.cuda() for t in layer(n)), device="cuda")
    assert list(rows["status"]) == ["ok", "ok", "ok", "wrong"], dict(rows["reason"])


@pytest.mark.parametrize("backward", [False, True])
def test_setup_may_copy_a_module(backward):
    variants = {
        "plain": operator.call,
        "copy": Variant(operator.call, setup=lambda model, x: (copy.deepcopy(model), x)),
    }
    rows = rows_of(variants, lambda n: (torch.nn.Linear(n, n), torch.randn(n)), backward=backward)
    assert set(rows["status"]) == {"ok"}, dict(rows["reason"])
