import collections
import math

import pandas as pd
import pytest

import labkit
from labkit import devices, package_data
from labkit.ops.interpolate import gather, resize_plan
from labkit.results.cases import case_id, parse
from labkit.results.compare.case_size import size_of


def test_the_grid_leaves_no_cell_out_and_the_recorded_run_has_it_all():
    cases = labkit.suites.interpolate().cases
    kinds = collections.Counter((case["mode"], case["rank"]) for case in cases)
    assert len(kinds) == 10 and set(kinds.values()) == {2 * 3 * 2 * 3 * 3}
    for case in cases:
        elements = size_of(case).elements
        assert any(0.9 < elements / size < 1.1 for size in (30e3, 1e6, 50e6))
        assert all(int(side).bit_count() > 1 for side in case["shape"].split("x")[2:])
    recorded = labkit.Store(package_data.RECORDED / "gpu.sqlite").results("interpolate")
    assert sorted(recorded["case"]) == sorted(2 * list(map(case_id, cases)))


def test_a_run_checks_both_directions_and_marks_what_pytorch_did():
    suite = labkit.suites.interpolate(
        modes="Nearest-Exact", dtypes="bf16", layouts="channels-last", scales=1.5, sizes="30k"
    )
    suite.cases = suite.cases[2:4]
    table = suite.run()
    assert set(table["status"]) == {"ok"} and (table["floor_s"] > 0).all()
    without_kernels = not devices.runs_triton(suite._device)
    assert list(table["delegated"]) == [False, True, False, without_kernels]
    result = labkit.compare(table, "PyTorch", "labkit")
    assert math.isfinite(result.geomean) and "own code" in " ".join(result.warnings)


def test_a_row_is_marked_as_delegated_only_if_none_of_labkits_kernels_ran(monkeypatch):
    ran = []
    for owner, name in [(resize_plan.Plan, "_launch"), (gather, "transposed")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, **k: ran.append(1) or real(*a, **k))
    suite = labkit.suites.interpolate(
        modes="nearest bicubic", dtypes="fp32", sizes="30k 1M", scales=2
    )
    cases = [case for case in suite.cases if case["rank"] == "4-D"]
    cases.append(cases[2] | {"scale": 2.05, "shape": "1x1x8x8"})  # PyTorch's gradient is wrong
    handed_over = []
    for case in cases:
        inputs = suite.inputs(**case)
        ran.clear()
        suite.variants["labkit"](**inputs)
        handed_over.append(not ran)
    table = suite._extended(pd.DataFrame({"variant": "labkit", "params": cases}))
    assert list(table["delegated"]) == handed_over
    assert handed_over[0] and not handed_over[-1]


def test_typed_shapes_and_wrong_options():
    suite = labkit.suites.interpolate()
    case = parse("1×3×50×70 scale=3", suite._like)
    assert suite.inputs(**case)["x"].shape == (1, 3, 17, 24)
    with pytest.raises(ValueError, match="needs a shape like"):
        suite.inputs(**parse("3x50", suite._like))
    with pytest.raises(ValueError, match="each of modes"):
        labkit.suites.interpolate(modes="area")
