import pytest
import torch

from labkit.ops import fingerprint


@pytest.fixture(params=[fingerprint._THREAD_BYTES, 2**15], ids=["one thread", "several"])
def tensors(device, request, monkeypatch):
    monkeypatch.setattr(fingerprint, "_THREAD_BYTES", request.param)
    return [
        torch.randn(40_000, device=device).half(),  # whole chunks, and a ragged one
        torch.randn(20_001, device=device).half()[1:],  # not aligned
        torch.randn(3, device=device).bfloat16(),
        torch.randn(4, 3, 3, 3, device=device).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 5, device=device).T,
        torch.randn(7),  # on the host, wherever the others are
    ]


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
