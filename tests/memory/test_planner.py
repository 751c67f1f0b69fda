import itertools

import pytest
from helpers import public_file
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.memory import planner
from labkit.memory.planner import Buffer, lay_out
from labkit.memory.traces.read import read_trace

PEAKS = {"C": 1_039_360, "D": 986_112, "J": 989_184}
COUNTS = dict(
    zip("ABCDEFGHIJK", [154, 170, 203, 213, 215, 296, 308, 316, 374, 409, 454], strict=True)
)


def assert_valid(buffers, layout):
    placed = [(b, at, at + b.size_bytes) for b, at in zip(buffers, layout.offsets, strict=True)]
    assert all(0 <= start <= end <= layout.size_bytes for _, start, end in placed)
    for (one, start, end), (other, other_start, other_end) in itertools.combinations(placed, 2):
        if one.lower < other.upper and other.lower < one.upper:
            assert min(end, other_end) <= max(start, other_start)


@pytest.mark.parametrize("name", COUNTS)
def test_minimalloc_instances_fit_in_a_fifth_over_capacity(name):
    buffers = read_trace(public_file(f"minimalloc/{name}.1048576.csv")).buffers
    layout = lay_out(buffers)
    assert_valid(buffers, layout)
    assert (len(buffers), layout.peak_live_bytes) == (COUNTS[name], PEAKS.get(name, 2**20))
    assert layout.size_bytes <= 1.2 * 2**20


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 9), st.integers(0, 999)), max_size=20),
    st.sampled_from([1, 64]),
    st.sampled_from([0, 5000]),
)
def test_any_plan_is_valid(monkeypatch, drawn, alignment, most_searched):
    monkeypatch.setattr(planner, "_MAX_SEARCHED", most_searched)
    monkeypatch.setattr(planner, "_MAX_TRIES", 20)
    buffers = [Buffer(lower, lower + life, size) for lower, life, size in drawn]
    layout = lay_out(buffers, alignment)
    assert_valid(buffers, layout)
    assert all(offset % alignment == 0 for offset in layout.offsets)
    live = [sum(b.size_bytes for b in buffers if b.lower <= t < b.upper) for t in range(-9, 19)]
    assert layout.peak_live_bytes == max(live) <= layout.size_bytes
    assert layout == lay_out(buffers, alignment)
