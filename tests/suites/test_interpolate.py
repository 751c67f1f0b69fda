import collections
import math

import pytest

import labkit
from labkit import _shipped
from labkit.results._cases import case_id, parse
from labkit.results._elements import size_of


def test_the_grid_leaves_no_cell_out_and_the_recorded_run_has_it_all():
    cases = labkit.suites.interpolate().cases
    kinds = collections.Counter((case["mode"], case["rank"]) for case in cases)
    assert len(kinds) == 10 and set(kinds.values()) == {2 * 3 * 2 * 3 * 3}
    for case in cases:
        elements = size_of(case).elements
        assert any(0.9 < elements / size < 1.1 for size in (30e3, 1e6, 50e6))
        assert all(int(side).bit_count() > 1 for side in case["shape"].split("x")[2:])
    recorded = labkit.Store(_shipped.RECORDED / "gpu.sqlite").results("interpolate")
    assert sorted(recorded["case"]) == sorted(2 * list(map(case_id, cases)))


def test_a_run_checks_both_directions_and_marks_what_pytorch_did():
    suite = labkit.suites.interpolate(
        modes="Nearest-Exact", dtypes="bf16", layouts="channels-last", scales=1.5, sizes="30k"
    )
    suite.cases = suite.cases[2:4]
    table = suite.run()
    assert set(table["status"]) == {"ok"} and (table["floor_s"] > 0).all()
    on_cpu = suite._device.type == "cpu"
    assert list(table["delegated"]) == [False, on_cpu, False, False]
    result = labkit.compare(table, "PyTorch", "labkit")
    assert math.isfinite(result.geomean) and ("own code" in " ".join(result.warnings)) == on_cpu


def test_typed_shapes_and_wrong_options():
    suite = labkit.suites.interpolate()
    case = parse("1×3×50×70 scale=3", suite._like)
    assert suite.inputs(**case)["x"].shape == (1, 3, 17, 24)
    with pytest.raises(ValueError, match="needs a shape like"):
        suite.inputs(**parse("3x50", suite._like))
    with pytest.raises(ValueError, match="each of modes"):
        labkit.suites.interpolate(modes="area")
