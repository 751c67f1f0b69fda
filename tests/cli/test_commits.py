"""`--against REF`, `--commits` and `bisect` on real repositories.

The op sleeps, and a slow one ten times as long, so that no verdict depends on the machine's speed.
"""

import json
import os
import signal
import subprocess
import tempfile
from unittest import mock

import psutil
import pytest
from helpers import AWKWARD, LABKIT, is_gone, wait_until
from repositories import Repo, fork_in_place_of_starting

import labkit

FAST, SLOW = 0.0005, 0.005
OP = "import time\ndef op(x):\n    time.sleep({})\n    return x + 1\n"
SUITE = """
import labkit, torch
suite = labkit.Suite(
    "mine", {cases}, {inputs}, {variants}, device="cpu", filler="none", max_time_s=0.001, {more}
)
"""
WIDE = "--threshold 150"


def suite(head="from package import op", **parts):
    usual = {"cases": "[{'n': 8}]", "inputs": "lambda n: torch.ones(n)", "variants": "{'v': op}"}
    return head + SUITE.format(**usual | {"more": ""} | parts)


def package(sleep_s, more=""):
    return {"src/package/__init__.py": OP.format(sleep_s) + more}


@pytest.fixture
def repo(tmp_path, command, monkeypatch):
    """Its package is installed as editable. The temporary folder must be empty afterwards."""
    repo = Repo(tmp_path / "a repo")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.syspath_prepend(repo.root / "src")
    monkeypatch.chdir(repo.root)
    fork_in_place_of_starting(monkeypatch)
    yield repo
    assert not list(scratch.glob("labkit*"))


def against(command, *options):
    """The status, and each row's outcome, at the first look."""
    with mock.patch("labkit.cli.handlers.against._RERUNS", 0):
        status, out, err = command(f"run bench.py --against main --json {WIDE}", *options)
    assert out, err
    words = [
        row["not_compared"] or "slower" * row["regressed"] or "faster" * row["improved"] or "same"
        for row in json.loads(out)
    ]
    return status, *words


def test_bisect_names_the_commit_and_leaves_uncommitted_work_alone(repo, command):
    commits = [
        repo.commit(
            package(FAST if at < 5 else SLOW, f"V = {at}" + "(" * (at == 3)), f"Change {at}"
        )
        for at in range(8)
    ]
    repo.write(package(FAST) | {"staged.txt": "work"})
    repo.git("add", "staged.txt")
    repo.write({"bench.py": suite(cases="{'n': [8, 16]}")})
    before = repo.contents()
    status, out, err = command(f"bisect bench.py main~7 main --json {WIDE}")
    facts = json.loads(out)
    assert (status, facts["commit"], facts["subject"]) == (0, commits[5], "Change 5"), err
    assert facts["skipped"] == [commits[3]] and "Change 3: skipped, since bench.py, line 1" in err
    assert repo.contents() == before and labkit.Store().results().empty


def test_bisect_goes_into_a_merged_branch(repo, command):
    repo.commit(package(FAST))
    repo.git("switch", "--quiet", "--create", "feature")
    repo.commit({"a": ""})
    culprit = repo.commit(package(SLOW), "\x1b[2J" + AWKWARD)
    repo.commit({"b": ""})
    repo.git("switch", "--quiet", "main")
    good = repo.commit({"c": ""})
    repo.git("merge", "--quiet", "--no-edit", "feature")
    repo.write({"bench.py": suite()})
    status, out, _ = command(f"bisect bench.py {good} main {WIDE}")
    assert status == 0 and f"is:\n  {culprit[:7]} \\x1b[2J{AWKWARD}\nIt made n=8, v" in out


