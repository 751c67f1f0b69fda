"""How often `compare` is wrong on a CPU that other programs fight over.

python benchmarks/verdicts.py [--runs 200] [--threads 1] [--max-time-s 0.5]

A function is compared with itself, and with itself doing a tenth more work. Meanwhile a neighbour
for each core computes and copies memory in random bursts.
"""

import argparse
import collections
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import torch

import labkit


def neighbour(seed: int) -> None:
    rng = random.Random(seed)
    torch.set_num_threads(1)
    matrix, block = torch.randn(200, 200), torch.randn(2**23)
    while True:
        work = rng.choice([lambda: matrix @ matrix, block.clone])
        until_s = time.monotonic() + 10 ** rng.uniform(-3, 0)
        while time.monotonic() < until_s:
            work()
        time.sleep(10 ** rng.uniform(-3, 0))


def products(count: int, matrix: torch.Tensor) -> torch.Tensor:
    for _ in range(count):
        product = matrix @ matrix
    return product


def verdict(count: int, max_time_s: float, store: Path) -> str:
    suite = labkit.Suite(
        "verdicts",
        [{"side": 192}],
        lambda side: torch.randn(side, side),
        {"old": lambda x: products(10, x), "new": lambda x: products(count, x)},
        device="cpu",
        max_time_s=max_time_s,
    )
    return labkit.compare(suite.run(store=store), "old", "new").cases["verdict"][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--max-time-s", type=float, default=0.5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for seed in range(os.cpu_count() or 1):
        context = multiprocessing.get_context("spawn")
        context.Process(target=neighbour, args=(seed,), daemon=True).start()
    tallies = {"itself": collections.Counter(), "10% slower": collections.Counter()}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.runs):
            for tally, count in zip(tallies.values(), (10, 11), strict=True):
                tally[verdict(count, options.max_time_s, Path(folder, "runs.sqlite"))] += 1
    for name, tally in tallies.items():
        print(f"against {name}: " + ", ".join(f"{n} {word}" for word, n in tally.most_common()))
