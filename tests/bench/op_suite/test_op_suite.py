"""`profile.suite`: the model's own calls come back as cases."""

import copy
import functools
import math
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.bench.check.arguments import Arguments
from labkit.errors import InputError

QUICK = {"max_time_s": 0.002}


def profiled(fn, device="cpu"):
    return labkit.profile(fn, device, warmup=0)


def from_a_file(fn, tmp_path, record_shapes=True):
    with torch.profiler.profile(record_shapes=record_shapes) as profiler:
        fn()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    return labkit.read_profile(tmp_path / "trace.json")


def described(profile, op):
    """All that a trace says of the calls. The stride of a side of 1 means nothing."""

    def layout(shape, strides):
        if shape and isinstance(shape[0], tuple):
            return tuple(map(layout, shape, strides))
        return tuple(stride for side, stride in zip(shape, strides, strict=False) if side > 1)

    calls = (each for each in profile._calls if each.name == op)
    return {
        (c.shapes, c.dtypes, tuple(map(layout, c.shapes, c.strides)), c.concrete) for c in calls
    }


def replayed(suite):
    calls = [
        Arguments(suite, case).bind(labkit.Variant(suite.variants["pytorch"]))
        for case in suite.cases
    ]
    return profiled(lambda: [call() for call in calls], suite._device)


def zoo(device):
    x, ids = torch.randn(2, 4, 6, 8, device=device), torch.tensor([3, 1, 1], device=device)
    weight, table = torch.randn(4, 2, 3, 3, device=device), torch.randn(5, 8, device=device)
    last = x.contiguous(memory_format=torch.channels_last)
    return {
        "conv2d": lambda: (F.conv2d(last, weight, None, 2, 1, 1, 2), F.conv2d(x[:, :2], weight)),
        "convolution": lambda: F.conv2d(x, weight, x[0, :, 0, 0], groups=2),
        "addmm": lambda: (
            F.linear(x, table, table[:, 0]),
            table.addmm(table, x[0, 0].T @ x[0, 0], beta=2),
        ),
        "scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(
            x.transpose(1, 2), x.transpose(1, 2), x.transpose(1, 2), is_causal=True, scale=0.3
        ),
        "layer_norm": lambda: F.layer_norm(x.bfloat16(), (8,)),
        "batch_norm": lambda: F.batch_norm(x, x.mean((0, 2, 3)), x.var((0, 2, 3))),
        "softmax": lambda: x.half().softmax(-1, dtype=torch.float32),
        "mul": lambda: (x * 0.5, x * x[:1].expand_as(x), ids * 2),
        "add_": lambda: x.clone().add_(x, alpha=2),
        "masked_fill": lambda: x.masked_fill(x > 0, -math.inf),
        "sqrt": lambda: x.abs().sqrt(),
        "contiguous": lambda: x.contiguous(memory_format=torch.channels_last),
        "upsample_nearest2d": lambda: F.interpolate(x, scale_factor=1.5),
        # A trace lacks the strings, the indices and the lists of these.
        "gelu": lambda: (F.gelu(x, approximate="tanh"), F.gelu(x), F.gelu(x)),
        "pad": lambda: F.pad(x, (1, 1, 2, 0), mode="reflect"),
        "embedding": lambda: F.embedding(ids.expand(2, 3), table),
        "index": lambda: x[:, ids],
        "cat": lambda: torch.cat([x, last.half()], 1),
        "where": lambda: (torch.where(x > 0, x, 0.0), torch.where(x > 0, x, last)),
        "einsum": lambda: torch.einsum("abcd,ed->abce", x, table),
        "cross_entropy_loss": lambda: F.cross_entropy(table[:3], ids),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", list(zoo("cpu")))
def test_the_suite_makes_the_models_own_calls(name, device):
    profile, op = profiled(zoo(device)[name], device), f"aten::{name}"
    suite = profile.suite(op, **QUICK)
    assert described(replayed(suite), op) == described(profile, op)
    results = suite.run()
    assert set(results["status"]) == {"ok"}, list(results["reason"])
    ops = profile.ops[profile.ops["name"] == op]
    assert results["calls"].sum() == ops["calls"].sum()
    assert results["model_share"].sum() == pytest.approx(ops["total"].sum() / profile.total, 0.01)


