import math

import pytest
import torch
from helpers import small_problem
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit import devices
from labkit.ops.conv import find, select
from labkit.ops.conv.database import Database
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solvers.im2col import Im2col
from labkit.ops.conv.verify import Verifier
from labkit.timing import timer

LIBRARY = ("vendor", "vendor, other layout", "folded upsample")


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(find, "_SETTINGS", timer.Settings("none", max_time_s=0.001))


@pytest.fixture
def add(monkeypatch):
    """Adds a solver that is im2col, but for what is given."""

    def add(name, **changes):
        solver = type("Added", (Im2col,), {"name": name, **changes})()
        monkeypatch.setitem(SOLVERS, name, solver)
        return solver

    return add


def spoiled(spoil):
    return lambda self, *arguments: spoil(Im2col.run(self, *arguments))


def test_find_stores_the_fastest_and_immediate_gives_it():
    problem, database = small_problem(), Database(None)
    found = find.find(problem, database)
    assert set(found.times_s) == {"vendor", "vendor, other layout", "im2col", "winograd"}
    assert found.winner.name == min(found.times_s, key=found.times_s.get) and not found.rejected
    assert select.immediate(problem, database) is found.winner
    assert database.winner(small_problem(width=7)) is None


@pytest.mark.parametrize("into", [False, True])
def test_find_rejects_what_is_wrong_or_fails(add, into):
    def one_element(y):
        y[0, -1, -1, 2] += 0.01
        return y

    add("one element", run=spoiled(one_element))
    add("nan", run=spoiled(lambda y: y.fill_(torch.nan)))
    add("shape", run=spoiled(lambda y: y[:, 1:]))
    add("raises", run=spoiled(lambda y: 1 / 0))
    add("does nothing", run=lambda self, problem, x, packed, out: problem.output(out))
    answers = []
    add("keeps", run=spoiled(lambda y: answers.append(y) or y))
    add("stale", run=lambda *_: answers[-1])
    found = find.find(small_problem(into=into), Database(None))
    assert set(found.rejected) == {"one element", "nan", "shape", "raises", "does nothing", "stale"}
    assert "ZeroDivisionError" in found.rejected["raises"] and len(found.times_s) == 5


def test_the_check_passes_every_solver_and_sees_wrong_statistics(device, dtype):
    for changes in [
        {"epilogue": "residual"},
        {"epilogue": "residual", "shortcut": 16, "outputs": 8},
        {"epilogue": "norm", "upsample": True},
        {"groups": 2, "stride": (2, 1), "filter": (2, 3), "dilation": (2, 1), "batch": 2},
    ]:
        operands = Operands(small_problem(device=device, dtype=dtype, **changes))
        verifier = Verifier(operands)
        for solver in select.candidates(operands.problem, math.inf, prefer_dynamic=False):
            y, affine = operands.bind(solver)()
            assert verifier.why_wrong((y, affine)) == "", solver
            assert affine is None or "statistics" in verifier.why_wrong((y, 1.2 * affine))


def test_a_limit_leaves_out_what_does_not_fit(add):
    def greedy(self, *arguments):
        scratch = torch.empty(10**6)  # as a library's own would be
        return Im2col.run(self, *arguments) + 0 * len(scratch)

    add("greedy", run=greedy)
    problem, database = small_problem(), Database(None)
    limit_bytes = SOLVERS["winograd"].workspace_bytes(problem) - 1
    assert SOLVERS["greedy"].workspace_bytes(problem) <= limit_bytes + 2000
    found = find.find(problem, database, limit_bytes + 2000)
    assert "scratch memory" in found.rejected["greedy"]
    found = find.find(problem, database, limit_bytes)
    assert "winograd" not in {*found.times_s, *found.rejected}

    database.record(problem, "winograd", 1.0)
    assert select.immediate(problem, database, limit_bytes).name == "vendor"
    with pytest.raises(
        ValueError, match="5×6, 8→4 within 0 B of workspace: the least is 480 bytes"
    ):
        select.immediate(small_problem(into=True), database, 0)


