"""The planner's size and time on each allocation trace that is named."""

import sys
import time
from pathlib import Path

from labkit.memory.planner import lay_out
from labkit.memory.traces.read import read_trace

for name in sys.argv[1:]:
    buffers, start_s = read_trace(name).buffers, time.perf_counter()
    layout = lay_out(buffers)
    print(
        f"{Path(name).stem}: {layout.size_bytes:,} bytes, for {layout.peak_live_bytes:,} live "
        f"at the peak, in {time.perf_counter() - start_s:.1f} s"
    )
