"""A scorecard as tables: the phases, their ablations, the overall targets, and each technique."""

from html import escape

import pandas as pd

from labkit import units
from labkit.results import formatting
from labkit.results.cases import label
from labkit.results.result_rows import Row
from labkit.ui import markup

_TAGS = {"achieved": "faster", "missed": "bad"}
_NAMES = {
    "mean": "mean time",
    "median": "median time",
    "max": "longest time",
    "std": "standard deviation",
    "psnr_db": "PSNR, dB",
}


def tables(card: pd.DataFrame, *, recorded: bool = False) -> str:
    rows, attrs = card.to_dict("records"), card.attrs
    baselines = [row["name"] for row in rows if row["section"] == "baseline"]
    counts = card["verdict"].value_counts()
    tally = " ".join(
        _verdict(verdict, f"{counts[verdict]} {verdict}")
        for verdict in ("achieved", "missed", "unclear", "skipped")
        if verdict in counts
    )
    cases = "; ".join(map(label, attrs["cases"]))
    mean = " Figures are geometric means over the cases." if len(attrs["cases"]) > 1 else ""
    about = markup.muted(f"{attrs['note']} Measured on {cases}.{mean}".strip())
    badge = markup.recorded_badge(recorded)
    html = (
        f'<div class="lk-title">{escape(attrs["title"])} {tally}</div>'
        f'<div class="lk-about">{badge}<b>{escape(attrs["conditions"])}</b><br>{about}</div>'
    )
    header = ["", "time", *(f"over {name}" for name in baselines), "time saved, 95%"]
    phases = [row for row in rows if row["section"] in ("baseline", "phase")]
    html += markup.grid(
        [*header, "against", "target", ""],
        ([*_timed(row, len(baselines)), *_judged(row)] for row in phases),
    )
    if ablations := [row for row in rows if row["section"] == "ablation"]:
        html += '<div class="lk-title">Each phase, switched off while all the others are on</div>'
        html += markup.grid(
            ["", "time without it", "time with it", *header[2:], "target", ""],
            (_ablation(row, len(baselines)) for row in ablations),
        )
    if overall := [row for row in rows if row["section"] in ("statistic", "figure")]:
        html += f'<div class="lk-title">Overall, after {escape(overall[0]["about"])}</div>'
        html += markup.grid(["", "measured, 95%", "against", "target", ""], map(_overall, overall))
    if alone := [row for row in rows if row["section"] == "technique"]:
        html += '<div class="lk-title">Each technique alone, on top of what it needs</div>'
        html += markup.grid(
            [*header, "against"], ([*_timed(row, len(baselines)), _judged(row)[0]] for row in alone)
        )
    reasons = [{"variant": _name(row), "reason": row["reason"], "warnings": []} for row in rows]
    html += "".join(map(markup.warning, formatting.remarks(reasons)))
    html += markup.warnings(attrs["warnings"])
    return f'{markup.style()}<div class="{markup.ROOT} lk-card">{html}</div>'


def _timed(row: Row, baselines: int) -> list[str]:
    speedups = [units.times(row[key]) for key in ("speedup", "speedup_beside")[:baselines]]
    about = "" if row["about"].lower() == row["name"].lower() else row["about"]
    name = f"<b>{escape(row['name'])}</b> {markup.muted(about)}"
    return [name, units.seconds(row["time_s"]), *speedups, _saving(row)]


def _judged(row: Row) -> list[str]:
    against = f'<div style="white-space: normal">{markup.muted(row["against"])}</div>'
    return [against, escape(row["target"]), _verdict(row["verdict"])]


def _ablation(row: Row, baselines: int) -> list[str]:
    name, *timed = _timed(row, baselines)
    return [name, units.seconds(row["against_s"]), *timed, *_judged(row)[1:]]


def _overall(row: Row) -> list[str]:
    if row["section"] == "statistic":
        value = _saving(row, as_change=True)
    elif pd.isna(row["value"]):
        value = units.MISSING
    else:
        value = (
            f"<b>{row['value']:.1%}</b>" if "%" in row["target"] else f"<b>{row['value']:.4g}</b>"
        )
    return [f"<b>{escape(_name(row))}</b>", value, *_judged(row)]


def _name(row: Row) -> str:
    if row["section"] in ("statistic", "figure"):
        return _NAMES.get(row["name"], row["name"].replace("_", " "))
    return row["name"]


def _saving(row: Row, *, as_change: bool = False) -> str:
    if not units.known(row["value"]):
        return units.MISSING
    shares, word = [row["value"], row["low"], row["high"]], ""
    if as_change and row["value"] < 0:
        shares, word = [-row["value"], -row["high"], -row["low"]], " higher"
    elif as_change:
        word = " lower"
    elif row["value"] < -1:  # a saving of "−22,065%" cannot be read
        slower = [units.times(1 - share) for share in shares]
        spread = markup.muted(f"{slower[2]} to {slower[1]}") if units.known(row["low"]) else ""
        return f"<b>{slower[0]}</b> slower {spread}"
    value, low, high = (f"{share:z,.0%}".replace("-", "−") for share in shares)
    spread = markup.muted(f"{low} to {high}") if units.known(row["low"]) else ""
    return f"<b>{value}</b>{word} {spread}"


def _verdict(verdict: str, text: str = "") -> str:
    return verdict and markup.tag(text or verdict, _TAGS.get(verdict, verdict))
