"""The pieces of HTML that widgets and reports are made of. Text is escaped here."""

import functools
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

# Apart for colour-blind readers too. The first is grey, since it is usually the baseline.
_COLOURS = ("#8a93a3", "#2a78d6", "#1baf7a", "#9461d9", "#c98500", "#d55181", "#0e9aa7", "#8c6d31")
_MOST_WARNINGS = 4
# The classes of an output's outermost element. JupyterLab would typeset a name like `$x$` as TeX.
ROOT = "lk mathjax_ignore"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


@functools.cache
def style() -> str:
    return f"<style>{(resources.files('labkit.ui') / 'style.css').read_text('utf-8')}</style>"


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """`header` is text, and the rows are HTML."""
    top = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="lk-scroll"><table class="lk-table"><tr>{top}</tr>{body}</table></div>'


def text_grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A `grid` of words, which line up on the left. On a narrow page, a row becomes a card."""

    def named(row: Sequence[str]) -> list[str]:
        return [
            f'<span class="lk-name lk-soft">{escape(name)}</span>{cell}' if cell and at else cell
            for at, (name, cell) in enumerate(zip(header, row, strict=False))
        ]

    return f'<div class="lk-words">{grid(header, map(named, rows))}</div>'


def dot(index: int) -> str:
    return f'<span class="lk-dot" style="background:{colour(index)}"></span>'


def problem(text: str) -> str:
    return f'<div class="lk-problem">{escape(text)}</div>' if text else ""


def recorded_badge(recorded: bool) -> str:
    return tag("Recorded", "recorded") if recorded else ""


def warning(text: str) -> str:
    return f'<div class="lk-warning">⚠ {escape(text)}</div>'


def warnings(texts: Sequence[str]) -> str:
    """Many would bury the table that they are about."""
    inner = "".join(map(warning, texts))
    return collapsible(f"⚠ {len(texts)} warnings", inner) if len(texts) > _MOST_WARNINGS else inner


def collapsible(summary: str, inner: str, *, opened: bool = False) -> str:
    """`summary` is text, and `inner` is HTML."""
    top = f"<summary>{escape(summary)}</summary>"
    return f'<details class="{ROOT} lk-folded"{" open" if opened else ""}>{top}{inner}</details>'


def tag(text: str, kind: str) -> str:
    return f'<span class="lk-tag lk-{escape(kind)}">{escape(text)}</span>'


def muted(text: str) -> str:
    return f'<span class="lk-soft">{escape(text)}</span>'