@settings(max_examples=25)
@given(
    st.permutations(range(3)), st.lists(st.integers(1, 3), min_size=3, max_size=3), st.booleans()
)
def test_any_view_keeps_its_layout(order, steps, repeats):
    x = torch.randn(3, 4, 5).permute(order)[tuple(slice(None, None, step) for step in steps)]
    profile = profiled(lambda: (x[:1].expand(x.shape) if repeats else x).exp())
    assert described(replayed(profile.suite("exp")), "aten::exp") == described(profile, "aten::exp")


def test_a_model_with_variants_right_and_wrong():
    model = nn.Sequential(nn.Linear(8, 16), *[nn.Linear(16, 16)] * 3)
    x = torch.randn(4, 8)
    variants = {"mine": lambda x, w, b: x @ w.T + b, "no bias": lambda x, w, b: x @ w.T}
    suite = profiled(lambda: model(x)).suite("aten::linear", variants, **QUICK)
    assert suite.variants["pytorch"] is F.linear and suite.baseline == "pytorch"
    assert {"input": "4x16", "weight": "16x16", "bias": "16", "dtype": "fp32"} in suite.cases
    assert "aten::linear(input, weight, bias)" in suite._note and "4 calls" in suite._note
    results = suite.run().set_index("variant")
    assert sorted(results.loc["mine", "calls"]) == [1, 3]
    assert set(results.loc["mine", "status"]) == {"ok"}
    assert set(results.loc["no bias", "status"]) == {"wrong"}


def test_an_op_that_returns_nothing_is_judged_by_what_it_changes():
    weights, steps = ([torch.randn(4) for _ in range(3)] for _ in range(2))

    def add_to_first(count, weights, steps):
        for weight, step in zip(weights[:count], steps, strict=False):
            weight.add_(step)

    variants = {str(count): functools.partial(add_to_first, count) for count in (3, 2, 0)}
    variants["returns its list"] = torch._foreach_add_
    variants["not in place"] = torch._foreach_add
    profile = profiled(lambda: torch._foreach_add_(weights, steps))
    results = profile.suite("_foreach_add_", variants, **QUICK).run()
    assert list(results["status"]) == ["ok", "ok", "wrong", "wrong", "ok", "wrong"]


def test_a_setup_may_pack_addmms_weight_but_not_multiply():
    bias, x, weight = torch.randn(5), torch.randn(3, 4), torch.randn(4, 5)
    variants = {
        "packs": labkit.Variant(
            torch.addmm, setup=lambda b, x, w: (b * 1.0, x, w.T.contiguous().T)
        ),
        "multiplies": labkit.Variant(torch.add, setup=lambda b, x, w: (b, x @ w)),
    }
    results = profiled(lambda: bias.addmm(x, weight)).suite("addmm", variants, **QUICK).run()
    assert [status == "ok" for status in results["status"]] == [True, True, False]


def test_under_autocast_the_cases_have_the_dtype_that_the_op_ran_in():
    model, x = nn.Linear(8, 16), torch.randn(4, 8)
    profile = profiled(torch.autocast("cpu")(lambda: model(x)))
    assert [case["dtype"] for case in profile.suite("linear").cases] == ["bf16"]
    assert profile.ops.query("name == 'aten::linear'")["calls"].tolist() == [1]


def test_variants_take_as_many_defaults_as_they_ask_for():
    x, w = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3)
    profile = profiled(lambda: F.conv2d(x, w, None, 2))
    functions = (
        F.conv2d,
        functools.partial(F.conv2d, groups=1),
        lambda x, w, bias, stride, padding=1: F.conv2d(x, w, bias, stride, padding),
        labkit.Variant(F.conv2d, setup=lambda x, w, b, s, dtype: {"fp32": None}[dtype]),
        lambda x, w, bias, stride: F.conv2d(x, w, bias, stride),
        lambda x, w, bias, stride, scale=1: F.conv2d(x, w, bias, stride) * scale,
        lambda x, w, bias, stride, padding, dilation, groups: F.conv2d(x, w, bias, stride),
        lambda *given: F.conv2d(*given[:6], groups=given[6]),
        labkit.Variant(lambda x, w, b, stride, n: F.conv2d(x, w, b, stride), tune={"n": [1, 2]}),
        labkit.Variant(F.conv2d, setup=lambda x, w, b, stride: (x, w.clone(), b, stride)),
    )
    variants = {str(at): fn for at, fn in enumerate(functions)}
    results = profile.suite("conv2d", variants, reference=functions[4], **QUICK).run()
    assert set(results["status"]) == {"ok"}, list(results["reason"])
    # Or a new variant would part the baseline from its history.
    alone = profile.suite("conv2d", reference=functions[4], **QUICK).run()
    assert alone["settings"][0] == results["settings"][0]
    with pytest.raises(
        InputError, match=r"conv2d\(input, weight, bias, stride\), and 'mine' takes"
    ):
        profile.suite("conv2d", {"mine": lambda x, w: x})


