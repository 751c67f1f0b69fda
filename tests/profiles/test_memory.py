import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trace_builders import allocation, from_events, small_step, span

import labkit
from labkit.profiles.peak_memory import peak_call

MIB = 2**20


def test_what_is_live_at_the_peak_has_its_op_and_its_module():
    layers = torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4)
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(8, 64)
    memory = labkit.profile(lambda: model(x), "cpu").memory
    assert (memory.devices, memory.before_bytes, memory.peak_bytes) == (
        ("cpu",),
        0,
        2 * 8 * 512 * 4,
    )
    assert memory.at_peak[["bytes", "op", "shapes", "module"]].values.tolist() == [
        [8 * 512 * 4, "aten::linear", "8×64, 512×64, 512", "Sequential > Linear"],
        [8 * 512 * 4, "aten::relu", "8×512", "Sequential > ReLU"],
    ]
    assert memory.at_peak["allocated_us"].max() == memory.peak_us < memory.at_peak["freed_us"].min()
    assert list(memory.over_time["allocated_bytes"].iloc[[0, -1]]) == [0, 0]


def test_recording_shapes_keeps_no_tensor_alive():
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 64), torch.randn(16, 32)

    def step():
        model(x).sum().backward()
        model.zero_grad()

    memory = labkit.profile(step, "cpu").memory
    assert memory.peak_bytes == peak_call(step, torch.device("cpu"))[1]  # which records no shapes
    assert memory.at_peak["bytes"].sum() == memory.peak_bytes


def test_an_earlier_profile_does_not_change_the_peak():
    kept = []
    labkit.profile(lambda: kept.append(torch.empty(1000)), "cpu", warmup=0)
    memory = labkit.profile(lambda: (kept.clear(), torch.empty(10)), "cpu", warmup=0).memory
    assert (memory.before_bytes, memory.peak_bytes) == (0, 40)


def test_a_gpus_memory_from_before_the_profile_is_shown_as_such(tmp_path):
    memory = from_events(tmp_path, small_step()).memory
    assert (memory.devices, memory.device) == (("cuda:0", "cpu"), "cuda:0")
    assert (memory.before_bytes, memory.peak_bytes, memory.peak_us) == (MIB, 6 * MIB, 782)
    assert memory.at_peak[["bytes", "op", "module"]].values.tolist() == [
        [3 * MIB, "aten::gemm", "gemm net"],
        [2 * MIB, "aten::relu", "gemm net"],
        [MIB, "(held before the profile)", ""],
    ]
    assert memory.on("cpu").peak_bytes == 64 and memory.on(torch.device("cuda")).device == "cuda:0"
    with pytest.raises(ValueError, match="of cuda:0 and cpu, not of 'cuda:1'"):
        memory.on("cuda:1")


@pytest.mark.parametrize("spelled", [str, float])
def test_numbers_may_be_text_or_have_a_point(tmp_path, spelled):
    event = allocation(0, 8, 1, 24, gpu=1)
    event["args"] = {key: spelled(value) for key, value in event["args"].items()}
    memory = from_events(tmp_path, [event]).memory
    assert (memory.device, memory.before_bytes, memory.peak_bytes) == ("cuda:1", 16, 24)


def test_totals_that_the_events_do_not_explain_are_said(tmp_path):
    more = from_events(tmp_path, [allocation(0, 8, 1, 8), allocation(1, 8, 2, 100)]).memory
    assert more.at_peak[["bytes", "op"]].values.tolist()[0] == [84, "(allocation not recorded)"]
    less = from_events(tmp_path, [allocation(0, 8, 1, 8), allocation(1, 9, 2, 9)]).memory
    assert "8 B more than the peak" in less._data(100)["devices"]["cuda:0"]["notes"][0]


@given(st.lists(st.integers(0, 7), min_size=1, max_size=60), st.booleans(), st.booleans())
def test_the_peak_of_any_allocations_and_frees(tmp_path, addresses, has_totals, has_addresses):
    live, events = {0: 1, 1: 2}, []  # by address. These two were held before.
    unseen = 0 if has_totals else sum(size for at, size in live.items() if at not in addresses)
    states = [dict(live)]
    for ts, address in enumerate(addresses):
        size = -live.pop(address) if address in live else live.setdefault(address, 2**address)
        total = sum(live.values()) if has_totals else None
        events.append(allocation(ts, size, address if has_addresses else None, total))
        states.append(dict(live))
    memory = from_events(tmp_path, [span("op", 0, 99), *events]).memory
    totals = [sum(state.values()) - unseen for state in states]
    assert list(memory.over_time["allocated_bytes"]) == totals
    assert memory.peak_bytes == max(totals) == memory.at_peak["bytes"].sum()
    assert set(memory.at_peak["op"]) <= {"op", "(held before the profile)"}
    drawn = memory._data(40)["devices"]["cuda:0"]
    assert len(drawn["allocated"]) <= 10 and bool(drawn["notes"]) == (len(totals) > 10)
    assert {max(totals), min(totals)} <= set(drawn["allocated"])
    assert list(itertools.accumulate(drawn["steps_ns"]))[-1] == 1000 * (len(addresses) - 1)


def test_a_trace_without_allocations_says_how_to_record_them(tmp_path):
    with pytest.raises(ValueError, match="profile_memory=True"):
        from_events(tmp_path, [span("op", 0, 1)]).memory  # noqa: B018
