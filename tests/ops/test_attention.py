import pytest
import torch
from helpers import TOLERANCES, relative_error

from labkit.ops import _attention, _strips


@pytest.mark.parametrize(("batch", "count"), [(1, 1), (2, 16), (2, 37)])
def test_chunks_match_float64_even_with_large_scores(device, dtype, batch, count, monkeypatch):
    monkeypatch.setattr(_attention, "_CHUNK_SCORES", 500)
    monkeypatch.setattr(_strips, "CPU_ELEMENTS", 500)
    queries, tokens = torch.randn(2, batch, count, 32, device=device, dtype=dtype)
    queries, tokens = queries / 4 + 1, tokens / 4 + 1  # scores near 32, and close together
    exact = (queries.double() @ tokens.double().mT).softmax(-1) @ tokens.double()
    assert relative_error(_attention.attend(queries, tokens), exact) < TOLERANCES[dtype]


def test_a_long_row_keeps_its_small_probabilities_in_fp16(device):
    count = 2**17 + 5
    scores = torch.randn(1, 2, count + 11, device=device)
    exact = scores[..., :count].double().softmax(-1) * _attention._GAIN
    weights = _attention._softmax(scores, count, torch.float16)
    assert relative_error(weights[..., :count], exact) < TOLERANCES[torch.float16]
    assert not weights[..., count:].any()
