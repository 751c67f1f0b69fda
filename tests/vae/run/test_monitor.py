import json

import pytest
import torch
from helpers import small_vae

import labkit
from labkit.vae.plan.planner import MAX_SHAPES
from labkit.vae.run.monitor import Monitor


def test_stats_before_and_after_twenty_decodes_of_three_sizes():
    decoder = labkit.Decoder(small_vae())
    fresh = decoder.stats()
    assert (fresh["calls"], fresh["plan"], fresh["time"]["mean_s"]) == (0, None, None)
    for index in range(20):
        decoder(torch.randn(1, 4, 2 + index % 3, 2))
    stats = json.loads(json.dumps(decoder.stats(), allow_nan=False))
    assert stats["calls"] == sum(stats["time"][kind] for kind in ("fast", "medium", "slow")) == 20
    assert stats["caches"] == {"hit_rate": 0.9, "weights": 0.95, "plans": 0.85, "graphs": None}
    assert stats["plan"]["why"] == "whole frames fit" and stats["plan"]["precision"] == "fp32"
    assert stats["peak_bytes"] > stats["plan"]["size_bytes"] > 0


def test_times_are_sorted_into_fast_medium_and_slow_and_only_the_recent_are_kept():
    monitor = Monitor()
    for time_s in [99.0] + [0.01] * 997 + [0.1, 0.93, 2.0]:
        monitor.called(time_s, None)
    stats = monitor.stats()
    assert stats["calls"] == 1001
    assert stats["time"] == pytest.approx({
        "mean_s": 0.013, "median_s": 0.01, "min_s": 0.01, "max_s": 2.0, "std_s": 0.069322,
        "fast": 997, "medium": 2, "slow": 1,
    }, rel=1e-4)  # fmt: skip


def test_the_plans_kept_are_bounded():
    decoder = labkit.Decoder(small_vae((8,), mid_block_add_attention=False))
    for width in range(1, MAX_SHAPES + 4):
        decoder(torch.randn(1, 4, 1, width))
    assert decoder._runner.engine.fitter.plans.cache_info().currsize == MAX_SHAPES
