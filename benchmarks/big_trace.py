"""Time and peak memory of `labkit flame` on a million events, shaped as Kineto writes them."""

import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

EVENTS = 1_000_000


def events(distinct_names: int) -> Iterator[dict]:
    """Four to a step: a layer, its op, the op's launch, and the kernel."""
    draw = random.Random(0).randrange
    for step in range(EVENTS // 4):
        ts, args = 4e12 + 100.001 * step, {"External id": step, "correlation": step}
        host = {"ph": "X", "pid": 1, "tid": 1, "args": args}
        yield host | {"cat": "cpu_op", "name": f"layer {draw(distinct_names)}", "ts": ts, "dur": 90}
        yield host | {"cat": "cpu_op", "name": f"op {draw(distinct_names)}", "ts": ts, "dur": 50.5}
        yield host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": ts + 9, "dur": 5.2}
        name = f"void at::native::elementwise_kernel<128, 2, functor{draw(distinct_names)}>(int)"
        args = args | {"stream": 7, "grid": [64, 1, 1], "block": [128, 1, 1], "occupancy %": 50}
        device = {"ph": "X", "pid": 0, "tid": 7, "args": args}
        yield device | {"cat": "kernel", "name": name, "ts": ts + 20, "dur": 1 + draw(60)}


with tempfile.TemporaryDirectory() as scratch:
    trace, page = Path(scratch, "trace.json"), Path(scratch, "flame.html")
    for distinct_names in (30, 10**9):
        with trace.open("w") as file:
            file.write('{"traceEvents": [')
            file.writelines(json.dumps(event) + ",\n" for event in events(distinct_names))
            file.write("{}]}")
        command = [sys.executable, "-m", "labkit", "flame", str(trace), "-o", str(page)]
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        process = os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet)
        _, status, usage = os.wait4(process, 0)
        assert status == 0
        print(
            f"names from {distinct_names:,}: {trace.stat().st_size >> 20} MiB read in "
            f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU time and {usage.ru_maxrss >> 10} MiB; "
            f"the page has {page.stat().st_size / 2**20:.1f} MiB"
        )
