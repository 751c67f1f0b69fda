"""A history in a notebook: a browser of its cases, or headless the most telling of them."""

import json

import ipywidgets as widgets
from IPython.display import display

from labkit.errors import require_choice
from labkit.results import formatting
from labkit.results.history.series import AXES, History
from labkit.timing.timer import QUIET
from labkit.ui import markup, worker
from labkit.ui.figures import plotting
from labkit.ui.figures.timeline import timeline
from labkit.ui.lab.pager import keeps
from labkit.ui.studies import history_html

_QUICK_PLOTS = 2
_LIVE_STEPS, _LIVE_TRENDS, _MOST_CHOICES = 6, 8, 200


def show(history: History, by: str, headless: bool, *, quick: bool) -> None:
    require_choice("by", by, AXES)
    with QUIET:
        if headless or not history.series:
            for output in history_html.outputs(history, by, _QUICK_PLOTS if quick else None):
                display(output, raw=True)
        else:
            display(Browser(history, by).widget)


class Browser:
    """After construction, call its methods only on the worker."""

    def __init__(self, history: History, by: str) -> None:
        self._history, self._groups = history, history_html.groups(history)
        self._filter = widgets.Text(
            placeholder="Filter by words of a suite, case or device",
            continuous_update=False,
            layout={"width": "300px"},
        )
        self._case = widgets.Dropdown(layout={"width": "auto"}).add_class("lk-grow")
        self._by = widgets.ToggleButtons(options=AXES, value=by, style={"button_width": "76px"})
        self._count, self._trends, self._steps = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._plot = widgets.Output()
        self._narrow()
        self._filter.observe(lambda _: worker.submit(self._narrow), "value")
        for control in (self._case, self._by):
            control.observe(lambda _: worker.submit(self._draw), "value")
        top = (
            markup.style() + history_html.about(history) + history_html.steps(history, _LIVE_STEPS)
        )
        parts = [
            widgets.HTML(f'{top}<div class="lk-title">Cases</div>'),
            widgets.HBox([self._filter, self._count]).add_class("lk-toolbar"),
            self._trends,
            widgets.HBox([self._case, self._by]).add_class("lk-toolbar"),
            self._plot,
            self._steps,
        ]
        self.widget = widgets.VBox(parts, layout={"max_width": "1100px"}).add_class("lk")
        self.widget.add_class("lk-board")

    def _narrow(self) -> None:
        typed = self._filter.value
        kept = [
            index
            for index, group in enumerate(self._groups)
            if not typed or keeps(typed, history_html.title(group), json.loads(group[0].params))
        ]
        self._count.value = markup.muted(
            formatting.count_heading("case", len(kept), _LIVE_TRENDS, "first")
        )
        listed = [self._groups[index] for index in kept[:_LIVE_TRENDS]]
        self._trends.value = history_html.trends(self._history, listed)
        self._case.options = [
            (history_html.title(self._groups[at]), at) for at in kept[:_MOST_CHOICES]
        ]
        self._case.value = kept[0] if kept else None
        self._draw()

    def _draw(self) -> None:
        if self._case.value is None:
            self._plot.outputs, self._steps.value = (), ""
            return
        group = self._groups[self._case.value]
        figure = timeline(self._history, group, history_html.title(group), self._by.value)
        self._plot.outputs = (plotting.output(figure),)
        self._steps.value = history_html.steps(self._history, among=group)
