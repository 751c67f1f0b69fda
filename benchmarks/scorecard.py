"""Measure an optimization plan without Jupyter: `scorecard.py [PLAN] [OUTPUT.csv]`."""

import sys

from labkit.suites import _find

card = _find.scorecard(sys.argv[1] if sys.argv[1:] else "decode", None, quick=False).run()
print(card.attrs["conditions"], card.attrs["note"], sep="\n")
print(card.drop(columns=["section", "about"]).round(4).to_string(index=False, na_rep=""))
if sys.argv[2:]:
    card.assign(conditions=card.attrs["conditions"]).to_csv(sys.argv[2], index=False)
