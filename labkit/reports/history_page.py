"""`labkit history -o`: what the history notebook shows, as one page, with no kernel."""

from labkit.reports.notebook_page import figure_html, whole_page
from labkit.results.history.series import History
from labkit.ui.figures.plotting import MIME_TYPE
from labkit.ui.studies.history_html import outputs


def history_page(history: History, by: str) -> str:
    shown = list(outputs(history, by))
    body = "".join(each.get("text/html") or figure_html(each[MIME_TYPE]) for each in shown)
    return whole_page("History", f"<h1>History</h1>{body}", has_figures=len(shown) > 1)
