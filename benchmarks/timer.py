"""Does the timer see other streams, and do its reruns agree? On a GPU, with nvbench beside it.

python benchmarks/timer.py [--reruns 10] [--only warm|cold|streams]

nvbench is the cuda-bench wheel.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import labkit
from labkit import units

SIDES = 64, 512, 1024
SIDE_STREAMS = 4  # they are spread over the GPU's hardware queues, which do not behave alike
MAX_TIME_S = 2.0  # labkit's default, and so nvbench's limit


@functools.cache
def operands(side: int) -> torch.Tensor:
    return torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)


def matmul(side: int, stream: torch.cuda.Stream | None = None) -> Callable[[], torch.Tensor]:
    a, b = operands(side)
    torch.cuda.synchronize()

    def call() -> torch.Tensor:
        with torch.cuda.stream(stream):
            return a @ b

    return call


def run_nvbench(reruns: int, report: str) -> None:
    from cuda import bench

    def cold(state: bench.State) -> None:
        stream = torch.cuda.ExternalStream(state.get_stream().addressof())
        call = matmul(state.get_int64("side"), stream)
        call()  # cuBLAS allocates for a new stream, and must not do so behind a blocking kernel
        state.exec(lambda _: call(), batched=False)

    benchmark = bench.register(cold)
    benchmark.add_int64_axis("side", SIDES)
    benchmark.add_int64_axis("rerun", range(reruns))
    bench.run_all_benchmarks(["nvbench", "--quiet", "--timeout", str(MAX_TIME_S), "--json", report])


def by_nvbench(reruns: int) -> dict[int, list[float]]:
    """In a process of its own, since it resets the device when it ends."""
    with tempfile.TemporaryDirectory() as folder:
        report, store = Path(folder, "nvbench.json"), labkit.Store(Path(folder, "store.sqlite"))
        command = [sys.executable, __file__, f"--reruns={reruns}", f"--nvbench={report}"]
        subprocess.run(command, check=True)
        store.import_json(report)
        rows = store.results().to_dict("records")
    return {n: [row["median_s"] for row in rows if row["params"]["side"] == n] for n in SIDES}


def spread(times_s: list[float]) -> str:
    middle_s = statistics.median(times_s)
    return f"{units.seconds(middle_s)}, {(max(times_s) - min(times_s)) / middle_s:.2%}"


def rerun(cache: str, reruns: int) -> None:
    for side in SIDES:
        timings = [labkit.measure(matmul(side), cache=cache) for _ in range(reruns)]
        times_s, own = [t.median for t in timings], spread([t.kernel_time for t in timings])
        each = " ".join(f"{time_s * 1e6:.2f}" for time_s in times_s)
        print(f"{side}², {cache}: {spread(times_s)}; its kernels {own}; in µs {each}", flush=True)


def warm(reruns: int) -> None:
    rerun("warm", reruns)
    copies = [operands(SIDES[-1]).clone() for _ in range(reruns)]
    moved_s = [labkit.measure(functools.partial(torch.mm, *pair)).median for pair in copies]
    print(f"{SIDES[-1]}², warm, each time at another address: {spread(moved_s)}")


def cold(reruns: int) -> None:
    rerun("cold", reruns)
    for side, times_s in by_nvbench(reruns).items():
        print(f"{side}², cold, by nvbench: {spread(times_s)}")


def streams(_: int) -> None:
    others = [torch.cuda.Stream() for _ in range(SIDE_STREAMS)]
    for side in (*SIDES, 4096):
        aside_s = [labkit.measure(matmul(side, stream)).median for stream in others]
        here_s = labkit.measure(matmul(side)).median
        shares = " ".join(f"{time_s / here_s - 1:+.1%}" for time_s in aside_s)
        print(f"{side}², {units.seconds(here_s)}; unjoined on side streams: {shares}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (warm, cold, streams)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--reruns", type=int, default=10)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--nvbench", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.nvbench:
        run_nvbench(options.reruns, options.nvbench)
    else:
        print(torch.cuda.get_device_name(), "- the median, and the range of the reruns")
        for name in [options.only] if options.only else parts:
            parts[name](options.reruns)
