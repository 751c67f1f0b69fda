"""`labkit replay`: an allocation trace against the pool's policies."""

import json

from labkit import units
from labkit.bench.studies.replay import Replay
from labkit.cli.console import new_table, open_console
from labkit.results import formatting, result_rows


def replay(name: str, device: str | None, *, quick: bool, as_json: bool) -> None:
    done = Replay(name, device, quick=quick)
    if as_json:
        print(json.dumps(result_rows.without_nan({**done.facts, "policies": done.rows}), indent=1))
        return
    console = open_console()
    grid = new_table(["policy"], ["allocating", "", "whole replay", "", *formatting.POOL_FIGURES])
    for row in done.rows:
        times = [
            text
            for what in ("allocate", "whole")
            for text in (units.seconds(row[f"{what}_s"]), formatting.speedup_over_naive(row, what))
        ]
        grid.add_row(row["policy"], *times, *formatting.pool_figures(row))
    console.print(f"{done.title} on {done.facts['device']}", style="bold")
    console.print(done.heading(), soft_wrap=True)
    console.print(grid)
    for remark in done.remarks():
        console.print(remark, soft_wrap=True)
    for warning in done.facts["warnings"]:
        console.print(warning, style="yellow", soft_wrap=True)
