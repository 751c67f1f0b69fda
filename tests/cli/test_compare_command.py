import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import small_suite
from typer.testing import CliRunner

import labkit
from labkit.bench import reproduce
from labkit.cli.app import app
from labkit.results.compare import export

NAMES = ["--baseline", "before", "--candidate", "after"]


@pytest.fixture(autouse=True)
def _table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my times.csv").write_text("op,n,before_ms,after_ms\n=a,10,8,1\n[b],9000000,1,2\n")


def printed(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_terminal_json_and_files_agree():
    text = printed("compare", "my times.csv", *NAMES, "-o", "out.csv")
    assert "2.00×" in text and "[b]" in text and "warning: Tiny cases" in text
    facts = json.loads(printed("compare", "my times.csv", *NAMES, "--json", "--by", "op"))
    assert facts["geomean"] == pytest.approx(2) and facts["geomean_low"] is None
    assert facts["by"]["op"]["[b]"]["regressions"] == 1
    assert "\"'=a" in Path("out.csv").read_text()


def test_the_markdown_ends_in_the_command_that_gives_it():
    text = labkit.compare("my times.csv", "before", "after").to_markdown(by="op")
    assert printed(*shlex.split(text.splitlines()[-2])[1:]) == text


def test_the_direction_is_printed_and_the_flags_reach_the_reader():
    Path("t.csv").write_text("seed,v,score\n7,before,8\n9,before,8\n11,after,2\n13,after,2\n")
    flags = ["compare", "t.csv", *NAMES, "--ignore", "seed"]
    assert "4.00×" in printed(*flags) and "lower is better" in printed(*flags)
    facts = json.loads(printed(*flags, "--better", "higher", "--json"))
    assert (facts["geomean"], facts["higher_is_better"]) == (0.25, True)


def test_the_input_is_never_replaced():
    with pytest.raises(ValueError, match="would replace"):
        printed("compare", "my times.csv", *NAMES, "-o", "./my times.csv")


def test_compare_reads_a_store_and_a_selection_of_its_rows():
    table = small_suite({"before": abs, "after": abs}, [{"n": 1}, {"n": 2}]).run(store="s.sqlite")
    text = labkit.compare(table, "before", "after").to_markdown()
    assert printed(*shlex.split(text.splitlines()[-2])[1:]) == text
    assert "```" not in labkit.compare(table[:2], "before", "after").to_markdown()


def test_the_markdown_names_the_device_and_torch_and_no_local_folder(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "my private folder").mkdir()
    (here := tmp_path / "project").mkdir()
    monkeypatch.chdir(here)
    paths = [str(elsewhere / "vae.pt"), "/v1/users/me", str(here / "own.pt")]
    variants, cases = {"before": len, "after": len}, [{"file": path} for path in paths]
    table = small_suite(variants, cases, inputs=lambda file: file).run(store=elsewhere / "s.sqlite")
    labkit.Store(elsewhere / "s.sqlite").export(elsewhere / "s.csv")
    for source, name in [(table, "s.sqlite"), (elsewhere / "s.csv", "s.csv")]:
        text = labkit.compare(source, "before", "after").to_markdown()
        assert export.escaped(f"Measured on {table['device'][0]}") in text
        assert f"torch {torch.__version__}" in text
        assert "private" not in text and tmp_path.name not in text.replace("\\", "")
        assert all(f"| {case} |" in text for case in ("vae.pt", "/v1/users/me", "own.pt"))
        assert name in shlex.split(text.splitlines()[-2])


def test_a_suite_without_a_file_is_read_from_the_default_store(command):
    assert "give a file" in command("compare", *NAMES)[2]
    assert "no results yet" in command("compare --suite small", *NAMES)[2]
    text = labkit.compare(
        small_suite({"before": abs, "after": abs}).run(), *NAMES[1::2]
    ).to_markdown()
    assert text.splitlines()[-2].startswith("labkit compare --suite=small ")
    assert json.loads(command("compare --suite small --json", *NAMES)[1])["cases"] == 2


def test_a_shipped_suites_command_measures_it_again():
    quick = labkit.suites.matmul(quick=True)
    assert reproduce.command(quick, quick.cases, None).startswith("labkit run matmul --quick ")
    suite = labkit.suites.matmul(shapes="8x8x8", dtype="fp32", quick=True)
    cases = [*suite.cases, {"m": 4, "k": 2, "n": 3, "dtype": "fp32"}]
    measure, compare = reproduce.command(suite, cases, None).splitlines()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(measure, shell=True, check=True, env={**os.environ, "PATH": path})
    assert list(labkit.Store(compare.split()[-1]).results()["params"][::2]) == cases
