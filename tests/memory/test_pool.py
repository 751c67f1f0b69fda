import itertools
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.memory import background, heaps
from labkit.memory.traces.driver import driver_source

MIB = 2**20
NAIVE = {"size_check": False, "prefetch": False, "grow": False}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
policies = st.fixed_dictionaries({name: st.booleans() for name in NAIVE})
sizes = st.one_of(st.integers(0, 2000), st.integers(1, 3 * MIB), st.integers(MIB, 12 * MIB))
dtypes = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
actions = st.one_of(
    st.tuples(st.just("empty"), sizes, dtypes),
    st.tuples(st.just("empty"), sizes, dtypes),
    st.tuples(st.sampled_from(["release", "drop", "trim"]), st.integers(0, 99), st.none()),
)


def settle():
    """Twice, since a prefetch queues the warming of its heap."""
    for _ in range(2):
        background.submit(int).result(60)


def watched(pool, fails=lambda: False):
    """The size of each heap that `pool` asks for, and whether it asks on the caller's time."""
    source, calls = pool._heaps.source, []

    def spy(size_bytes):
        if fails():
            raise torch.OutOfMemoryError("none left")
        calls.append((size_bytes, threading.current_thread().name != "labkit-pool"))
        return source(size_bytes)

    pool._heaps.source = spy
    return calls


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=150)
@given(policies, st.lists(actions, max_size=40), st.lists(st.booleans(), min_size=1, max_size=9))
def test_live_tensors_are_aligned_and_apart_even_when_heaps_fail(device, policy, steps, failures):
    pool, live = labkit.Pool(device, **policy), []
    failing = itertools.cycle(failures)
    watched(pool, lambda: next(failing))
    for stamp, (action, number, dtype) in enumerate(steps):
        if action == "empty":
            try:
                live.append((pool.empty([number // dtype.itemsize], dtype), stamp))
            except torch.OutOfMemoryError:
                assert any(failures)
            else:
                live[-1][0][::1000] = stamp
        elif action == "trim":
            pool.trim()
        elif live and action == "release":
            pool.release(live.pop(number % len(live))[0])
        elif live:
            del live[number % len(live)]
        spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t, _ in live if t.numel())
        assert all(start % 512 == 0 for start, _ in spans)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        stats = pool.stats()
        assert stats["reserved_bytes"] >= stats["live_bytes"] == sum(t.nbytes for t, _ in live)
    assert all((tensor[::1000] == stamp).all() for tensor, stamp in live)
    live.clear()
    failing = itertools.repeat(False)
    assert pool.empty(MIB).fill_(1).sum() == MIB
    pool.trim()
    assert pool.stats()["reserved_bytes"] == pool._heaps.busy_bytes == 0


@pytest.mark.parametrize("shape", [(), 5, (0, 3), [2, 3, 4], torch.Size([7])])
def test_a_tensor_is_like_torchs_own(shape):
    pool, like = labkit.Pool("cpu"), torch.empty(shape)
    tensor = pool.empty(shape)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (like.shape, like.stride(), like.dtype)
    assert tensor.untyped_storage().nbytes() == like.nbytes  # or torch.save would write the heap
    pool.release(tensor)


def test_writing_to_one_tensor_does_not_upset_autograd_about_another():
    pool, weight = labkit.Pool("cpu"), torch.ones(4, requires_grad=True)
    with torch.inference_mode():
        pool.empty(4)
    saved, other = pool.empty(4).fill_(3), pool.empty(4)
    loss = (weight * saved).sum()
    other.zero_()
    loss.backward()
    assert weight.grad.tolist() == [3] * 4


def test_a_view_keeps_a_dropped_tensors_memory_even_past_the_pool():
    pool = labkit.Pool("cpu")
    view = pool.empty(100).fill_(7)[50:].numpy()
    pool.empty(100).zero_()
    pool.trim()
    assert pool.stats()["live_bytes"] == 400
    del pool
    assert (view == 7).all()


def test_bad_input_names_the_cause_and_changes_nothing():
    pool = labkit.Pool("cpu")
    held, gone = pool.empty(8), pool.empty(8)
    pool.release(gone.view(2, 4))
    successor = pool.empty(8)
    assert successor.data_ptr() == gone.data_ptr()
    for call, cause in [
        (lambda: pool.release(gone), "released already"),
        (lambda: pool.release(torch.empty(8)), "not from this pool"),
        (lambda: pool.release(held[:4]), "only a part"),
        (lambda: pool.release(3), "takes a tensor"),
        (lambda: pool.empty((2, -1)), "negative"),
        (lambda: pool.empty((2.5,)), "whole numbers"),
        (lambda: pool.empty(2, "fp32"), "torch.dtype"),
        (lambda: labkit.Pool("cpu", grow="no"), "True or False"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    for shape in (2**50, (2**40, 2**40)):
        with pytest.raises(torch.OutOfMemoryError):
            pool.empty(shape)
    assert pool.stats()["live_bytes"] == 64 and pool.stats()["requests"] == 3


def test_pool_statistics_follow_their_definitions():
    pool = labkit.Pool("cpu", **NAIVE)
    pool.release(pool.empty(6 * MIB, torch.uint8))  # idle from now on: wasted, but not stranded
    held = [pool.empty(size * MIB, torch.uint8) for size in (3, 3, 1)]
    stats = pool.stats()
    assert (stats["hit_rate"], stats["heaps_created"], len(held)) == (1 / 4, 3, 3)
    assert (stats["efficiency"], stats["fragmentation"]) == (7 / 14, 1 / 14)


def test_freed_neighbours_merge():
    pool = labkit.Pool("cpu", **NAIVE)
    quarters = [pool.empty(MIB, torch.uint8) for _ in range(4)]
    for index in (1, 3, 0, 2):
        pool.release(quarters[index])
    assert pool.empty(4 * MIB, torch.uint8).data_ptr() == quarters[0].data_ptr()


@pytest.mark.parametrize("size_check", [False, True])
def test_the_size_check_spares_a_large_request_the_search(size_check):
    pool, searches = labkit.Pool("cpu", **NAIVE | {"size_check": size_check}), []
    pool.empty(1)
    pool._heaps._lanes[0].shared.take = searches.append
    calls = watched(pool)
    pool.empty(5 * MIB, torch.uint8)
    assert calls == [(5 * MIB, True)] and len(searches) == (not size_check)


def test_heaps_double_and_all_but_the_first_come_from_the_background():
    pool, held = labkit.Pool("cpu"), []
    calls = watched(pool)
    for _ in range(4 * 20):
        held.append(pool.empty(MIB // 4, torch.uint8))
        settle()
    assert calls == [(2 * MIB, True), *((size * MIB, False) for size in (2, 4, 8, 16))]
    assert pool.stats()["hit_rate"] == 79 / 80


def test_idle_heaps_are_released_in_the_background(monkeypatch):
    monkeypatch.setattr(heaps, "_IDLE_S", 0.1)
    tuned, naive = labkit.Pool("cpu"), labkit.Pool("cpu", **NAIVE)
    held = tuned.empty(1).fill_(5)
    for pool in (tuned, naive):
        pool.empty(20 * MIB, torch.uint8)
    deadline_s = time.monotonic() + 60
    while tuned.stats()["reserved_bytes"] > 2 * MIB and time.monotonic() < deadline_s:
        time.sleep(0.05)
    assert (tuned.stats()["reserved_bytes"], held.item()) == (2 * MIB, 5)
    assert naive.stats()["reserved_bytes"] == 20 * MIB


def test_rising_sizes_do_not_pile_up():
    pool = labkit.Pool("cpu")
    for size in range(100, 200):
        pool.empty(size * MIB, torch.uint8)
    assert pool.stats()["peak_reserved_bytes"] < 500 * MIB


def test_threads_never_share_bytes():
    pool = labkit.Pool("cpu")

    def work(seed):
        draw, held = random.Random(seed), []
        for step in range(400):
            held.append(pool.empty(int(math.exp(draw.uniform(0, 13))), torch.uint8).fill_(seed))
            if len(held) > 8:
                tensor = held.pop(draw.randrange(8))
                assert tensor.min() == tensor.max() == seed
                if step % 2:
                    pool.release(tensor)
            if step % 97 == 0:
                pool.trim()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert (pool.stats()["requests"], pool.stats()["live_bytes"]) == (2400, 0)


def test_the_system_sees_what_the_pool_reports():
    def resident_bytes():
        settle()
        return psutil.Process().memory_info().rss

    torch.empty(4 * MIB).fill_(1)  # starts torch's threads
    pool, before_bytes = labkit.Pool("cpu"), resident_bytes()
    held = [pool.empty(size * MIB, torch.uint8).fill_(1) for size in [1] * 126 + [100]]
    reserved_bytes = pool.stats()["reserved_bytes"]
    assert reserved_bytes == (128 + 64 + 100) * MIB  # with a prefetched heap
    grown_bytes = resident_bytes() - before_bytes
    assert pool.stats()["live_bytes"] - 4 * MIB < grown_bytes < reserved_bytes + 4 * MIB
    for tensor in held:
        pool.release(tensor)
    pool.trim()
    assert resident_bytes() - before_bytes < 4 * MIB


@pytest.mark.gpu
def test_pytorch_sees_what_the_pool_reports():
    def requested_bytes():
        settle()
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    pool, before_bytes = labkit.Pool("cuda"), requested_bytes()
    held = [pool.empty(size * MIB, torch.uint8) for size in [1] * 30 + [100]]
    assert requested_bytes() - before_bytes == pool.stats()["reserved_bytes"]
    held.clear()
    pool.trim()
    assert requested_bytes() == before_bytes


@pytest.mark.gpu
def test_driver_heaps_bypass_pytorchs_cache():
    pool = labkit.Pool("cuda")
    pool._heaps.source = driver_source(pool._device)
    before_bytes = torch.cuda.memory_reserved()
    held = [pool.empty(MIB, torch.uint8).fill_(index) for index in range(20)]
    assert torch.cuda.memory_reserved() == before_bytes
    assert [int(tensor[-1]) for tensor in held] == list(range(20))


@pytest.mark.gpu
def test_memory_is_not_reused_before_another_stream_is_done_with_it():
    pool, side = labkit.Pool("cuda"), torch.cuda.Stream()
    tensor = pool.empty(1024).fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        total = tensor.sum()
        pool.release(tensor)
        assert pool.empty(1024).data_ptr() != tensor.data_ptr()
    assert pool.empty(1024).fill_(2).data_ptr() == tensor.data_ptr()
    torch.cuda.synchronize()
    assert total.item() == 1024
