import json
import sys

import pytest
from helpers import run

import labkit

SUITE = """
import os, torch, labkit
print("from Python"); os.write(1, b"from C")
mine = labkit.Suite(
    "mine", [{"n": 4}, {"n": 8}, {"n": 9}], lambda n: torch.randn(n),
    {"[/b] :x:": torch.relu, "abs": torch.abs}, device="cpu", filler="none", max_time_s=0.01,
)
"""
WITHOUT_JUPYTER = """
import sys
for name in "IPython ipykernel ipywidgets jupyterlab nbconvert nbformat papermill plotly".split():
    sys.modules[name] = None
from labkit.cli.app import main
"""
SUITES = "matmul", "memory", "decode"  # the notebooks' tests run all of them
SOME_SUITES = f"""
import triton.language
for suite in {SUITES}:
    sys.argv[1:] = "run", suite, "--quick", "--json"
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, suite
    print(end="\\0", flush=True)
"""


@pytest.fixture
def main(tmp_path, command):
    """`command`, beside mine.py."""
    (tmp_path / "mine.py").write_text(SUITE)
    (tmp_path / "broken.py").write_text("\n1 / 0")
    (tmp_path / "empty.py").touch()
    (tmp_path / "t.folded").write_text("main;[b]\x1b[2J 3\nmain 1\n")
    return command


def test_json_is_all_that_standard_output_holds(main):
    status, out, err = main("run mine.py --case n=8 --store s.db --json")
    right, wrong = json.loads(out, parse_constant=pytest.fail)
    assert (status, right["case"], right["status"]) == (1, "n=8", "ok") and "[1/1] n=8" in err
    assert (wrong["status"], wrong["median_s"], wrong["speedup"]) == ("wrong", None, None)
    assert labkit.Store("s.db").results()["median_s"][0] == right["median_s"]


def test_the_flame_command_reads_a_trace(main, tmp_path):
    status, out, _ = main("flame t.folded --json -o t.html")
    frames = [
        {"name": "[b]\x1b[2J", "self": 3, "total": 3},
        {"name": "main", "self": 1, "total": 4},
    ]
    assert (status, json.loads(out)["unit"], json.loads(out)["frames"]) == (0, "samples", frames)
    assert (tmp_path / "t.html").read_text().startswith("<!DOCTYPE html>")
    assert "[b]\\x1b[2J" in main("flame t.folded")[1]


def test_the_replay_command_reads_a_trace(main, tmp_path):
    (tmp_path / "t.csv").write_text("id,lower,upper,size\na,0,2,100\nb,1,3,20\nc,2,4,90\n")
    status, out, _ = main("replay t.csv --quick --json")
    facts = json.loads(out, parse_constant=pytest.fail)
    assert [facts[key] for key in ("allocations", "peak_live_bytes", "planned_bytes")] == [
        3,
        120,
        120,
    ]
    assert status == 0 and [row["status"] for row in facts["policies"]] == ["ok"] * 6
    assert "a static plan needs 120 B" in main("replay t.csv --quick")[1]


def test_run_stores_profiles_when_asked(main):
    assert main("run mine.py --case n=8 --profile")[0] == 1
    assert list(labkit.Store().profiles()["variant"]) == ["[/b] :x:"]