def test_hybrid_times_only_dynamic_solvers_and_only_on_a_miss(add):
    static = add("static", dynamic=False)
    problem, database = small_problem(), Database(None)
    missed = find.hybrid(problem, database)
    assert missed.times_s and "static" not in missed.times_s
    assert find.hybrid(problem, database) == find.Found(missed.winner)
    assert "static" in find.find(problem, database).times_s
    database.record(problem, "static", 1.0)
    assert find.hybrid(problem, database).winner is select.immediate(problem, database) is static


def test_immediate_runs_nothing_and_guesses_among_dynamic_solvers(add, monkeypatch):
    add("static", dynamic=False, cost=lambda self, problem: 0.0)
    for solver in SOLVERS.values():
        monkeypatch.setattr(solver, "run", None)
    database, wide = Database(None), {"height": 32, "width": 32, "inputs": 128, "outputs": 128}
    database.record(small_problem(), "from a later release", 1.0)
    for changes, name in [
        ({}, "vendor"),
        ({"upsample": True}, "folded upsample"),
        ({"filter": (1, 1), "padding": (0, 0)}, "matmul"),
        (wide, "winograd"),
        ({**wide, "stride": (2, 2)}, "vendor"),
    ]:
        assert select.immediate(small_problem(**changes), database).name == name


@pytest.mark.parametrize(
    ("card", "triton", "plain", "upsampling"),
    [
        ("Ada", True, "vendor", "folded upsample"),
        ("Hopper", True, "triton, TMA", "triton, TMA"),
        ("Hopper", False, "vendor", "folded upsample"),
        ("AMD", True, "triton", "triton"),  # MIOpen would stall on every new size
        ("AMD", False, "im2col", "winograd"),
    ],
)
def test_the_guess_on_a_gpu(monkeypatch, card, triton, plain, upsampling):
    monkeypatch.setattr(devices, "is_hopper", lambda device: card == "Hopper")
    monkeypatch.setattr(devices, "runs_triton", lambda device: triton)
    monkeypatch.setattr(devices, "shared_bytes", lambda device: 227 * 1024)
    for name in LIBRARY:
        monkeypatch.setattr(SOLVERS[name], "dynamic", card != "AMD")
    layer = {"device": torch.device("cuda", 0), "dtype": torch.bfloat16, "inputs": 512}
    for upsample, name in [(False, plain), (True, upsampling)]:
        problem = small_problem(**layer, outputs=512, upsample=upsample, epilogue="norm")
        assert select.immediate(problem, Database(None)).name == name


@settings(max_examples=150)
@given(
    st.fixed_dictionaries(
        dict.fromkeys(["batch", "height", "width", "inputs", "outputs"], st.integers(1, 600))
        | dict.fromkeys(["into", "channels_first"], st.booleans())
    ),
    st.sampled_from([{}, {"upsample": True}, {"filter": (1, 1), "padding": (0, 0)}, {"groups": 2}]),
    st.sampled_from(["", *SOLVERS]),
    st.booleans(),
    st.booleans(),
)
def test_the_skip_changes_no_answer(monkeypatch, sizes, geometry, winner, rocm, triton):
    monkeypatch.setattr(devices, "runs_triton", lambda device: triton)
    for name in LIBRARY:
        monkeypatch.setattr(SOLVERS[name], "dynamic", not rocm)
    problem, database = small_problem(**sizes, **geometry), Database(None)
    database.record(problem, winner, 1.0)
    answers = {}
    for mode in ("immediate", "find"):
        answers[mode] = select.workspace_bytes(problem, database, mode)
        assert answers[mode] == select.workspace_bytes(problem, database, mode, skip=False)
    every = select.candidates(problem, math.inf, prefer_dynamic=False)
    assert answers["find"] == max(solver.workspace_bytes(problem) for solver in every)
    chosen_bytes = select.immediate(problem, database).workspace_bytes(problem)
    assert chosen_bytes <= answers["immediate"] <= answers["find"]


def test_the_skip_asks_nothing_of_a_solver_that_never_needs_workspace(add):
    add("never", may_need_workspace=False, is_applicable=lambda self, problem: 1 / 0)
    assert select.workspace_bytes(small_problem(), Database(None), "immediate") > 0
    with pytest.raises(ZeroDivisionError):
        select.workspace_bytes(small_problem(), Database(None), "immediate", skip=False)
