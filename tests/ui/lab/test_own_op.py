"""A user's cells in a real IPython, and their files, edited between clicks."""

import sys

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from widgets import click, finish, text

import labkit
from labkit.ui import worker
from labkit.ui.lab.live import LiveBrowser

SUITE = """suite = labkit.Suite("mine", [{"n": 4}], lambda n: torch.ones(n, device=where),
    {"base": lambda x: x + x, "mine": %s}, device=where, filler="none", max_time_s=0.01)
"""
IMPORTS = "import functools, torch, labkit\nwhere = 'cpu'\n"
KERNEL = """
import triton, triton.language as tl

@triton.jit
def scaled(x):
    return x * %d

@triton.autotune([triton.Config({"BLOCK": 4})], key=[])
@triton.jit
def kernel(x, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), scaled(tl.load(x + tl.arange(0, BLOCK))))
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_BROWSER_S", 0)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(tmp_path)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.cell = lambda source: shell.run_cell(source, store_history=False).raise_error()
    shell.cell(IMPORTS)
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()
    for name in ("my_op", "my_helper"):
        sys.modules.pop(name, None)


def opened(suite):
    lab = labkit.Lab(suite, headless=False)
    return LiveBrowser(lab._board, lab._suite, lab._edits)


def rerun(live):
    click(live, "Rerun")
    finish(live)
    return labkit.Store().results().iloc[-1]


def assert_follows(live, edit):
    """The edit makes the variant wrong, which only its new code can show."""
    before = rerun(live)
    edit()
    after = rerun(live)
    assert (before["status"], after["status"]) == ("ok", "wrong"), text(live)
    assert before["code_hash"] != after["code_hash"] and "still runs" not in text(live)


@pytest.mark.parametrize(
    ("cell", "variant"),
    [
        ("def mine(x): return x * %d", "mine"),
        ("def mine(x): return x * %d", "lambda x: mine(x)"),
        ("def mine(x, by): return x * by * %d", "functools.partial(mine, by=1)"),
        ("@torch.no_grad()\ndef mine(x): return x * %d", "mine"),
        ("FACTOR = %d", "lambda x: x * FACTOR"),
        (SUITE % "lambda x: x * %d", "lambda x: x * 2"),
    ],
)
def test_rerun_after_a_cell_was_edited(shell, cell, variant):
    shell.cell(cell % 2)
    shell.cell(SUITE % variant)
    assert_follows(opened(shell.user_ns["suite"]), lambda: shell.cell(cell % 3))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("def mine(x): return x + x", "the code has changed"),
        ("CONFIG['by'] = 2.0", "the code has changed"),
        ("def inputs(n): return torch.rand(n)", "inputs was edited"),
    ],
)
def test_the_summary_counts_only_the_current_code(shell, edit, cause):
    first = "CONFIG = {'by': 2}\ndef mine(x): return x * CONFIG['by']\n"
    shell.cell(first := first + "def inputs(n): return torch.randn(n)")
    shell.cell(
        "suite = labkit.Suite('s', [{'n': 4}, {'n': 8}], inputs, {'a': lambda x: 2 * x, 'b': mine},"
        "device='cpu', filler='none', max_time_s=0.002)"
    )
    live = opened(shell.user_ns["suite"])
    click(live, "Run all")
    finish(live)
    shell.cell(edit)
    new = rerun(live)
    (comparison,) = live._board.comparisons().values()
    assert comparison.geomean == pytest.approx(new["speedup"]) and cause in text(live)
    assert "Left out 1 of 2 cases" in comparison.to_markdown()
    assert ("not comparable" in text(live)) == ("inputs" in edit)
    shell.cell(first)
    rerun(live)
    assert "has changed" not in text(live) and "Left out" not in text(live)


def test_undoing_an_edit_in_a_file_takes_the_note_away_at_the_next_click(shell, tmp_path):
    path = tmp_path / "my_op.py"
    source = IMPORTS + SUITE.replace("4}]", '4}, {"n": 8}]') % "lambda x: x * 2"
    path.write_text(source)
    live = opened(path)
    click(live, "Run all")
    finish(live)
    path.write_text(source.replace("x * 2", "2.0 * x"))
    rerun(live)
    assert "has changed" in live._rows["n=8"][1].value
    path.write_text(source)
    click(live, "n=8")
    finish(live)
    assert "has changed" not in live._rows["n=8"][1].value


def test_a_version_that_was_kept_stays_and_one_that_is_held_is_named(shell):
    shell.cell("def f(x): return x * 2\nold = f\ndef f(x): return x + x")
    shell.cell(SUITE % "f, 'old': old, 'held': torch.no_grad()(f)")
    live = opened(shell.user_ns["suite"])
    shell.cell("def f(x): return x * 3")
    rerun(live)
    assert list(labkit.Store().results()["status"]) == ["ok", "wrong", "ok", "ok"]
    assert "held still runs the old f" in text(live)


@pytest.mark.parametrize("way", ["path", "import"])
@pytest.mark.parametrize("edited", ["my_op", "my_helper"])
def test_rerun_after_a_file_was_edited(shell, tmp_path, way, edited):
    files = {
        "my_helper": "def scale(x): return x * 1",
        "my_op": f"{IMPORTS}from my_helper import scale\n{SUITE % 'lambda x: scale(x) * 2'}",
    }
    for name, source in files.items():
        (tmp_path / f"{name}.py").write_text(source)
    if way == "import":
        shell.cell("from my_op import suite")
    live, path = (
        opened(shell.user_ns.get("suite", tmp_path / "my_op.py")),
        tmp_path / f"{edited}.py",
    )
    assert_follows(
        live,
        lambda: path.write_text(files[edited].replace("x) * 2", "x) * 3").replace("* 1", "* 3")),
    )

    path.write_text("\n1 / 0")
    rerun(live)
    assert (
        f"{edited}.py, line 2: ZeroDivisionError" in text(live)
        and len(labkit.Store().results()) == 4
    )
    path.write_text(files[edited])
    assert rerun(live)["status"] == "ok"
    again = opened(shell.user_ns.get("suite", tmp_path / "my_op.py"))
    assert rerun(again)["status"] == "ok" and "still runs" not in text(again)


def test_a_triton_kernel_in_a_cell_is_edited_and_isolated(shell):
    pytest.importorskip("triton")
    shell.cell("where = 'cuda' if torch.cuda.is_available() else 'cpu'" + KERNEL % 2)
    shell.cell("def mine(x):\n y = torch.empty_like(x)\n kernel[(1,)](x, y)\n return y")
    shell.cell(SUITE.replace("0.01", "0.01, isolate=True") % "mine")
    assert_follows(opened(shell.user_ns["suite"]), lambda: shell.cell(KERNEL % 3))
    assert "has changed" not in text(opened(shell.user_ns["suite"]))


def test_the_cell_magic_times_a_cell(shell, capsys):
    shell.run_line_magic("load_ext", "labkit")
    shell.cell("seen, x = [], 1")
    options = "--device=cpu --filler none --max-time 0.01"
    body = "x = x + step\nseen.append(sum({x * each for each in (1,)}))\ny = x"
    timing = shell.run_cell_magic("labkit", f"-o {options} step = 2", body)
    names = shell.user_ns
    assert len(names["seen"]) > timing.n > 0 and set(names["seen"]) == {3}
    assert names["x"] == 1 and "y" not in names and "step" not in names
    assert shell.run_line_magic("labkit", f"{options} -x") is None
    assert "95%" in capsys.readouterr().out
    for line, cause in [
        ("--fast x", "the options are"),
        ("--cache hot x", "warm, cold"),
        ("", "nothing"),
    ]:
        with pytest.raises(UsageError, match=cause):
            shell.run_line_magic("labkit", line)
