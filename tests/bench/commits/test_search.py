import numpy as np
import pytest

from labkit.bench.commits.search import Search


def search(seed, *, slowdown=0.15, outliers=0.0, broken=()):
    """Of 32 commits with 3% noise. Gives the true culprit, the answer and the cost."""
    generator = np.random.default_rng(seed)
    culprit, measured = int(generator.integers(1, 32)), []

    def measure(commit):
        measured.append(commit)
        if int(commit) - culprit in broken and 0 < int(commit) < 31:
            return None
        noise = generator.normal(1, 0.03) * (1.5 if generator.random() < outliers else 1)
        return (1 + slowdown * (int(commit) >= culprit)) * noise

    return culprit, Search(measure, 0.05).find(list(map(str, range(32)))), len(measured)


@pytest.mark.parametrize("outliers", [0, 0.05])
def test_the_slow_commit_is_named_despite_noise(outliers):
    outcomes = [search(seed, outliers=outliers) for seed in range(40)]
    named = [
        bool(step and step.is_certain and step.suspects == [str(at)]) for at, step, _ in outcomes
    ]
    assert sum(named) >= 38
    assert np.mean([count for *_, count in outcomes]) < 20


def test_noise_alone_names_no_commit():
    steps = [search(seed, slowdown=0)[1] for seed in range(40)]
    assert not any(step and step.is_certain for step in steps)


def test_commits_that_do_not_run_beside_the_step_are_suspects_too():
    for seed in range(10):
        culprit, step, _ = search(seed, broken=(-5, -1, 0, 4))
        wanted = range(max(1, culprit - 1), min(31, culprit + 1) + 1)
        assert step.suspects == list(map(str, wanted))


def test_an_end_that_does_not_run_gives_no_answer():
    assert Search({"a": 1.0, "b": 2.0}.get, 0.05).find(["a", "b", "c"]) is None
