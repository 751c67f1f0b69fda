"""Measure an optimization plan without Jupyter: `scorecard.py [PLAN] [OUTPUT.json] [STORE]`."""

import json
import sys
from pathlib import Path

from labkit.results.result_rows import without_nan
from labkit.suites import lookup

plan, output, store = [*sys.argv[1:], None, None, None][:3]
card = lookup.scorecard(plan or "decode", None, quick=False).run(store)
print(card.attrs["conditions"], card.attrs["note"], sep="\n")
print(card.drop(columns=["section", "about"]).round(4).to_string(index=False, na_rep=""))
if output:
    recorded = without_nan({**card.attrs, "rows": card.to_dict("records")})
    Path(output).write_text(json.dumps(recorded, indent=1))
