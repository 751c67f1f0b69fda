import math

import pytest
import torch

from labkit import package_data
from labkit.bench.studies.replay import Replay, _gains_over_naive
from labkit.memory import blocks
from labkit.memory.traces.play import POLICIES, Player
from labkit.memory.traces.read import read_trace

MIB = 2**20


def replayed(tmp_path, rows, device="cpu"):
    (tmp_path / "t.csv").write_text(f"lower,upper,size\n{rows}")
    return Replay(tmp_path / "t.csv", device, quick=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_policy_has_a_row_a_timeline_and_its_memory(tmp_path, device):
    replay = replayed(tmp_path, f"0,2,{MIB}\n1,3,0\n2,4,{MIB // 2}\n", device)
    facts = replay.facts
    assert (facts["allocations"], facts["peak_live_bytes"], facts["planned_bytes"]) == (3, MIB, MIB)
    rows = {row["policy"]: row for row in replay.rows}
    assert list(rows) == list(POLICIES) and all(row["allocate_s"] > 0 for row in rows.values())
    assert [rows[name]["efficiency"] for name in ("naive", "grow")] == [0.25, 0.5]
    assert math.isnan(rows["PyTorch"]["peak_reserved_bytes"]) == (device == "cpu")
    assert [live for live, _ in replay.timelines["naive"]] == [MIB, MIB, 0, MIB // 2, MIB // 2, 0]
    for profile in replay.profiles():
        assert profile.by("host").frames["name"].str.startswith("_take_from_new_heap").any()


@pytest.mark.parametrize("name", package_data.traces())
def test_the_pool_options_reserve_at_most_one_prefetched_heap_more(name):
    player, peaks = Player(read_trace(name), torch.device("cpu")), []
    for policy in ("naive", "all three"):
        timeline = []
        played = player.play(policy, timeline.append)
        assert torch.equal(played.stamps, player.expected_stamps())
        peaks.append(max(reserved for _, reserved in timeline))
    assert peaks[1] <= peaks[0] + played.counts["largest_prefetch_bytes"]


def test_a_trace_too_large_to_replay_is_still_planned(tmp_path):
    replay = replayed(tmp_path, f"0,2,{2**42}\n1,3,{2**42}\n")
    assert replay.facts["planned_bytes"] == 2**43 and replay.profiles() == []
    assert {row["status"] for row in replay.rows} == {"oom"} and "is free" in replay.remarks()[0]


def test_a_pool_that_hands_bytes_out_twice_gets_no_time(tmp_path, monkeypatch):
    take = blocks.Blocks.take
    monkeypatch.setattr(blocks.Blocks, "take", lambda *a: (found := take(*a)) and (found[0], 0))
    monkeypatch.setattr(blocks.Blocks, "give", lambda *a: None)
    naive, *_, pytorch = replayed(tmp_path, "0,2,8\n1,3,8\n").rows
    assert (naive["status"], pytorch["status"]) == ("wrong", "ok") and math.isnan(naive["whole_s"])


def test_a_pool_option_that_gains_nothing_is_reported():
    naive = {"peak_reserved_bytes": 8 * MIB, "rounds": 6}
    same = naive | {"allocate_speedup": 1.3, "allocate_verdict": "unclear"}
    same |= {"whole_speedup": 0.5, "whole_verdict": "slower"}
    assert _gains_over_naive(same, naive) == (
        "buys nothing here that 6 rounds can show; the whole replay takes 2.00× as long."
    )
    assert _gains_over_naive(same | {"peak_reserved_bytes": 2 * MIB}, naive).startswith(
        "it reserves 6.00 MiB less; but"
    )
