"""Which calls capture a graph and which replay one. A stand-in for CUDA's needs no GPU."""

import concurrent.futures
import math
import types
import weakref

import torch

from labkit.vae.run.graphs import images as cuda_graphs
from labkit.vae.run.monitor import Monitor


class Caller:
    """Calls as an engine does, and notes the length of each input that is captured."""

    def __init__(self, max_shapes=8):
        self.graphs, self.monitor, self.captures = cuda_graphs.Graphs(max_shapes), Monitor(), []
        self.graphs._capture = self.capture

    def capture(self, fn, static):
        self.captures.append(len(static))
        output = torch.full_like(static, torch.nan)  # a capture computes nothing
        graph = types.SimpleNamespace(replay=lambda: output.copy_(fn(static)))
        return cuda_graphs._Captured(graph, static, output)

    def __call__(self, length, misses=None):
        """Whether the call was replayed. Each length has a setting of its own."""
        x = torch.randn(length)
        misses = self.monitor.misses_in_a_row["graphs"] if misses is None else misses
        result, hit = self.graphs(torch.mul, torch.tensor(length), "mul", x, misses=misses)
        self.monitor.looked_up("graphs", hit)
        assert torch.equal(result, x * length)
        return hit

    def held(self):
        return [len(seen.like) for seen in self.graphs._recent.values() if seen.captured]


def test_each_of_three_shapes_misses_once():
    call = Caller()
    assert [call(length) for length in [1, 2, 3] * 3] == [False] * 3 + [True] * 6
    assert call.captures == [1, 2, 3]


def test_shapes_that_lose_their_captures_to_a_larger_one_are_captured_with_it():
    call = Caller()
    for length in (1, 2, 3):
        call.graphs.drop_captures()
        assert not call(length)
    assert all(map(call, (1, 2, 3)))


def test_shapes_that_never_come_back_cost_four_captures_and_keep_none():
    call = Caller()
    assert not any(map(call, range(1, 30)))
    assert call.captures == [1, 2, 3, 4] and call.held() == []
    # One that does come back is captured then, and its replay restores the hope.
    assert [call(length) for length in (29, 29, 40, 40)] == [False, True, False, True]


def test_giving_up_keeps_the_shapes_that_came_back():
    call = Caller()
    for length in (1, 1, 2, 3, 4, 5, 6):
        call(length)
    assert call.held() == [1] and call(1)


def test_a_caller_without_hope_captures_only_a_shape_that_comes_back():
    call = Caller()
    assert [call(length, math.inf) for length in (1, 2, 2, 2)] == [False, False, False, True]
    assert call.captures == [2]


def test_with_room_for_one_graph_alternating_shapes_stop_being_captured():
    call = Caller(max_shapes=1)
    for length in [1, 2] * 10:
        assert not call(length) and call.held() in ([], [length])
    assert len(call.captures) == 4


def test_a_shape_is_captured_only_in_the_thread_and_with_the_switches_that_ran_it(monkeypatch):
    call = Caller()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(call, 1).result()
    call(2)
    call.graphs.drop_captures()
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
        call(3)
    assert call.held() == [3]
    call(4)
    assert call.held() == [2, 3, 4]


def test_a_capture_that_fails_is_tried_once():
    call, tries = Caller(), []

    def refuse(fn, static):
        tries.append(len(static))
        raise RuntimeError("refused")

    call.graphs._capture = refuse
    assert not any(map(call, (1, 2, 1, 1, 2, 1, 1)))
    assert tries == [1, 2] and call.graphs.error == "RuntimeError: refused"


def test_the_graphs_keep_neither_the_function_nor_the_input():
    """The function is their engine's, which must be freed as soon as it is dropped."""
    graphs, x, fn = cuda_graphs.Graphs(), torch.ones(2), lambda setting, x: -x
    graphs._capture = lambda fn, static: cuda_graphs._Captured(None, static, fn(static))
    graphs(fn, None, "neg", x, misses=0)
    references = weakref.ref(fn), weakref.ref(x)
    del fn, x
    assert [reference() for reference in references] == [None, None]