def test_run_prints_a_table_of_results(main):
    status, out, _ = main("run mine.py --quick")
    assert status == 1 and "[/b] :x:" in out and "n=8, abs: its output has a relative error" in out
    assert "n=9" not in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run nothing", "techniques, tiling, video or a .py file"),
        ("run absent.py", "no file absent.py"),
        ("run broken.py", "broken.py, line 2: ZeroDivisionError"),
        ("run empty.py", "no labkit.Suite"),
        ("run matmul --quick --case n=5", "no case 'n=5'; it has dtype="),
        ("run matmul --store mine.py", "not a database"),
        ("run matmul --fast", "--fast"),
        ("run matmul --timeout 5", "needs isolation"),
        ("run matmul --isolate --timeout 0", "positive number"),
        ("run matmul --threshold 5", "needs --against"),
        ("run matmul --against main", "no pin, run, store or git commit"),
        ("run mine.py --ray local --profile", "leave out --ray"),
        ("run absent.py --ray local", "no file absent.py"),
        ("history --store absent.db", "no store absent.db"),
        ("history --suite absent", "no suite 'absent'"),
        ("history --case n=1", "no case 'n=1'"),
        ("history --by torch", "time, commit"),
        ("history -o h.csv", "an .html file"),
        ("history --json runs", "after the command"),
        ("history pin", "no run to pin"),
        ("history merge absent.db", "no file absent.db"),
        ("history merge mine.py", "not a database"),
        ("history import mine.py", "not valid JSON"),
        ("history export a.xlsx", ".csv or a .parquet"),
        ("history export a.csv", "no results"),
        ("schedule", "install, list, remove, run or systemd"),
        ("schedule run mine.py", "not valid TOML"),
        ("run", "argument"),
        ("walk", "walk"),
        ("report nothing -o r.html", "no notebook 'nothing'"),
        ("report matmul -o mine.py", "an .html file"),
        ("report matmul -o mine.py/r.html", "cannot write"),
        ("report matmul -p quik 1 -o r.html", "no parameter 'quik'; it takes quick"),
        ("report matmul -p quick -o r.html", "a name and a value"),
        ("flame absent.json", "no file absent.json"),
        ("flame .", "not a regular file"),
        ("flame mine.py", "line 2 is not a folded stack"),
        ("flame t.folded --by device", "weighed by samples"),
        ("flame t.folded -o t.svg", "ends in .html"),
        ("flame t.folded -o ./t.folded", "overwrite the trace"),
        ("flame t.folded -o mine.py/t.html", "cannot write"),
        ("replay mobilenet", "the shipped traces are esrgan, mobilenetv2"),
        ("replay mine.py", "neither a GPGMM capture nor a CSV"),
        ("replay esrgan --device tpu", "not a device"),
        ("lab --dir mine.py", "cannot put the notebooks"),
    ],
)
def test_bad_input_exits_2_with_one_line(main, line, cause):
    status, out, err = main(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_run_needs_neither_jupyter_nor_plotly():
    """In one process, since importing and measuring the ceilings take longer than a suite."""
    done = run(command=[sys.executable, "-c", WITHOUT_JUPYTER + SOME_SUITES])
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr
    for suite, rows in zip(SUITES, done.stdout.split("\0")[:-1], strict=True):
        assert {row["status"] for row in json.loads(rows)} - {"skipped"} == {"ok"}, suite


@pytest.mark.parametrize("line", ["lab", "report matmul -o r.html"])
def test_notebook_commands_name_the_missing_package(tmp_path, line):
    command = [sys.executable, "-c", f"{WITHOUT_JUPYTER}main()"]
    done = run(*line.split(), command=command, cwd=tmp_path)
    assert done.returncode == 2 and "not installed" in done.stderr


def test_escape_codes_in_a_suite_never_reach_the_terminal(command, tmp_path):
    (tmp_path / "op.py").write_text(
        "import labkit, torch\nX = 'a\\x1b[2Jb'\n"
        "suite = labkit.Suite(X, [{'n': X}], lambda n: torch.rand(8), {X: abs}, note=X)\n"
    )
    for line in ("run op.py", "history", "history runs", "run op.py --case other"):
        printed = "".join(command(line)[1:])
        assert "\x1b" not in printed and r"a\x1b[2Jb" in printed.replace("u001b", "x1b"), line


def test_a_shipped_suite_takes_options_and_a_choice_of_variants(main):
    line = "run matmul --quick -p shapes 8x4x2 -p dtype fp32 --variant matmul --json"
    status, out, _ = main(line)
    (row,) = json.loads(out)
    assert (status, row["variant"], row["case"]) == (0, "matmul", "dtype=fp32,k=4,m=8,n=2")
    assert "an option of matmul must be one of shapes, dtype" in main("run matmul -p size 8")[2]
    assert "a file has none" in main("run mine.py -p n 8")[2]
