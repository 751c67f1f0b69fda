"""Ops, timeline and memory survive a Chrome trace and a store."""

import gzip
import json

import pytest
import torch
from helpers import AWKWARD, public_file, small_suite
from hypothesis import given
from trace_builders import allocation, from_events, small_step, span, traces

import labkit
from labkit.profiles.formats import stored
from labkit.profiles.formats.folded import folded
from labkit.profiles.formats.packed_json import pack, unpack


def contents(profile):
    stacks = {weight: sorted(folded(profile._tree, weight)) for weight in profile.weights}
    timeline, memory = profile._over_time(10**6)
    return stacks, sorted(map(repr, profile._calls)), timeline, memory


def exported(profile, path):
    profile.save(path)
    return labkit.read_profile(path)


def through_a_store(profile):
    return stored.from_json(json.loads(json.dumps(stored.to_json(profile))), "title", [])


@given(traces())
def test_any_trace_comes_back_whole(tmp_path, events):
    profile = from_events(tmp_path, events)
    assert contents(exported(profile, tmp_path / "t.trace")) == contents(profile)
    assert contents(through_a_store(profile)) == contents(profile)


@pytest.mark.parametrize(
    "file",
    [
        "kineto_cuda_a100_alexnet.json.gz",
        "kineto_rocm_mi250_train.json.gz",
        "chrome69_begin_end.json",
    ],
)
def test_a_real_trace_comes_back_whole(tmp_path, file):
    profile = labkit.read_profile(public_file(f"traces/{file}"))
    again = exported(profile, tmp_path / "t.json.gz")
    assert contents(again) == contents(profile) and again.warnings == profile.warnings


def test_a_captured_profile_comes_back_whole(tmp_path):
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 64), torch.randn(16, 32)
    profile = labkit.profile(lambda: model(x).sum().backward(), "cpu", python=True)
    assert contents(exported(profile, tmp_path / "t.json.gz")) == contents(profile)


def test_an_export_is_a_chrome_trace_with_an_arrow_to_each_kernel(tmp_path):
    from_events(tmp_path, small_step(AWKWARD)).save(tmp_path / "t.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))["traceEvents"]
    assert all(type(event["pid"]) is type(event["tid"]) is int for event in events)
    kernels = [(e["name"], e["ts"], e["dur"]) for e in events if e.get("cat") == "kernel"]
    assert kernels == [(AWKWARD, 100, 200), ("relu", 800, 100)]
    arrows = [(event["ph"], event["ts"]) for event in events if event.get("cat") == "ac2g"]
    assert arrows == [("s", 10), ("f", 100), ("s", 785), ("f", 800)]


def test_the_flame_command_gives_idle_time_and_the_peak(tmp_path, command):
    from_events(tmp_path, small_step())
    status, out, _ = command("flame trace.json -o again.json.gz")
    assert status == 0 and "busy for 300 µs of 1.00 ms, and the peak on cuda:0 is 6.00 MiB" in out
    facts = json.loads(command("flame again.json.gz --json")[1])
    assert facts["timeline"]["idle_us"] == 700 and facts["memory"]["cpu"]["peak_bytes"] == 64
    (tmp_path / "t.folded").write_text("a 1\n")
    status, _, err = command("flame t.folded -o t.json.gz")
    assert status == 2 and "only sums" in err and not (tmp_path / "t.json.gz").exists()


def test_a_suites_stored_profiles_have_all_their_views():
    store = labkit.Store()
    small_suite(cases=[{"n": 8}]).run(store=store, profile=True)
    profile = store.profiles()["profile"][0]
    assert profile.ops.set_index("name")["shapes"]["aten::add"][:2] == ((8,), (8,))
    assert profile.memory.peak_bytes == 32 and profile.timeline.busy_us > 0
    assert profile._source is None


def test_a_store_keeps_a_summary_of_a_large_profile(tmp_path):
    events = [
        span("op", 3 * i + i % 7 / 7, 1, **{"Input Dims": [[i % 2100]]}) for i in range(15_000)
    ]
    profile = from_events(tmp_path, events + [allocation(i, 8 + i, i) for i in range(5000)])
    assert len(json.dumps(stored.to_json(profile))) < 80_000
    again = through_a_store(profile)
    assert again.timeline.lanes.equals(profile.timeline.lanes)
    assert again.timeline.gaps.equals(profile.timeline.gaps)
    assert (
        again.memory.peak_bytes == profile.memory.peak_bytes == again.memory.at_peak["bytes"].sum()
    )
    assert again.ops.head(50)["total"].equals(profile.ops.head(50)["total"])
    assert again.warnings == ["Ops that took little time were not stored: 100."]
    assert "timeline" in again._view().over_time
    for refused in (lambda: again.save(tmp_path / "t.trace"), lambda: again.timeline.between(0, 1)):
        with pytest.raises(ValueError, match="only a summary"):
            refused()


def test_a_profile_stored_by_an_earlier_labkit_has_its_flame_graph_only(tmp_path):
    profile = from_events(tmp_path, small_step())
    old = stored.from_json(profile._tree.to_json(), "old", [])
    assert old.frames.equals(profile.frames) and not old._view().over_time
    for view in ("timeline", "memory"):
        with pytest.raises(ValueError, match="earlier labkit"):
            getattr(old, view)


def test_damaged_events_in_a_store_are_refused(tmp_path):
    whole = stored.to_json(from_events(tmp_path, small_step()))
    looped = unpack(whole["events"])
    looped["spans"]["parent"][0] = 0
    for events in (pack(looped), whole["events"][:40]):
        with pytest.raises(ValueError, match=r"not there|truncated"):
            stored.from_json(whole | {"events": events}, "title", [])
