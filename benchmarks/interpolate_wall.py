"""`labkit.interpolate` against `F.interpolate` by wall time, launch included, on the suite's grid.

Each case is checked first. Then the two take turns, each making calls back to back and waiting for
the device. A case's speed-up is the median over those rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F

import labkit
from labkit import devices
from labkit.suites.interpolate_suite import _TOLERANCES, _reference

ROUND_S = 5e-4  # long enough that the final wait counts for little
LEAST_ROUNDS = 15

Calls = tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]


def calls(x: torch.Tensor, options: dict[str, Any], ys: Any = None, grad: Any = None) -> Calls:
    """PyTorch's and labkit's, written as a program would write them."""
    if ys is not None:
        return (
            lambda: torch.autograd.grad(ys["PyTorch"], x, grad, retain_graph=True)[0],
            lambda: torch.autograd.grad(ys["labkit"], x, grad, retain_graph=True)[0],
        )
    scale, mode = options["scale_factor"], options["mode"]
    return (
        lambda: F.interpolate(x, scale_factor=scale, mode=mode),
        lambda: labkit.interpolate(x, scale_factor=scale, mode=mode),
    )


def call_s(call: Callable[[], torch.Tensor], count: int, device: torch.device) -> float:
    devices.synchronize(device)
    start_s = time.perf_counter()
    for _ in range(count):
        call()
    devices.synchronize(device)
    return (time.perf_counter() - start_s) / count


def measure(pair: Calls, device: torch.device, case_s: float) -> dict[str, float]:
    count = max(1, round(ROUND_S / max(call_s(call, 3, device) for call in pair)))
    rounds, end_s = [], time.perf_counter() + case_s
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end_s:
        order = (0, 1) if len(rounds) % 2 else (1, 0)
        times_s = {side: call_s(pair[side], count, device) for side in order}
        rounds.append((times_s[0], times_s[1]))
    return {
        "pytorch_us": 1e6 * statistics.median(theirs for theirs, _ in rounds),
        "labkit_us": 1e6 * statistics.median(ours for _, ours in rounds),
        "speedup": statistics.median(theirs / ours for theirs, ours in rounds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("sizes", "modes", "directions", "dtypes", "layouts", "scales", "device"):
        parser.add_argument(f"--{option}", help="as in labkit.suites.interpolate")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each case")
    parser.add_argument("--csv", help="a file for every case's times")
    options = vars(parser.parse_args())
    case_s, csv = options.pop("seconds"), options.pop("csv")
    device = devices.resolve(options["device"])
    sizes = options.pop("sizes") or ("1M" if device.type == "cpu" else "30k")
    torch.manual_seed(0)
    torch.autograd.set_multithreading_enabled(False)  # waking its thread would hide the difference

    rows = []
    for size in sizes.split():
        suite = labkit.suites.interpolate(sizes=size, **options)
        for case in suite.cases:
            inputs = suite.inputs(**case)
            pair, expected = calls(**inputs), _reference(**inputs)
            pair[0]()
            error = (pair[1]() - expected).norm() / expected.norm()
            assert error < _TOLERANCES[case["dtype"]], (case, error)
            rows.append({"size": size, **case, **measure(pair, device, case_s)})
            if case["direction"] == "forward":
                inputs["x"].requires_grad_()
                training = case | {"direction": "forward, needing a gradient"}
                rows.append({"size": size, **training, **measure(pair, device, case_s)})

    table = pd.DataFrame(rows)
    if csv:
        table.to_csv(csv, index=False)
    groups = table.groupby(["size", "direction"], sort=False)
    summary = groups.agg(
        cases=("speedup", "size"),
        worst=("speedup", "min"),
        median=("speedup", "median"),
        best=("speedup", "max"),
        pytorch_us=("pytorch_us", "median"),
        labkit_us=("labkit_us", "median"),
    )
    print(f"{devices.name(device)}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(summary.round(2).to_string(), "\nThe worst cases:", sep="\n")
    print(table.loc[groups["speedup"].idxmin()].round(2).to_string(index=False))


if __name__ == "__main__":
    main()
