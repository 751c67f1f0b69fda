import gzip
import itertools
import json

import pytest
import torch
from helpers import public_file
from hypothesis import given
from hypothesis import strategies as st
from trace_builders import from_events, kernel, small_step, span, traces

import labkit


def covered(events):
    """The length of their union, found without labkit."""
    total, reached = 0, -1
    for event in sorted(events, key=lambda event: event["ts"]):
        end = event["ts"] + event["dur"]
        total += max(0, end - max(event["ts"], reached))
        reached = max(reached, end)
    return total


def test_a_gap_names_what_the_host_was_in(tmp_path):
    timeline = from_events(tmp_path, small_step()).timeline
    assert (timeline.duration_us, timeline.busy_us, timeline.idle_us) == (1000, 300, 700)
    assert timeline.lanes.values.tolist() == [
        ["stream 7", "stream", 2, 300, 700],
        ["gemm thread", "thread", 6, 120, 880],  # the module and the annotation are not work
    ]
    assert timeline.gaps[timeline.gaps["lane"] == "stream 7"].values.tolist() == [
        ["stream 7", 300, 500, "relu", "load gemm"],
        ["stream 7", 0, 100, "gemm", "aten::gemm"],
        ["stream 7", 900, 100, "", "nn.Module: gemm net"],
    ]
    assert repr(timeline) == "<Timeline 'trace.json': the GPU is busy for 300 µs of 1.00 ms>"


def test_a_part_of_a_timeline_has_its_own_figures(tmp_path):
    timeline = from_events(tmp_path, small_step()).timeline
    part = timeline.between(250, 850)
    assert (part.duration_us, part.busy_us) == (600, 100)
    assert part.between(0, float("inf")).duration_us == 600
    assert (
        from_events(tmp_path, [span("a", 0, 1), span("b", 8, 1)]).timeline.between(2, 3).lanes.empty
    )
    for start, end, cause in [
        (5, 5, "no time lies"),
        (2000, 3000, "0.0 to 1000.0"),
        ("a", 1, "'a'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            timeline.between(start, end)


@pytest.mark.parametrize("file", ["cuda_a100_alexnet", "rocm_mi250_train"])
def test_the_busy_time_of_real_streams(file):
    path = public_file(f"traces/kineto_{file}.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    timeline = labkit.read_profile(path).timeline
    assert timeline.busy_us == pytest.approx(covered(work), abs=0.02)
    streams = timeline.lanes.query("kind == 'stream'")
    assert dict(zip(streams["lane"], streams["busy_us"], strict=True)) == pytest.approx(
        {
            f"stream {tid}": covered([event for event in work if event["tid"] == tid])
            for tid in {event["tid"] for event in work}
        },
        abs=0.02,
    )
    assert streams["spans"].sum() == len(work)


def test_a_threads_busy_time_is_the_self_time_of_torch_profiler(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model(torch.randn(8, 16)).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    timeline = labkit.read_profile(tmp_path / "trace.json").timeline
    theirs_us = sum(average.self_cpu_time_total for average in profiler.key_averages())
    assert timeline.lanes["busy_us"].sum() == pytest.approx(theirs_us, abs=0.1)


@given(traces(), st.integers(1, 30))
def test_merging_loses_no_span_and_changes_no_figure(tmp_path, events, limit):
    timeline = from_events(tmp_path, events).timeline
    kernels = [event for event in events if event.get("cat") == "kernel"]
    if kernels:
        assert timeline.busy_us == pytest.approx(covered(kernels))
    whole, merged = timeline._data(1000), timeline._data(limit)
    assert whole["lanes"] == merged["lanes"] and not whole["notes"]
    for lane, rows in zip(merged["lanes"], merged["rows"], strict=True):
        assert sum(sum(counts) for _, _, _, counts, _ in rows) == lane["spans"]
    pairs = list(zip(*(itertools.chain(*data["rows"]) for data in (whole, merged)), strict=True))
    for spans, boxes in pairs:
        around = list(zip(itertools.accumulate(boxes[0]), boxes[1], strict=True))
        for start, width in zip(itertools.accumulate(spans[0]), spans[1], strict=True):
            assert any(left <= start and start + width <= left + wide for left, wide in around)
    before, after = (sum(len(pair[side][0]) for pair in pairs) for side in (0, 1))
    assert after <= max(limit, len(pairs))
    assert any("merged" in note for note in merged["notes"]) == (after < before)


def test_what_a_timeline_leaves_out_is_said(tmp_path):
    events = [span(f"{'long ' * 20}{i}", i, 1000 - 2 * i) for i in range(130)]
    events += [kernel("k", 0, 5, gpu=gpu) for gpu in (0, 1)]
    events += [span("brief", 0, 1, tid=tid) for tid in range(2, 102)]
    timeline = from_events(tmp_path, events).timeline
    assert list(timeline.lanes["lane"][:3]) == ["GPU 0, stream 7", "GPU 1, stream 7", "thread 1"]
    lanes, depth, names = timeline._data(1000)["notes"]
    assert lanes.endswith("left out: 3.") and depth.endswith("not drawn: 2.") and "names" in names


def test_a_profile_of_sums_has_no_timeline(tmp_path):
    (tmp_path / "t.folded").write_text("a;b 1\n")
    with pytest.raises(ValueError, match="no timeline: folded stacks"):
        labkit.read_profile(tmp_path / "t.folded").timeline  # noqa: B018
