"""Which chunks are captured and replayed. A stand-in for CUDA's graphs needs no GPU."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from labkit.vae.run.graphs import lent
from labkit.vae.run.monitor import Monitor


@pytest.fixture
def log(monkeypatch):
    """Says how each chunk ran."""
    entries = []

    def capture(fn, device, others):
        return types.SimpleNamespace(replay=lambda: entries.append("replayed")), 7

    monkeypatch.setattr(lent, "capture", capture)
    return entries


def runner(log, monitor=None):
    graphs = lent.LentGraphs(torch.device("cpu"), monitor or Monitor())
    return lambda name, block=0: graphs.run(name, block, lambda: log.append("launched") or 7)


def test_a_kind_of_chunk_is_replayed_from_its_second_time_and_runs_once_each_time(log):
    assert list(map(runner(log), "abbba")) == [7] * 5
    assert log == ["launched", "launched", "replayed", "replayed", "replayed"]


def test_captures_stop_while_the_block_moves_too_often_for_them_to_pay(log):
    run = runner(log)
    for call in range(30):
        run("a", call // 3)
    assert log[6:] == ["launched"] * 24
    for _ in range(9):
        run("a", -1)
    run("a", -2), run("a", -2)
    assert log[30:] == ["launched"] * 4 + ["replayed"] * 5 + ["launched", "replayed"]


def test_a_thread_launches_a_chunk_itself_before_it_captures_one(log):
    run = runner(log)
    with ThreadPoolExecutor(1) as other:
        other.submit(run, "a").result()
    run("a"), run("a")
    assert log == ["launched", "launched", "replayed"]


def test_after_a_failed_capture_chunks_are_launched_and_none_is_tried_again(log, monkeypatch):
    def refuse(*arguments):
        log.append("refused")
        raise RuntimeError("no capture")

    monkeypatch.setattr(lent, "capture", refuse)
    run = runner(log, monitor := Monitor())
    assert list(map(run, "aaa")) == [7] * 3 and "no capture" in monitor.graph_error
    assert log == ["launched", "refused", "launched", "launched"]