def test_bisect_says_when_it_cannot_name_a_commit(repo, command):
    repo.commit(package(FAST))
    wrong = repo.commit(package(SLOW, "op = lambda x: x"))
    repo.commit(package(SLOW))
    repo.commit({"a": ""})
    repo.write({"bench.py": suite(more="reference=lambda x: x + 1")})
    status, out, err = command(f"bisect bench.py main~3 main --json {WIDE}")
    facts = json.loads(out)
    assert (status, facts["commit"], facts["suspects"][0]) == (1, None, wrong)
    assert err.endswith("labkit: commits that do not run hide which commit it is\n")
    status, _, err = command(f"bisect bench.py main~1 main {WIDE}")
    assert status == 1 and err.endswith("main is not over 150% slower than main~1\n")


def test_before_and_after_are_markdown_with_gains_too(repo, command):
    ops = "import time\ndef a(x): time.sleep({}); return x\ndef b(x): time.sleep({}); return x\n"
    old = repo.commit({"src/package.py": ops.format(FAST, SLOW)})
    repo.write({"src/package.py": ops.format(SLOW, FAST)})
    repo.write({"bench.py": suite("from package import *", variants=f"{{'a': a, {AWKWARD!r}: b}}")})
    before = repo.contents()
    status, out, err = command(f"run bench.py --against main --markdown {WIDE}")
    title, table, conditions = out.strip().split("\n\n")
    assert title == f"**Against main ({old[:7]}): 1 faster, and 1 slower or failed, of 2 results**"
    assert [line.split()[-2] for line in table.splitlines()[2:]] == ["slower", "faster"]
    assert "torch 2." in conditions and "<img" not in out and str(repo.root.parent) not in out
    assert status == 1 and err.count("Again: n=8") == 2 and repo.contents() == before
    results = labkit.Store().results()
    assert {each["dirty"] for each in results["environment"]} == {True}
    assert all(len(row.samples_s) == row.n == len(row.rounds) for row in results.itertuples())


def test_a_pin_comes_before_a_branch_of_its_name(repo, command):
    repo.commit(package(SLOW) | {"bench.py": suite(OP.format(FAST))})
    assert command("run bench.py")[0] == command("history pin main")[0] == 0
    assert "against_commit" not in command(f"run bench.py --against main --json {WIDE}")[1]


MODEL = "import torch, time\nclass Net(torch.nn.Module):\n    def forward(self, x):\n"
MODEL += "        time.sleep({})\n        return x + 1\n"
OF_A_MODEL = {"inputs": "lambda n: (Net(), torch.ones(n))", "variants": "{'v': lambda m, x: m(x)}"}
WIDER = {"cases": "[{'n': 8, 'k': 2}]", "inputs": "lambda n, k: torch.ones(n, k)"}


@pytest.mark.parametrize(
    ("then", "now"),
    [
        pytest.param({"bench.py": suite(OP.format(SLOW))}, suite(OP.format(FAST)), id="op in file"),
        pytest.param(
            {"bench.py": suite("import package\n" + OP.format(SLOW))},
            suite("import package\n" + OP.format(FAST), **WIDER),
            id="op in file, with other inputs",
        ),
        pytest.param(
            {"bench.py": suite(MODEL.format(SLOW), **OF_A_MODEL)},
            suite(MODEL.format(FAST), **OF_A_MODEL),
            id="model in file",
        ),
        pytest.param(
            {"bench.py": suite(OP.format(SLOW))}, suite("from newer import op"), id="op moved out"
        ),
        pytest.param({"bench.py": suite(variants="{'w': abs}")}, suite(), id="new variant"),
        pytest.param({"bench.py": ""}, suite(), id="no suite then"),
        pytest.param({}, suite(cases="'shapes.csv'"), id="new file of cases"),
        pytest.param({}, suite(more="isolate=True"), id="isolated"),
        pytest.param(
            {}, suite("def op(x):\n    import package\n    return package.op(x)"), id="late import"
        ),
        pytest.param(
            {}, suite("exec(open('src/package/__init__.py').read())"), id="source by name"
        ),
    ],
)
def test_each_commits_own_code_runs_under_a_newer_suite_file(repo, command, then, now):
    repo.commit(package(SLOW) | then)
    repo.write(package(FAST) | {"bench.py": now, "newer.py": OP.format(FAST), "shapes.csv": "n\n8"})
    assert against(command) == (0, "faster")


