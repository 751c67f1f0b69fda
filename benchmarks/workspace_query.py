"""The workspace query with and without its skip, on the decoder's shapes."""

import labkit
from labkit.suites.convolution.workspace_query import study

suite = labkit.suites.conv()
print(study(suite.cases, suite._device, max_time_s=2.0).to_string(index=False))
