"""How often `labkit run --against` is wrong, with every run in a process of its own.

python benchmarks/gate.py [--runs 10]

Each run is held to a baseline of its own. One variant is as it was there, and the other makes a
tenth more calls.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import labkit
from labkit import devices, units

DEVICE = devices.resolve(None)
SCALE = 8 if DEVICE.type == "cuda" else 1
# The op and its square input's side, by what limits it.
WORK = {
    "launches": (torch.sin, 32),
    "bandwidth": (torch.neg, 1024 * SCALE),
    "arithmetic": (lambda x: x @ x, 256 * SCALE),
}


def inputs(limit: str) -> tuple[str, torch.Tensor]:
    side = WORK[limit][1]
    return limit, torch.randn(side, side, device=DEVICE)


def repeated(count: int, limit: str, x: torch.Tensor) -> torch.Tensor:
    for _ in range(count):
        result = WORK[limit][0](x)
    return result


CALLS = int(os.environ.get("GATE_CALLS", 10))
suite = labkit.Suite(
    "gate",
    [{"limit": limit} for limit in WORK],
    inputs,
    {"unchanged": lambda *x: repeated(10, *x), "slowed": lambda *x: repeated(CALLS, *x)},
)


def run(store: Path, calls: int, *options: str) -> list[dict]:
    command = [sys.executable, "-m", "labkit", "run", __file__, "--json", "--store", store]
    env = {**os.environ, "GATE_CALLS": str(calls)}
    done = subprocess.run([*command, *options], env=env, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    rows = json.loads(done.stdout)
    assert all(row["status"] == "ok" for row in rows)
    assert done.returncode == any(row.get("regressed") for row in rows)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=10)
    runs = parser.parse_args().runs
    judged = collections.defaultdict(list)
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            run(baseline := Path(folder, "old.sqlite"), 10)
            for row in run(Path(folder, "new.sqlite"), 11, "--against", str(baseline)):
                judged[row["variant"], row["params"]["limit"]].append(row)
    for (variant, limit), rows in sorted(judged.items()):
        shares = sorted(row["median_s"] / row["against_s"] - 1 for row in rows)
        print(
            f"{variant}, limited by {limit}: {sum(row['regressed'] for row in rows)} of {runs} "
            f"regressed; its median moved by {shares[0]:+.1%} to {shares[-1]:+.1%}"
        )
    for row in judged["unchanged", "launches"]:
        own = units.kernels(row["kernels"], row["kernel_s"])
        print(f"unchanged, limited by launches: {units.seconds(row['median_s'])}; {own}")