def test_the_parameters_that_are_offered_fit_every_case():
    x, attend = torch.randn(1, 2, 3, 4), F.scaled_dot_product_attention
    profile = profiled(lambda: (attend(x, x, x, is_causal=True), attend(x, x, x, scale=0.3)))
    words = "query, key, value, attn_mask, dropout_p, is_causal, *, scale"
    assert profile.suite("scaled_dot_product_attention")._parameters == words


def test_captured_strings_and_indices_are_the_models():
    calls = zoo("cpu")
    variants = {"mine": lambda x, *, approximate: F.gelu(x, approximate=approximate)}
    results = profiled(calls["gelu"]).suite("gelu", variants, **QUICK).run()
    assert set(results["status"]) == {"ok"}
    kinds = [params.get("approximate") for params in results["params"]]
    assert dict(zip(kinds, results["calls"], strict=True)) == {"tanh": 1, None: 2}

    suite = profiled(calls["embedding"]).suite("embedding")
    assert suite.inputs(**suite.cases[0]).positional[1].tolist() == [[3, 1, 1]] * 2
    with pytest.raises(InputError, match="indices cannot be made up"):
        suite.inputs(**suite.cases[0] | {"weight": "2x8"})


def test_a_trace_from_a_file_gives_a_suite_or_the_reason(tmp_path):
    calls = zoo("cpu")
    profile = from_a_file(lambda: [call() for call in calls.values()], tmp_path)
    suite = profile.suite("aten::addmm", device="cpu", **QUICK)
    assert described(replayed(suite), "aten::addmm") == described(profile, "aten::addmm")
    for op, reason in [
        ("embedding", "indices holds int64 values.*Only a profile from labkit.profile"),
        ("gelu", "does not hold the value of approximate"),
        ("cat", "the list tensors"),
        ("aten::adm", "no op 'aten::adm': it has aten::addmm"),
        (3, "named by a string"),
    ]:
        with pytest.raises(InputError, match=reason):
            profile.suite(op)
    with pytest.raises(InputError, match="record_shapes=True"):
        from_a_file(calls["addmm"], tmp_path, record_shapes=False).suite("addmm")


def test_calls_that_cannot_be_made_are_left_out_and_said(tmp_path):
    x = torch.randn(3)
    profile = from_a_file(lambda: (x.cumsum(0), torch.arange(3).cumsum(0)), tmp_path)
    suite = profile.suite("cumsum", device="cpu")
    assert len(suite.cases) == 1 and "Left out, 1 more call: input holds int64" in suite._note
    with pytest.raises(InputError, match="cannot be captured inside another op"):
        profiled(zoo("cpu")["embedding"]).suite("index_select")


def test_a_training_step_gives_its_backward_ops():
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU()), torch.arange(6)
    profile = profiled(lambda: model(ids.view(2, 3).flatten()).sum().backward())
    for op in ("embedding_dense_backward", "native_layer_norm_backward", "flatten"):
        assert list(profile.suite(op, **QUICK).run()["status"]) == ["ok"]
    name = next(name for name in profile.ops["name"] if name.endswith("GeluBackward0"))
    with pytest.raises(InputError, match=r"not an op of torch\.ops"):
        profile.suite(name)


