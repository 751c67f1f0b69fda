"""The files that other programs write, and labkit itself."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import public_file, small_suite

import labkit

WIDE = pd.DataFrame({"op": ["add", "mul"], "n": 8, "old_ms": [4.5, 2], "new_ms": [1.5, 4]})
LONG = WIDE.rename(columns=lambda name: name.removesuffix("_ms")).melt(
    ["op", "n"], var_name="impl", value_name="time_ms"
)


def speedups(path, **options):
    return list(labkit.compare(path, "old", "new", **options).cases["speedup"])


@pytest.mark.parametrize("table", [WIDE, LONG, WIDE.set_index("op")], ids=["wide", "long", "index"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_every_json_of_pandas(tmp_path, table, orient):
    table.to_json(tmp_path / "t.json", orient=orient)
    assert speedups(tmp_path / "t.json") == pytest.approx([3, 0.5])


def test_a_workbook_with_a_title_a_merged_index_and_other_sheets(tmp_path):
    table = pd.concat([LONG, LONG.assign(n=9)]).set_index(["op", "n", "impl"]).sort_index()
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        table.to_excel(book, sheet_name="May", startrow=2, startcol=1)
        book.sheets["May"]["A1"] = "Our kernels"
    assert speedups(path) == pytest.approx([3, 3, 0.5, 0.5])
    with pd.ExcelWriter(path, mode="a") as book:
        WIDE[:1].to_excel(book, sheet_name="June")
    with pytest.raises(ValueError, match="'May', 'June' all have both names: choose with --sheet"):
        speedups(path)
    assert speedups(path, sheet="june") == pytest.approx([3])
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match=r"t\.xlsx: it is not a valid table"):
        speedups(path)


def test_the_csv_of_tritons_perf_report(tmp_path):
    text = "M,N,cuBLAS (TFLOPS),Triton (TFLOPS)\n256.000000,256.000000,4.096000,2.048000\n"
    (tmp_path / "matmul.csv").write_text(text + "512.000000,512.000000,26.200000,26.200000\n")
    result = labkit.compare(tmp_path / "matmul.csv", "cublas", "Triton")
    assert list(result.cases["speedup"]) == pytest.approx([0.5, 1])
    assert result.worst_case == "M=256 · N=256" and "4.096 TFLOPS" in result.to_markdown()


def test_the_json_of_hyperfine(tmp_path):
    path = public_file("peers/hyperfine_two.json")
    (case,) = labkit.compare(path, "sleep 0.2", "sleep 0.1").cases.to_dict("records")
    assert round(case["speedup"], 3) == 1.959 and case["verdict"] == "faster"
    assert case["candidate_s"] == pytest.approx(0.106525, abs=1e-6)
    report = json.loads(path.read_text())
    for at, each in enumerate(report["results"]):
        each |= {"parameters": {"delay": str(at)}, "memory_usage_byte": [4096 + at] * 3}
    report["results"][0]["exit_codes"][3] = 1
    (tmp_path / "failed.json").write_text(json.dumps(report))
    result = labkit.compare(tmp_path / "failed.json", "sleep 0.2", "sleep 0.1")
    assert "sleep 0.1 has the status" in result.cases["reason"].item()


def test_labkits_own_exports_give_the_stores_figures(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite = small_suite({"old": abs, "=new": abs}, [{"n": 1}, {"n": 2}])
    suite.run(), suite.run()
    results = (store := labkit.Store()).results()
    store.export("all.csv"), store.export("all.parquet")
    results.to_csv("frame.csv"), results.to_csv("german.csv", sep=";", decimal=",")
    results.to_json("frame.json", double_precision=15)
    wanted = labkit.compare(results, "old", "=new").cases
    for path in tmp_path.glob("*.[cpj]*"):
        cases = labkit.compare(path, "old", "=new").cases
        assert list(cases["case"]) == list(wanted["case"]), path
        assert list(cases["speedup"]) == pytest.approx(list(wanted["speedup"])), path
        assert cases["speedup_low"].isna().all() == (path.name == "all.csv"), path
    printed = command("run matmul --quick --json")[1]
    Path("run.json").write_text(printed)
    old, new = json.loads(printed)[:2]
    first = labkit.compare("run.json", old["variant"], new["variant"]).cases["speedup"][0]
    assert first == pytest.approx(new["speedup"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["C:\\xdata\\a.bin", "Größe 64×64 – “neu”", "\x1b[31m<$%^&*>"])
def test_a_cell_keeps_its_text(tmp_path, name, encoding):
    text = f"file,old (µs),new (µs)\n{name},4,2\n"
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode(encoding)))
    (case,) = labkit.compare(tmp_path / "t.csv.gz", "old", "new").cases.to_dict("records")
    assert (case["case"], case["baseline_s"]) == (name, 4e-6)
