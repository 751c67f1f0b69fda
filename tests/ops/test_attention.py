import pytest
import torch
from helpers import TOLERANCES, relative_error

from labkit.ops import attention, strips


def attend(queries, tokens):
    batch, count, _ = tokens.shape
    out = torch.empty_like(queries)
    if shape := attention.scratch_shape(tokens.shape, tokens.device, tokens.dtype):
        return attention.attend_fused(queries, tokens, out, tokens.new_empty(shape))
    rows = attention.chunk_queries(batch, count, tokens.device)
    return attention.attend_unfused(queries, tokens, out, rows)


@pytest.mark.parametrize(("batch", "count"), [(1, 1), (2, 16), (2, 37)])
def test_chunks_match_float64_even_with_large_scores(device, dtype, batch, count, monkeypatch):
    monkeypatch.setattr(attention, "_CHUNK_SCORES", 500)
    monkeypatch.setattr(strips, "CPU_ELEMENTS", 500)
    queries, tokens = torch.randn(2, batch, count, 32, device=device, dtype=dtype)
    queries, tokens = queries / 4 + 1, tokens / 4 + 1  # scores near 32, and close together
    exact = (queries.double() @ tokens.double().mT).softmax(-1) @ tokens.double()
    assert relative_error(attend(queries, tokens), exact) < TOLERANCES[dtype]


@pytest.mark.parametrize(("batch", "count", "channels"), [(1, 300, 136), (2, 129, 8)])
def test_tiles_whose_scores_lie_far_apart(device, monkeypatch, batch, count, channels):
    monkeypatch.setattr(attention, "_FUSED_CHUNK_TILES", 2)
    queries, tokens = torch.randn(2, batch, count, channels, device=device).half()
    tokens *= torch.tensor([1, 30, 0.1], device=device).repeat_interleave(128)[:count, None].half()
    queries[:, ::2] /= 100  # for these, every tile counts
    exact = (queries.double() @ tokens.double().mT).softmax(-1) @ tokens.double()
    mixed = attend(queries, tokens)
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        assert relative_error(mixed[:, rows], exact[:, rows]) < TOLERANCES[torch.float16]


def test_a_long_row_keeps_its_small_probabilities_in_fp16(device):
    count = 2**17 + 5
    scores = torch.randn(1, 2, count + 11, device=device)
    exact = scores[..., :count].double().softmax(-1) * attention._GAIN
    weights = attention._softmax(scores, count, torch.float16)
    assert relative_error(weights[..., :count], exact) < TOLERANCES[torch.float16]
    assert not weights[..., count:].any()
