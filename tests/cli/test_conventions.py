"""What any command line is expected to do: help, a version, completion and quiet libraries."""

import os
import re
import shlex
import sys
import warnings

import pytest
import typer
from helpers import ROOT, run, small_vae, write_notebook

import labkit
from labkit import notices
from labkit.cli.app import app
from labkit.errors import one_line
from labkit.vae.families.stock import Unsupported


def commands(group=None, path=()):
    group = group or typer.main.get_command(app)
    yield " ".join(path), group
    for name, each in getattr(group, "commands", {}).items():
        yield from commands(each, (*path, name))


COMMANDS = dict(commands())


def test_version(command):
    assert command("--version") == (0, f"labkit {labkit.__version__}\n", "")
    assert f'version = "{labkit.__version__}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_with_an_example_of_options_that_exist(command, name):
    status, out, err = command(f"{name} -h")
    assert (status, err) == (0, "") and out == command(f"{name} --help")[1]
    examples = re.findall(r"^ +(labkit .*)", COMMANDS[name].help, re.MULTILINE)
    assert any(f"{example} ".startswith(f"labkit {name}") for example in examples)
    assert examples[0].split("#")[0].strip() in out
    for example in examples:
        words = shlex.split(example, comments=True)[1:]
        used = COMMANDS.get(" ".join(words[:2])) or COMMANDS[words[0]]
        known = {"-h", *(option for each in used.params for option in each.opts)}
        assert words[0] == "lab" or {word for word in words if word[0] == "-"} <= known, example
    assert all(each.help for each in COMMANDS[name].params)


def test_the_help_groups_every_command_and_names_every_shipped_suite(command):
    out = command("")[1]
    assert all(group in out for group in ("Get started", "Measure", "Read results", "Use the VAE"))
    assert "Commands" not in out
    assert ", ".join(labkit.suites.__all__) in COMMANDS["run"].params[0].help


def test_the_help_does_not_wait_for_torch():
    program = "import sys; sys.modules['torch'] = None; from labkit.cli.app import main; main()"
    assert run("run", "-h", command=[sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("do", "doctor"),
        ("run m", "matmul memory mine.py"),
        ("run matmul --qu", "--quick"),
        ("run mi", ""),  # the shell completes the file
        ("report start", "start-here"),
        ("replay res", "resnet50v2"),
        ("history p", "pin"),
    ],
)
def test_the_shell_completes(command, monkeypatch, tmp_path, typed, offered):
    (tmp_path / "mine.py").touch()
    (tmp_path / "mine.txt").touch()
    monkeypatch.setenv("_LABKIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"labkit {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert command("")[1].split() == offered.split()


def test_a_report_is_named_after_its_notebook_and_replaces_only_a_report(command, tmp_path):
    (tmp_path / "in").mkdir()
    write_notebook(tmp_path / "in/größe.ipynb", "n = 1", "print('n is', n)")
    page = tmp_path / "größe.html"
    for n in (2, 3):
        assert command(f"report in/größe.ipynb -p n {n}")[:2] == (0, "Wrote größe.html\n")
        assert f"n is {n}" in page.read_text()
    page.write_text("<p>mine")
    status, _, err = command("report in/größe.ipynb")
    assert (status, page.read_text()) == (2, "<p>mine") and "name a file with -o" in err


WARNING_SUITE = """
import warnings, torch, labkit
warnings.warn("from my file")
warnings.warn_explicit("from a library", FutureWarning, torch.__file__, 1)
warnings.warn_explicit("a library blames labkit", FutureWarning, labkit.__file__, 1)
suite = labkit.Suite("s", "cases.csv", lambda n: torch.rand(n), {"abs": abs}, max_time_s=0.01)
"""


@pytest.mark.parametrize("more", [[], ["--isolate"]])
def test_only_labkits_warnings_and_the_users_own_are_printed(tmp_path, more):
    (tmp_path / "op.py").write_text(WARNING_SUITE)
    (tmp_path / "cases.csv").write_text("n,colour\n4,red\n")
    done = run("run", "op.py", *more, cwd=tmp_path)
    assert done.returncode == 0 and "a library" not in done.stderr and "Warning" not in done.stderr
    assert f"labkit: {tmp_path / 'op.py'}, line 3: from my file\n" in done.stderr
    assert re.search(r"^labkit: .*inputs takes no .*colour", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(("options", "count"), [([], 0), (["default"], 1)])
def test_pythons_own_option_brings_a_librarys_warnings_back(monkeypatch, options, count):
    monkeypatch.setattr(sys, "warnoptions", options)
    shown = []
    with notices.sent_to(shown.append):
        warnings.warn_explicit("old", FutureWarning, os.__file__, 1)
    assert len(shown) == count


def test_loading_a_vae_is_quiet_and_leaves_the_logging_as_it_was(tmp_path):
    small_vae().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"unknown": 1,', 1))
    program = f"""if True:
        import sys
        sys.modules["accelerate"] = None
        import diffusers, labkit
        level = diffusers.logging.get_verbosity()
        labkit.Decoder({str(tmp_path)!r})
        assert diffusers.logging.get_verbosity() == level
    """
    done = run("-c", program, command=[sys.executable])
    assert (done.returncode, done.stderr) == (0, "")


class _Hidden(OSError):
    pass


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (_Hidden("full"), "OSError: full"),
        (Unsupported("it has hooks"), "it has hooks"),
        (KeyError("a"), "KeyError: 'a'"),
        (Exception("plain"), "Exception: plain"),
    ],
)
def test_an_error_names_no_private_class(error, line):
    assert one_line(error) == line
