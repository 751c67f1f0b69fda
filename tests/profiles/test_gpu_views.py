"""A real model's ops, timeline and memory on a GPU, against PyTorch's own figures."""

import time

import pytest
import torch
from torch.autograd import DeviceType

import labkit
from labkit.profiles import capture

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["inference", "training"])
def step(request):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).cuda()
    x = torch.randn(8, 128, 256, device="cuda")

    def call():
        with torch.set_grad_enabled(request.param == "training"):
            loss = model(x).square().mean()
        if loss.requires_grad:
            loss.backward()
            model.zero_grad()

    return call


def test_device_time_matches_torch_profiler(step, monkeypatch, tmp_path):
    profilers, trace = [], capture._trace
    monkeypatch.setattr(
        capture, "_trace", lambda *args: profilers.append(trace(*args)) or profilers[0]
    )
    profile = labkit.profile(step)
    averages = [each for each in profilers[0].key_averages() if not each.is_user_annotation]
    kernels = [each for each in averages if each.device_type == DeviceType.CUDA]
    total_us = sum(each.self_device_time_total for each in kernels)
    streams = profile.timeline.lanes.query("kind == 'stream'")
    assert profile.total == pytest.approx(total_us, rel=1e-3)
    assert streams["spans"].sum() == sum(each.count for each in kernels)
    # A kernel may start just before the last one on its stream has ended.
    assert profile.timeline.busy_us == pytest.approx(total_us, rel=0.02)
    ours = profile.ops.groupby("name")["self"].sum()
    theirs = {each.key: each.self_device_time_total for each in averages}
    for name in ours.nlargest(5).index:
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3), name
    profile.save(tmp_path / "step.json.gz")
    again = labkit.read_profile(tmp_path / "step.json.gz")
    assert again.ops.equals(profile.ops) and again.timeline.lanes.equals(profile.timeline.lanes)
    assert again.memory.at_peak.equals(profile.memory.at_peak)


def test_the_peak_matches_the_allocators_with_and_without_the_profiler(step):
    def peak_bytes(call):
        torch.cuda.reset_peak_memory_stats()
        return call(), torch.cuda.max_memory_allocated()

    step()
    step()
    before_bytes, (_, plain_bytes) = torch.cuda.memory_allocated(), peak_bytes(step)
    profile, profiled_bytes = peak_bytes(lambda: labkit.profile(step, warmup=0))
    memory = profile.memory
    assert (memory.device, memory.before_bytes) == ("cuda:0", before_bytes)
    assert memory.peak_bytes == profiled_bytes == plain_bytes == memory.at_peak["bytes"].sum()
    by_op = memory.at_peak.groupby("op")["bytes"].sum()
    assert by_op["(held before the profile)"] == before_bytes
    assert "(allocation not recorded)" not in by_op
    assert memory.at_peak["module"].str.contains("TransformerEncoderLayer").any()


def test_two_streams_and_a_wait_on_the_host():
    x, side = torch.randn(1024, 1024, device="cuda"), torch.cuda.Stream()

    def call():
        x.sin()
        with torch.profiler.record_function("load"):
            time.sleep(0.1)
        x.cos()
        with torch.cuda.stream(side):
            x.exp()

    timeline = labkit.profile(call).timeline
    streams = timeline.lanes.query("kind == 'stream'").set_index("lane")["spans"]
    assert sorted(streams) == [1, 2]
    gap = timeline.gaps[timeline.gaps["lane"] == streams.idxmax()].iloc[0]
    assert gap["host"] == "load" and "cos" in gap["next"]
