"""Ten reruns of each matmul case: labkit with and without stabilization, and Triton's do_bench.

python benchmarks/steadiness.py [FILE.csv]
"""

import sys

import labkit
from labkit import units
from labkit.bench.studies.steadiness import rerun, summarize

table = rerun(labkit.suites.matmul(), reruns=10)
if sys.argv[1:]:
    table.to_csv(sys.argv[1], index=False)
print(table["device"][0])
print(summarize(table).to_string(formatters={"median_s": units.seconds, "range": "{:.2%}".format}))
