"""An executed notebook as one HTML page that loads nothing."""

from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import plotly.io
import plotly.offline

from labkit import text_files
from labkit.offline_html import document
from labkit.ui import markup
from labkit.ui.figures.plotting import CONFIG, MIME_TYPE

# The browser enforces it, so it holds for whatever a user's notebook puts on the page.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob:; "
    "style-src 'unsafe-inline'; img-src data: blob:; media-src data:; font-src data:"
)
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


def page(notebook: Any, title: str, failure: str | None) -> str:
    """Changes `notebook`."""
    from nbconvert import HTMLExporter  # slow to import, and other pages do without it

    # papermill's own notices point at inputs, which the page leaves out.
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    has_figures = False
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            data.pop(_WIDGET_TYPE, None)  # it would need a kernel, and scripts from the network
            if MIME_TYPE in data:
                output["data"], has_figures = {"text/html": figure_html(data[MIME_TYPE])}, True
    exporter = HTMLExporter(
        template_name="basic",
        exclude_input=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body = exporter.from_notebook_node(notebook)[0]
    notice = f'<p class="failure">A cell failed: {escape(failure)}</p>' if failure else ""
    return whole_page(title, notice + body, has_figures=has_figures)


def is_page(path: Path, title: str) -> bool:
    """Whether `page` made this file, under that title."""
    start = document(title, _POLICY, "", "").partition("</head>")[0]
    if not path.is_file():
        return False
    with text_files.opened(path) as file:
        return file.read(len(start.encode())) == start.encode()


def whole_page(title: str, body: str, *, has_figures: bool) -> str:
    style = (resources.files("labkit.reports") / "page.css").read_text("utf-8")
    script = f"<script>{plotly.offline.get_plotlyjs()}</script>" if has_figures else ""
    head = f"<style>{style}</style>{markup.style()}{script}"
    return document(title, _POLICY, head, f"<main>{body}</main>")


def figure_html(figure: dict[str, Any]) -> str:
    drawn = plotly.io.to_html(
        figure,
        config=CONFIG,
        full_html=False,
        include_plotlyjs=False,
        validate=False,
        default_height="450px",
    )
    return f'<div class="lk-figure">{drawn}</div>'