def test_captured_indices_reach_an_isolated_variant():
    profile = profiled(zoo("cpu")["index"])
    suite = profile.suite("index", {"mine": lambda x, at: x[:, at[1]]}, isolate=True, **QUICK)
    assert list(suite.run()["status"]) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mat1": "3xq"}, "mat1 is a shape"),
        ({"dtype": "fp99"}, "no dtype"),
        ({"k": 1}, "no argument"),
    ],
)
def test_a_typed_case_is_checked(change, reason):
    suite = profiled(zoo("cpu")["addmm"]).suite("addmm")
    with pytest.raises(InputError, match=reason):
        suite.inputs(**suite.cases[0] | change)


def test_the_recorded_models_copies_on_the_gpu_need_no_capture():
    suite = labkit.Lab.recorded("model").suite("copy_", device="cpu")
    assert "8x1024x50257" in {case["src"] for case in suite.cases}


@pytest.mark.gpu
def test_a_copy_from_the_host_stays_one():
    source, target = torch.randn(2**20), torch.empty(2**20, device="cuda")
    suite = profiled(lambda: target.copy_(source), "cuda").suite("copy_", **QUICK)
    assert suite.cases[0]["src_device"] == "cpu" and list(suite.run()["status"]) == ["ok"]


def test_every_op_of_a_real_gpus_trace_gives_cases_or_a_reason():
    if not (folder := os.environ.get("LABKIT_TEST_DATA")):
        pytest.skip("needs LABKIT_TEST_DATA")
    profile = labkit.read_profile(Path(folder, "traces/kineto_rocm_mi250_train.json.gz"))
    made = set()
    for name in set(profile.ops["name"]):
        try:
            suite = profile.suite(name, device="cpu")
        except InputError:
            continue
        assert all(suite.inputs(**case).positional for case in suite.cases)
        made.add(name)
    assert {"aten::addmm", "aten::mm", "aten::relu"} <= made


def test_capturing_leaves_a_training_step_as_it_was():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        F.pad(model(x), (1, 1)).square().sum().backward()
        optimizer.step()

    def state():
        gradients = [each.grad for each in model.parameters()]
        moments = optimizer.state_dict()["state"]
        return copy.deepcopy([model.state_dict(), gradients, moments, torch.get_rng_state()])

    profile = profiled(step)
    before = state()
    for op in ("gelu", "pad"):  # the second stops at the backward pass
        profile.suite(op)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_capturing_leaves_compiled_code_compiled():
    x = torch.randn(4)
    model = torch.compile(
        lambda x: F.gelu(x) + torch.compiler.is_compiling(), backend="eager", fullgraph=True
    )
    before = model(x)
    assert len(profiled(lambda: model(x)).suite("gelu").cases) == 1
    assert torch.equal(model(x), before)


def test_each_captured_list_counts_once():
    x = torch.randn(4, 4)
    lists = [x, x], [x, x], [x, x.T], [x] * 30, [x] * 31
    profile = profiled(lambda: [torch.cat(each) for each in lists])
    calls = [count for count, _ in profile.suite("cat")._weights.values()]
    assert sorted(calls) == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("op", "no_bias"), [("linear", lambda x, w, b: x @ w.T), ("addmm", lambda b, x, w: x @ w)]
)
def test_a_missing_bias_shows_in_a_wide_bf16_layer(op, no_bias):
    model, x = nn.Linear(8192, 16).bfloat16(), torch.randn(4, 8192).bfloat16()
    suite = profiled(lambda: model(x)).suite(op, {"no bias": no_bias}, **QUICK)
    assert list(suite.run()["status"]) == ["ok", "wrong"]


def test_a_recurrent_layer_does_not_magnify_rounding():
    def by_steps(x, state, weights, *others):
        state, outputs = [each[0] for each in state], []
        for step in x:
            state = torch.lstm_cell(step, state, *weights)
            outputs.append(state[0])
        return torch.stack(outputs), state[0][None], state[1][None]

    model, x = nn.LSTM(64, 128), torch.randn(50, 2, 64)
    suite = profiled(lambda: model(x)).suite("lstm", {"mine": by_steps}, **QUICK)
    assert list(suite.run()["status"]) == ["ok", "ok"]


def test_a_pointwise_kernel_stays_channels_last():
    model, x = nn.Conv2d(4, 8, 1).to(memory_format=torch.channels_last), torch.randn(1, 4, 5, 5)
    suite = profiled(lambda: model(x)).suite("conv2d")
    assert F.conv2d(*suite.inputs(**suite.cases[0]).positional).stride() == model(x).stride()
