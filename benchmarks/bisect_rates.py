"""How often the search of `labkit bisect` names the right commit, in simulated repositories."""

import numpy as np

from labkit.bench.commits.search import Search

TRIALS = 1000
SETTINGS = {
    "3% noise": {},
    "5% noise": {"noise": 0.05},
    "3% noise, and 5% of times 1.5× as long": {"outliers": 0.05},
    "3% noise, 1,000 commits": {"commits": 1000},
    "each commit truly differs by 3%": {"noise": 0.005, "scatter": 0.03},
    "3% noise, no slowdown": {"slowdown": 0},
}


def trial(
    seed: int,
    commits: int = 32,
    slowdown: float = 0.15,
    noise: float = 0.03,
    outliers: float = 0.0,
    scatter: float = 0.0,
) -> tuple[bool, bool, int]:
    """Whether the answer was right, whether it was wrong, and the measurements that it took."""
    generator = np.random.default_rng(seed)
    culprit, measured = generator.integers(1, commits), []
    times = generator.normal(1, scatter, commits) * (1 + slowdown * (np.arange(commits) >= culprit))

    def measure(commit: str) -> float:
        measured.append(commit)
        burst = 1.5 if generator.random() < outliers else 1
        return times[int(commit)] * generator.normal(1, noise) * burst

    step = Search(measure, 0.05).find(list(map(str, range(commits))))
    named = step.suspects if step and step.is_certain else []
    is_right = named == ([str(culprit)] if slowdown else [])
    return is_right, bool(named) and not is_right, len(measured)


for name, settings in SETTINGS.items():
    right, wrong, count = np.mean([trial(seed, **settings) for seed in range(TRIALS)], axis=0)
    print(f"| {name} | {right:.1%} | {wrong:.1%} | {count:.0f} |")