@pytest.mark.parametrize(
    ("then", "now", "words"),
    [
        ({}, suite(OP.format(FAST)), "today's uses none of its code"),
        ({"bench.py": OP.format(SLOW)}, suite(OP.format(FAST)), "today's uses none of its code"),
        ({"bench.py": "import package\n("}, suite(), "at main: bench.py"),
        ({}, suite("from newer import op"), "No module named 'newer'"),
        ({}, suite("import os, runpy\n" + "LOAD"), "it loads today's newer.py"),
    ],
    ids=["no file", "no suite", "a broken file", "no module", "loaded by its path"],
)
def test_todays_code_is_never_timed_as_the_commits(repo, command, then, now, words):
    load = f"""import importlib.util as u, sys, package
spec = u.spec_from_file_location('newer', {str(repo.root / "newer.py")!r})
sys.modules['newer'] = newer = u.module_from_spec(spec); spec.loader.exec_module(newer)
op = newer.op"""
    repo.commit(package(SLOW) | then)
    repo.write({"bench.py": now.replace("LOAD", load), "newer.py": OP.format(FAST)})
    status, _, err = command("run bench.py --against main")
    assert status == 2 and words in err.splitlines()[-1] and "labkit-commits" not in err


STARTS = """import subprocess, sys, torch
def op(x):
    return x + int(subprocess.check_output({}))
"""


