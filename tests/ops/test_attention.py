import pytest
import torch
from helpers import TOLERANCES, relative_error

from labkit import devices
from labkit.ops import attention

CUDA = torch.device("cuda", 0)


def attend(queries, tokens, rows=None):
    out = torch.full_like(queries, torch.nan)
    return attention.attend(queries, tokens, out, rows or queries.shape[1])


def exactly(queries, tokens):
    return (queries.double() @ tokens.double().mT).softmax(-1) @ tokens.double()


def row_errors(mixed, exact):
    """In units of the largest error that rounding the exact result could give."""
    unit = torch.finfo(mixed.dtype).eps / 2
    return (mixed - exact).norm(dim=-1) / exact.norm(dim=-1) / unit


@pytest.fixture(params=[torch.float16, torch.bfloat16])
def half(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu" and devices.runs_triton(device):
        pytest.skip("the interpreter has no bf16 arithmetic")
    return request.param


@pytest.mark.parametrize(
    ("batch", "count", "channels"), [(1, 1, 32), (2, 16, 64), (2, 37, 144), (2, 37, 8)]
)
def test_chunks_match_float64_even_with_large_scores(device, dtype, batch, count, channels):
    queries, tokens = torch.randn(2, batch, count, channels, device=device, dtype=dtype)
    queries, tokens = queries / 4 + 32 / channels, tokens / 4 + 1  # scores near 32, close together
    mixed = attend(queries, tokens, 14)
    assert relative_error(mixed, exactly(queries, tokens)) < TOLERANCES[dtype]


def test_tiles_whose_scores_lie_far_apart(device, half):
    queries, tokens = torch.randn(2, 2, 300, 32, device=device).to(half)
    tokens *= torch.tensor([1, 30, 0.1], device=device).repeat_interleave(128)[:300, None].to(half)
    queries = queries[:, 5:155]  # as a strip is
    queries[:, ::2] /= 100  # for these, every tile counts
    assert row_errors(attend(queries, tokens, 140), exactly(queries, tokens)).max() < 2


def test_peaks_of_any_height_that_the_sample_of_keys_misses(device, half):
    """Two keys in different tiles share each row, a third trails them, and the rest are a tail."""
    tokens = torch.randn(1, 1100, 32, device=device).to(half)
    tokens[..., :2] = 0
    tokens[0, [130, 1099, 600], 0] = 1
    tokens[0, 600, 1] = -1
    heights = torch.cat([torch.arange(0, 40, 0.5), torch.tensor([100, 1000, -1000])])
    queries = torch.zeros(1, len(heights), 32, device=device, dtype=half)
    queries[0, :, 0], queries[0, :, 1], queries[0, :, 2] = heights, 3, 0.5
    assert row_errors(attend(queries, tokens), exactly(queries, tokens)).max() < 2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("scale", [30, 10_000])
def test_huge_scores_pick_their_best_key(device, half, scale, sign):
    """The published SDXL encoder has scores of 50,000. These reach billions."""
    queries, tokens = (scale * torch.randn(2, 1, 300, 32, device=device).abs()).to(half)
    queries = sign * queries[:, :40]
    assert row_errors(attend(queries, tokens), exactly(queries, tokens)).max() < 1


def test_a_query_that_is_not_finite_spoils_its_own_row_alone(device, half):
    queries, tokens = torch.randn(2, 1, 200, 32, device=device).to(half)
    queries[0, 3, 0], queries[0, 9, 0] = torch.nan, torch.inf
    is_finite = attend(queries, tokens)[0].isfinite().all(-1)
    assert (~is_finite).nonzero().flatten().tolist() == [3, 9]


def test_a_long_tail_beside_a_peak_keeps_its_share_in_fp16(device):
    """Each of its weights is too small for fp16 beside one of 1."""
    tokens = torch.zeros(1, 2**13 + 5, 16, device=device).half()
    tokens[0, 0, 0], tokens[0, 1:, 1] = 1, 1000
    queries = torch.zeros(1, 1, 16, device=device).half()
    queries[..., 0] = 18
    tail, exact = attend(queries, tokens)[..., 1], exactly(queries, tokens)[..., 1]
    assert relative_error(tail, exact) < 0.05


def test_a_long_row_keeps_its_small_probabilities_in_fp16(device):
    count = 2**17 + 5
    scores = torch.randn(1, 2, count + 11, device=device)
    exact = scores[..., :count].double().softmax(-1) * attention._GAIN
    weights = attention._softmax(scores, count, torch.float16)
    assert relative_error(weights[..., :count], exact) < TOLERANCES[torch.float16]
    assert not weights[..., count:].any()


def planned_bytes(chunks):
    return chunks.scratch_bytes + (2 * chunks.weights_shape.numel() if chunks.weights_shape else 0)


@pytest.mark.parametrize("is_rocm", [False, True])
@pytest.mark.parametrize("count", [35, 4096, 6241, 65536])
@pytest.mark.parametrize("most_scores", [2**17, 2**20, 2**25])
def test_under_a_limit_fusing_takes_no_more_memory(monkeypatch, is_rocm, count, most_scores):
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)
    monkeypatch.setattr(devices, "is_rocm", lambda: is_rocm)
    arguments = (1, count, 512), min(count, 2048), CUDA, torch.float16, most_scores
    fused = attention.plan_chunks(*arguments)
    monkeypatch.setattr(attention, "_fuses", lambda *arguments: False)
    unfused = attention.plan_chunks(*arguments)
    if not is_rocm:
        assert planned_bytes(fused) <= planned_bytes(unfused) and fused.rows >= unfused.rows
    elif count > 35:  # the weights' copy in fp32 takes the place of the scores
        assert planned_bytes(fused) <= planned_bytes(unfused)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("size", "most_scores"),
    [((1, 65536, 512), 2**24), ((1, 40001, 512), None), ((3, 6241, 384), None)],
)
def test_real_sizes_are_right_and_keep_to_their_planned_memory(dtype, size, most_scores):
    queries, tokens = torch.randn(2, *size, device=CUDA).to(dtype)
    queries *= torch.logspace(-3, 1, size[1], device=CUDA)[:, None].to(dtype)
    chunks, out = attention.plan_chunks(size, size[1], CUDA, dtype, most_scores), queries.clone()
    attention.attend(queries, tokens, out, chunks.rows)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    attention.attend(queries, tokens, out.fill_(torch.nan), chunks.rows)
    assert torch.cuda.max_memory_allocated() - before_bytes <= planned_bytes(chunks) + 2**22
    assert out.isfinite().all()
    assert row_errors(out[:, ::97], exactly(queries[:, ::97], tokens)).max() < 2
