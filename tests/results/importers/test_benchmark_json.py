import json

import pytest
from helpers import public_file

import labkit


def imported(path, **options):
    store = labkit.Store()
    assert store.import_json(path, **options) > 0 == store.import_json(path, **options)
    return store.results()


def test_google_benchmark():
    table = imported(public_file("traces/google_benchmark.json"), commit="abc")
    assert list(table["case"]) == ["name=fib_10", "name=fib_20"] and set(table["suite"]) == {
        "a.out"
    }
    assert list(table["median_s"]) == pytest.approx([214.98980114547953e-9, 27455.600415007055e-9])
    assert table["low_s"].isna().all() and table["environment"][0]["commit"] == "abc"
    assert table["measured_at"][0] == "2019-11-29T21:26:59.000+00:00"


def test_pytest_benchmark():
    table = imported(public_file("traces/pytest_benchmark.json"))
    medians_s = [1.4376e-07, 2.8053e-05, 0.003471104, 2.00512484]
    assert list(table["median_s"]) == pytest.approx(medians_s, rel=1e-4)
    assert list(table["n"]) == [68536, 20025, 122, 5]
    assert list(map(len, table["samples_s"])) == [0, 0, 0, 5]  # the others' are cut short
    assert table["environment"][0]["commit"].startswith("b8e9e2a") and "i5" in table["device"][0]


def test_nvbench(command):
    path = public_file("traces/nvbench_axes.json")
    table = imported(path)
    assert dict(table["status"].value_counts()) == {"ok": 88, "skipped": 38}
    assert [table["median_s"].sum(), table["median_s"].max()] == pytest.approx(
        [0.083849159, 0.006661228]
    )
    assert set(table["device"]) == {"Quadro GV100", "Quadro GP100"}
    assert {"benchmark": "copy_sweep_grid_shape", "BlockSize": 64, "NumBlocks": 64} in list(
        table["params"]
    )
    assert len(labkit.Store().runs()) == 1 and "Quadro GP100" in command("history --device gp")[1]
    assert "one name would mix" in command("history import --device X", path)[2]


def google(*entries, date="2026-03-01T12:00:00+02:00"):
    return {"context": {"date": date}, "benchmarks": list(entries)}


def test_repetitions_aggregates_and_failures(tmp_path):
    def entry(name, time, **more):
        return {"name": name, "run_name": name, "real_time": time, "time_unit": "ms", **more}

    document = google(
        *(entry("a", time) for time in (1, 2, 9)),
        *(entry(name, 4, aggregate_name="mean") for name in "ab"),
        entry("b", 3, aggregate_name="median"),
        entry("b", 0.5, aggregate_name="cv"),
        {"name": "a_BigO", "aggregate_name": "BigO", "real_coefficient": 1},
        entry("c", 0, error_occurred=True, error_message="no GPU"),
        entry("d", 0, skipped=True),
    )
    (path := tmp_path / "g.json").write_text(json.dumps(document))
    table = imported(path, suite="mine")
    assert (
        list(table["status"]) == ["ok", "ok", "error", "skipped"] and table["reason"][2] == "no GPU"
    )
    assert list(table["median_s"][:2]) == [0.002, 0.003] and table["low_s"][0] < 0.002
    assert table["measured_at"][0].startswith("2026-03-01T10:00")
    path.write_text(json.dumps(document, indent=2), encoding="utf-16", newline="\r\n")
    assert labkit.Store().import_json(path) == 0


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "no report of Google Benchmark"),
        (google(), "no benchmarks"),
        (google({"name": "a", "real_time": 1}, {"name": "b"}), "'real_time' is missing"),
        (google({"name": "a", "real_time": -1}), "not a time"),
        (google({"name": "a", "real_time": 1, "time_unit": "ticks"}), "not a unit"),
        (google({"name": "a", "real_time": 1}, date="yesterday"), "yesterday"),
        (google(3), "not a whole report"),
    ],
)
def test_a_wrong_file_adds_nothing(tmp_path, document, cause):
    (tmp_path / "g.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=rf"g\.json: .*{cause}"):
        labkit.Store().import_json(tmp_path / "g.json")
    assert labkit.Store().results().empty
