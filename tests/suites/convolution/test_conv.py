import pytest
import torch
from helpers import small_suite

import labkit
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solvers.im2col import Im2col
from labkit.suites.convolution import workspace_query
from labkit.suites.convolution.conv_cases import case_of, problem_of

CPU = torch.device("cpu")
LINES = ["conv -n 2 -c 8 -H 9 -W 7 -k 4", "conv -n 2 -c 8 -H 9 -W 7 -k 4 -y 1 -x 1"]


def test_the_default_shapes_are_the_decoders():
    cases = labkit.suites.conv(size="256x128", device="cpu").cases
    assert len(cases) == 12 and sum(case.get("upsample", False) for case in cases) == 3
    assert cases[-1] == {"width": 256, "height": 128, "inputs": 128, "outputs": 3, "dtype": "fp32"}
    assert all(case_of(problem_of(case, CPU)) == case for case in cases)


def test_each_shape_has_a_winner_and_each_solver_its_workspace():
    table = labkit.suites.conv(commands=LINES, device="cpu", quick=True).run()
    for (_, rows), absent in zip(
        table.groupby("case", sort=False), ("matmul", "winograd"), strict=True
    ):
        timed = rows[rows["status"] == "ok"].set_index("variant")
        assert set(rows[rows["status"] != "ok"]["status"]) == {"skipped"}
        assert set(rows["variant"]) - set(timed.index) == {absent, "folded upsample"}
        assert list(timed.index[timed["winner"]]) == [timed["median_s"].idxmin()]
        assert rows["winner"].sum() == rows["default"].sum() == 1
        output_bytes = 4 * problem_of(rows["params"].iloc[0], CPU).out_elements
        im2col = timed.loc["im2col"]
        assert im2col["peak_bytes"] - output_bytes <= im2col["workspace_bytes"] > 0
    assert table["code_hash"].nunique() == table["variant"].nunique()


def test_a_wrong_solver_never_wins(monkeypatch):
    monkeypatch.setattr(Im2col, "run", lambda self, problem, *_: problem.output().zero_())
    table = labkit.suites.conv(commands=LINES[0], quick=True).run().set_index("variant")
    assert table.loc["im2col", "status"] == "wrong" and not table.loc["im2col", "winner"]


@pytest.mark.parametrize("epilogue", ["norm", "residual"])
def test_an_epilogue_is_checked_too(device, epilogue):
    suite = labkit.suites.conv(commands=LINES[0], dtype="fp32", device=device, quick=True)
    suite.cases = [{**suite._like, "width": 4, "height": 3, "epilogue": epilogue, "upsample": True}]
    suite.variants = {name: suite.variants[name] for name in list(suite.variants)[:6]}
    table = suite.run()
    assert set(table["status"]) == {"ok", "skipped"}, list(table["reason"])


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"kernel": 3}, "has no 'kernel'"),
        ({"stride": 1.5}, "whole number"),
        ({"upsample": True, "filter": 5}, "plain 3×3"),
        ({"layout": "nchw", "epilogue": "norm"}, "only with the layout nhwc"),
    ],
)
def test_a_bad_typed_case_is_a_row_with_its_reason(typed, cause):
    suite = labkit.suites.conv(commands=LINES[0], quick=True)
    suite.cases = [suite._like | typed]
    table = suite.run()
    assert all(cause in reason for reason in table["reason"]) and not table["winner"].any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": "20x16"}, "multiples of 8"),
        ({"size": 512}, "such as"),
        ({"size": "64x64", "commands": LINES}, "not both"),
        ({"batch": 0}, "from 1 up"),
        ({"dtype": "half"}, "fp32, bf16, fp16"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        labkit.suites.conv(**options)


def test_the_query_study_gives_the_share_and_sees_a_false_flag(monkeypatch):
    cases = labkit.suites.conv(commands=LINES, quick=True).cases
    study = workspace_query.study(cases, CPU, 0.01)
    assert list(study["mode"]) == ["immediate"] * 2 + ["find"] * 2 and study["same_answers"].all()
    assert list(study["saved"]) == pytest.approx(list(study["share"] * (1 - 1 / study["speedup"])))
    for solver in SOLVERS.values():
        monkeypatch.setattr(solver, "may_need_workspace", False)
    assert not workspace_query.study(cases[:1], CPU, 0.01)["same_answers"].any()


def test_other_suites_have_no_query():
    pytest.importorskip("ipywidgets")  # a GPU box has none
    with pytest.raises(ValueError, match="not 'small'"):
        labkit.Lab(small_suite(), headless=False).workspace_query()
