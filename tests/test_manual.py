"""The manual's links lead somewhere, and the examples that a newcomer types first run."""

import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import pytest
from helpers import ROOT, downloaded_vae, small_pipeline
from markdown_it import MarkdownIt
from myst_parser.mdit_to_docutils.base import default_slugify

import labkit
from labkit.timing import timer

PAGES = sorted((ROOT / "docs").rglob("*.md"))
OTHERS = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md"]
PUBLISHED_VAE = "stabilityai/sd-vae-ft-mse"


def tokens(path):
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt().enable("table").parse(text)


def anchors(path):
    found = tokens(path)
    titles = (found[at + 1] for at, token in enumerate(found) if token.type == "heading_open")
    return {default_slugify("".join(part.content for part in each.children)) for each in titles}


def links(path):
    for token in (child for block in tokens(path) for child in block.children or []):
        if (target := token.attrGet("href") or token.attrGet("src")) and "://" not in target:
            file, _, anchor = unquote(target).partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


@pytest.mark.parametrize(
    "path",
    [*PAGES, *OTHERS, *sorted((ROOT / "notebooks").glob("*.ipynb"))],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_every_link_leads_to_a_file_and_a_heading(path):
    for file, anchor in links(path):
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{file}#{anchor}"


def test_the_index_lists_every_page_and_every_picture_is_shown():
    index = ROOT / "docs/index.md"
    assert {file for file, _ in links(index)} == set(PAGES) - {index}
    shown = {file for page in [*PAGES, *OTHERS] for file, _ in links(page)}
    assert set((ROOT / "docs/images").iterdir()) <= shown


@pytest.fixture
def follow(command, capfd, monkeypatch):
    """Does what a page's code blocks say, in order. Gives their variables and all they print."""
    monkeypatch.setattr(timer, "_done", lambda active, rounds, *_: rounds >= 3)

    def call(page, **names):
        names, printed = {"__name__": "manual", **names}, []
        for block in (token for token in tokens(ROOT / page) if token.type == "fence"):
            if block.info == "python" and (saved := re.match(r"# (\w+\.py)\n", block.content)):
                Path(saved[1]).write_text(block.content)
            elif block.info == "python":
                exec(compile(block.content, page, "exec"), names)
                printed.append(capfd.readouterr().out)
            for line in block.content.splitlines() if block.info == "sh" else []:
                program, *words = shlex.split(line, comments=True)
                if program == "make" or words[0] == "lab":  # the tests of JupyterLab start it
                    continue
                assert program == "labkit"
                status, out, err = command("", *words)
                # Whether this machine was as fast as a moment ago is not for a test to say.
                assert status == 0 or ("--against" in words and "regress" in err), err
                printed.append(out)
        return names, "".join(printed)

    return call


def test_the_readmes_examples_run(follow):
    downloaded_vae(PUBLISHED_VAE)
    names, _ = follow("README.md")
    assert list(labkit.Store().results("silu")["status"]) == ["ok"] * 4
    assert names["image"].shape == (1, 3, 128, 128)
    stats = labkit.accelerate(names["vae"]).stats()
    assert (stats["calls"], stats["fallback"]) == (1, None)


def test_the_labs_tutorial_runs(follow, tmp_path):
    names, printed = follow("docs/lab/tutorial.md")
    assert list(names["table"]["status"]) == ["ok", "wrong"] and "Pinned run" in printed
    assert set(labkit.Store().results("rmsnorm tutorial")["status"]) == {"ok"}
    assert "8192" in (tmp_path / "rmsnorm.html").read_text("utf-8")


def test_the_vaes_tutorial_runs(follow):
    downloaded_vae(PUBLISHED_VAE)
    names, printed = follow("docs/vae/tutorial.md", pipe=small_pipeline(), prompt=[1])
    errors = [float(each) for each in re.findall(r"relative difference: (\S+)", printed)]
    assert len(errors) == 2 and max(errors) < (0.05 if names["has_gpu"] else 1e-4)
    assert "fallback: None" in printed
    assert labkit.accelerate(names["vae"]).stats()["plan"]["tile"] is not None  # it ran in strips
    assert names["handle"].stats()["calls"] == 1 and names["image"].size == (16, 16)
