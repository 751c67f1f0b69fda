"""How often a step in a simulated history is placed, and how often a flat one gets a false step."""

import numpy as np

from labkit.results.history.change_points import levels

HISTORIES, NOISE, STEP, WITHIN_RUNS = 2000, 0.02, 0.05, 2
generator = np.random.default_rng(0)


def steps_in(times_s: np.ndarray) -> list[np.ndarray]:
    runs = times_s.shape[1]
    starts = levels(times_s.ravel(), np.arange(HISTORIES) * runs).starts
    return [each[1:] % runs for each in np.split(starts, np.flatnonzero(starts % runs == 0)[1:])]


def flat(runs: int, blips: float) -> np.ndarray:
    """A share of the runs are blips, of up to three times the time."""
    shape = HISTORIES, runs
    blip = np.where(generator.random(shape) < blips, generator.uniform(1.1, 3, shape), 1)
    return 1e-3 * generator.normal(1, NOISE, shape) * blip


print("runs  blips  placed  with no other step  false steps")
for blips in (0, 0.02):
    for runs in (12, 20, 30, 60, 200, 1000):
        places = generator.integers(runs // 4, runs - runs // 4 + 1, HISTORIES)
        stepped = flat(runs, blips) * (1 + STEP * (np.arange(runs) >= places[:, None]))
        hits = [
            abs(at - place) <= WITHIN_RUNS
            for at, place in zip(steps_in(stepped), places, strict=True)
        ]
        placed, alone = np.mean([h.any() for h in hits]), np.mean([list(h) == [True] for h in hits])
        false = np.mean([len(found) > 0 for found in steps_in(flat(runs, blips))])
        print(f"{runs:4} {blips:6.0%} {placed:7.1%} {alone:19.1%} {false:12.1%}")
