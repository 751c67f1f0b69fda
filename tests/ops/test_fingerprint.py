import itertools

import pytest
import torch

from labkit import devices
from labkit.ops import fingerprint


@pytest.fixture(params=["one thread", "several", "folded"])
def tensors(device, request, monkeypatch):
    if request.param == "several":
        monkeypatch.setattr(fingerprint, "_THREAD_BYTES", 2**15)
    if request.param == "folded":  # as on a GPU without Triton
        monkeypatch.setattr(fingerprint, "_BLOCK_BYTES", 2**14)
        monkeypatch.setattr(fingerprint, "_on_one_device", folded)
    return [
        torch.randn(40_000, device=device).half(),  # whole chunks, and a ragged one
        torch.randn(20_001, device=device).half()[1:],  # not aligned
        torch.randn(3, device=device).bfloat16(),
        torch.randn(4, 3, 3, 3, device=device).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 5, device=device).T,
        torch.randn(7),  # on the host, wherever the others are
    ]


def folded(tensors):
    return fingerprint._digest([fingerprint._folded(tensors)])


def test_equal_contents_hash_alike(tensors):
    assert fingerprint.fingerprint(tensors) == fingerprint.fingerprint(
        [tensor.clone() for tensor in tensors]
    )


def test_any_one_changed_value_shows(tensors):
    seen = {fingerprint.fingerprint(tensors)}
    for tensor in tensors:
        for end in (0, -1):
            tensor[(end,) * tensor.ndim] *= 1.01
            seen.add(fingerprint.fingerprint(tensors))
    assert len(seen) == 1 + 2 * len(tensors)


@pytest.mark.parametrize("edit", [torch.neg, lambda tensor: tensor.roll(1), lambda t: t.flip(0)])
def test_edits_that_keep_a_sum_or_a_norm_show(tensors, edit):
    before = fingerprint.fingerprint(tensors[:1])
    assert fingerprint.fingerprint([edit(tensors[0])]) != before


def test_folding_shows_every_flipped_bit_swap_and_pair_of_flipped_signs(monkeypatch):
    monkeypatch.setattr(fingerprint, "_BLOCK_BYTES", 16)
    values = torch.arange(1.0, 34.0).half()
    sizes, edits = [19, 3, 0, 9, 2], []
    for index, bit in itertools.product(range(len(values)), range(16)):
        edits.append(values.clone())
        edits[-1].view(torch.int16)[index] ^= torch.tensor(1, dtype=torch.int16) << bit
    for pair in map(list, itertools.combinations(range(len(values)), 2)):
        swapped, negated = values.clone(), values.clone()
        swapped[pair], negated[pair] = values[pair[::-1]], -values[pair]
        edits += swapped, negated
    assert folded(values.split(sizes)) not in {folded(edit.split(sizes)) for edit in edits}


def test_moved_tensors_need_no_new_table_of_chunks(device):
    if not devices.runs_triton(device):
        pytest.skip("only Triton's kernel has a table")
    from labkit.ops.kernels.hash_chunks import _chunk_table

    weights = torch.randn(3, 2, 10_000, device=device)
    first, built = fingerprint.fingerprint(list(weights[0])), _chunk_table.cache_info().misses
    weights[1] = weights[0]
    moved, other = (fingerprint.fingerprint(list(each)) for each in weights[1:])
    assert first == moved != other and _chunk_table.cache_info().misses == built


@pytest.mark.gpu
def test_a_gpu_without_triton_hashes_in_two_blocks_and_sends_the_host_one(monkeypatch):
    weights, sent = [torch.randn(size, device="cuda") for size in (2**22 + 5, 7, 2**17)], []
    monkeypatch.setattr(fingerprint, "_digest", lambda each: sent.extend(each) or b"")
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    with devices.without_triton():
        fingerprint.fingerprint(weights)
    assert [each.nbytes for each in sent] == [fingerprint._BLOCK_BYTES]
    assert torch.cuda.max_memory_allocated() - before_bytes <= 2 * fingerprint._BLOCK_BYTES
