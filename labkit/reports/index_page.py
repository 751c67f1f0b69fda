"""A schedule's index page: how each report last went, what regressed, and the trends."""

from datetime import datetime
from html import escape
from urllib.parse import quote

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.reports import locks
from labkit.reports.notebook_page import whole_page
from labkit.reports.run_records import LOG, NOTEBOOK, PAGE, UNFINISHED, Record, records
from labkit.reports.schedule import Schedule
from labkit.results import formatting
from labkit.results.compare.gate import THRESHOLD_PERCENT
from labkit.results.history.series import History
from labkit.results.store.store import Store
from labkit.ui import markup
from labkit.ui.studies import history_html

_MOST_RUNS, _MOST_REGRESSIONS, _MOST_STEPS, _MOST_TRENDS = 100, 30, 10, 30
_COLOURS = {"ok": "faster", "waiting": "same", "running": "same", "skipped": "recorded"}


def write_index(schedule: Schedule) -> None:
    with locks.held(schedule.output / ".index.lock"):  # or an older view could be written last
        every = list(map(_as_it_stands, records(schedule.output)))
        by_report: dict[str, list[Record]] = {}
        for record in every:
            by_report.setdefault(record.report, []).append(record)
        # While a report runs, what its last run found still stands.
        ended = [
            next((each for each in runs if each.results), runs[0]) for runs in by_report.values()
        ]
        updated = markup.muted(f"Updated {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}")
        earlier = formatting.count_heading("run", len(every), _MOST_RUNS, "newest")
        body = (
            f'<h1>{escape(schedule.title)}</h1><div class="lk">{updated}'
            + _runs([runs[0] for _, runs in sorted(by_report.items())])
            + f"<h2>Regressed since the last run</h2>{_regressions(ended)}"
            + "".join(_history(*place) for place in _suites(ended))
            + f"<h2>All runs</h2>{markup.collapsible(earlier, _runs(every[:_MOST_RUNS]))}</div>"
        )
        text_files.write(
            schedule.output / "index.html", [whole_page(schedule.title, body, has_figures=False)]
        )


def _as_it_stands(record: Record) -> Record:
    if record.status in UNFINISHED:
        with locks.held(record.folder / LOG, shared=True, wait=False) as is_dead:
            record.status = "interrupted" if is_dead else record.status
    return record


def _runs(listed: list[Record]) -> str:
    def links(record: Record) -> str:
        place = "/".join(quote(part, errors="replace") for part in record.folder.parts[-2:])
        files = {"report": PAGE, "notebook": NOTEBOOK, "log": LOG}
        paths = {text: record.folder / name for text, name in files.items()}
        return " · ".join(
            f'<a href="{place}/{path.name}">{text}</a>'
            for text, path in paths.items()
            if path.exists() and path.stat().st_size
        )

    def results(record: Record) -> str:
        counts = {"regressed": len(record.regressions), "failed": record.failing}
        tags = (markup.tag(f"{count} {word}", "bad") for word, count in counts.items() if count)
        return " ".join([escape(str(record.results or "")), *tags])

    rows = (
        [
            f"<b>{escape(record.report)}</b>",
            escape(formatting.timestamp(record.started_at)),
            markup.tag(record.status, _COLOURS.get(record.status, "bad"))
            + (f"<br>{markup.muted(record.reason)}" if record.reason else ""),
            _duration(record.took_s),
            results(record),
            links(record),
        ]
        for record in listed
    )
    return markup.text_grid(["report", "started", "status", "took", "results", ""], rows)


def _regressions(latest: list[Record]) -> str:
    rows = [
        [
            f"<b>{escape(case)}</b><br>{markup.muted(device)}",
            markup.problem(words),
            escape(record.report),
        ]
        for record in latest
        for case, device, words in record.regressions
    ]
    rule = f"failed or slowed by over {THRESHOLD_PERCENT:g}%"
    if not (compared := sum(record.compared for record in latest)):
        return markup.muted(
            "There is nothing to compare until a report has recorded results twice."
        )
    results = formatting.plural(compared, "result")
    if not rows:
        return markup.muted(f"Of {results} with an earlier time, none {rule}.")
    text = f"{len(rows):,} of {results} {rule}. One run may be a blip: a step is not."
    head = ["case", "time", "report"]
    more = markup.collapsible("The rest", markup.text_grid(head, rows[_MOST_REGRESSIONS:]))
    return (
        markup.muted(text)
        + markup.text_grid(head, rows[:_MOST_REGRESSIONS])
        + (more if len(rows) > _MOST_REGRESSIONS else "")
    )


def _suites(latest: list[Record]) -> list[tuple[str, str]]:
    return sorted({(suite, record.store) for record in latest for suite in record.suites})


def _history(suite: str, store: str) -> str:
    heading = f"<h2>Trends: {escape(suite)}</h2>"
    try:
        history = History(Store(store), suite)
        groups = history_html.groups(history)
        counted = formatting.count_heading("case", len(groups), _MOST_TRENDS, "first")
        steps = history_html.steps(history, _MOST_STEPS) if history.step_count else ""
        trends = history_html.trends(history, groups[:_MOST_TRENDS])
    except InputError as error:
        return heading + markup.problem(one_line(error))
    return f'{heading}{steps}<div class="lk-title">{counted}</div>{trends}'


def _duration(time_s: float) -> str:
    minutes, seconds = divmod(round(time_s), 60)
    return "" if not time_s else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