@pytest.mark.parametrize(
    ("child", "words"),
    [
        ("[sys.executable, '-c', 'import package']", "[0] is 3 for 2"),
        ("['tool']", "[0] is 3 for 2"),
        ("[sys.executable, {file!r}]", "it runs today's src/package.py"),
    ],
    ids=["an import", "a program on the PATH", "a script by its full path"],
)
def test_a_child_process_never_runs_todays_code(repo, command, monkeypatch, child, words):
    """Only today's code gives the right result, so the commit's row must not be timed."""
    monkeypatch.setenv("PYTHONPATH", str(repo.root / "src"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(repo.root / "src"), prepend=os.pathsep)
    head = STARTS.format(child.format(file=str(repo.root / "src/package.py")))
    repo.write({"src/tool": "#!/bin/sh\necho 2"})
    (repo.root / "src/tool").chmod(0o755)
    bench = suite(head, more="reference=lambda x: x + 1")
    repo.commit({"src/package.py": "print(2)", "bench.py": bench})
    repo.write({"src/package.py": "print(1)", "src/tool": "#!/bin/sh\necho 1"})
    _, out, err = command("run bench.py --against main")
    assert words in out + err


def test_a_compiled_extension_is_built_for_each_commit(repo, command):
    source = "#include <unistd.h>\nvoid op(void) {{ usleep({:.0f}); }}\n".format
    build = "cc -shared -fPIC -o src/libop.so op.c"
    loader = (
        "import ctypes, pathlib\n"
        "library = ctypes.CDLL(pathlib.Path(__file__).with_name('libop.so'))\n"
        "def op(x):\n    library.op()\n    return x + 1"
    )
    repo.commit({"op.c": source(SLOW * 1e6), "src/package.py": loader, "bench.py": suite()})
    repo.write({"op.c": source(FAST * 1e6)})
    subprocess.run(build.split(), check=True)
    before = repo.contents()
    assert against(command, "--build", build) == (0, "faster") and repo.contents() == before
    assert "libop.so: cannot open" in command("run bench.py --against main")[2]
    status, _, err = command("run bench.py --against main --build false")
    assert status == 2 and err.endswith("at main: the build exited with status 1\n")


def test_a_variant_that_crashes_at_the_commit_costs_only_its_own_comparison(repo, command):
    repo.commit(package(FAST, "import os\nother = lambda x: os._exit(3)"))
    repo.write(package(FAST, "other = op"))
    repo.write({"bench.py": suite("from package import *", variants="{'v': op, 'w': other}")})
    assert against(command) == (0, "same", "it failed there (its process exited with status 3)")


def test_a_range_fills_the_history_in_the_order_of_ancestry(repo, command, monkeypatch, tmp_path):
    commits = [
        repo.commit(package(FAST if at < 5 else SLOW, "(" * (at == 2)), f"Change {at}")
        for at in range(9)
    ]
    repo.write({"bench.py": suite()})
    assert command("run bench.py --commits main~4..")[0] == 0  # the slow ones first
    order = [each["commit"] for each in labkit.Store().results()["environment"]]
    assert order == [commits[at] for at in (8, 5, 6, 5, 7, 8)]
    status, out, err = command("run bench.py --commits main~8..main --resume")
    assert status == 0 and err.count("recorded already") == 4 and err.count("Skipped") == 1
    assert f"commit {commits[4][:7]} → {commits[5][:7]}" in out
    recorded = {each["commit"] for each in labkit.Store().results()["environment"]}
    assert recorded == {commits[1], *commits[3:]}
    monkeypatch.chdir(tmp_path)  # where git knows nothing of them
    step = labkit.Store().steps().sort_values("change").iloc[-1]
    assert (step["commit_before"], step["commit"]) == (commits[4], commits[5])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run bench.py --against nowhere", "is no pin, run, store or git commit"),
        ("run matmul --against main", "only a suite in a .py file"),
        ("run bench.py --against main --case n=9", "has no case 'n=9'"),
        ("run bench.py --against main --variant w", "a variant must be one of v"),
        ("run bench.py --against main --ray local", "--ray does not work with --against"),
        ("run bench.py --against main --commits main~1..", "not both"),
        ("run bench.py --build make", "--build needs"),
        ("run bench.py --markdown", "--markdown needs"),
        ("run bench.py --commits main", "takes a range"),
        ("run bench.py --commits main~1...main", "takes a range"),
        ("run bench.py --commits main..main~1", "the older one goes first"),
        ("run bench.py --commits main~1.. --build false", "none of these commits runs"),
        ("bisect bench.py main main~1", "the good commit goes first"),
        ("bisect bench.py nowhere main", "'nowhere' is no commit"),
        ("bisect bench.py main~1 main --threshold -1", "from 0 up"),
        ("bisect absent.py main~1 main", "there is no file"),
    ],
)
def test_bad_input_is_named(repo, command, line, words):
    repo.commit({"bench.py": suite(OP.format(0))})
    repo.commit({})
    status, out, err = command(line)
    assert (status, out) == (2, "") and words in err.splitlines()[-1]


@pytest.mark.parametrize("build", ["pip -q install -e .", "false && python setup.py develop"])
def test_a_build_that_would_install_is_refused(repo, command, build):
    repo.commit({"bench.py": ""})
    status, _, err = command("run bench.py --against main --build", build)
    assert status == 2 and "must not install" in err


def test_outside_a_repository(command, tmp_path):
    (tmp_path / "bench.py").touch()
    assert "is in a git repository" in command("bisect bench.py a b")[2]


@pytest.mark.parametrize(
    ("stop", "line"),
    [
        (signal.SIGINT, "bisect bench.py main~1 main"),
        (signal.SIGTERM, "run bench.py --commits main~1.."),
    ],
    ids=["Ctrl-C in a variant", "terminated in a build"],
)
def test_a_stopped_command_leaves_nothing(repo, tmp_path, stop, line):
    begun = tmp_path / "begun"
    repo.commit({"bench.py": suite(OP.format(f"open({str(begun)!r}, 'w') and 600"))})
    repo.commit({})
    build = ["--build", f"touch '{begun}'; sleep 600"] if stop == signal.SIGTERM else []
    before = repo.contents()
    process = subprocess.Popen(
        [*LABKIT, *line.split(), *build],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: begun.exists() or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, stop)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + stop and b"Traceback" not in errors
    assert children and wait_until(lambda: all(is_gone(child.pid) for child in children), 10)
    assert repo.contents() == before
