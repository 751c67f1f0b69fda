import json
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import public_file

import labkit


def op(name, ts, dur, *shapes, **args):
    args["Input Dims"] = list(shapes)
    return {"ph": "X", "cat": "cpu_op", "name": name, "ts": ts, "dur": dur, "args": args}


def test_ops_keep_their_inputs_and_their_calls():
    weight, small, large = torch.randn(4, 3, 3, 3), torch.randn(1, 3, 8, 8), torch.randn(2, 3, 9, 9)
    large = large.contiguous(memory_format=torch.channels_last)

    def convolutions():
        outputs = [F.conv2d(small, weight, padding=padding) for padding in (0, 1, 1)]
        return torch.cat(outputs[1:]), F.conv2d(large, weight)

    profile = labkit.profile(convolutions, "cpu")
    ops = profile.ops
    assert list(ops) == ["name", "shapes", "dtypes", "strides", "calls", "self", "total"]
    assert ops["self"].is_monotonic_decreasing and (ops["self"] <= ops["total"]).all()
    rows = ops[ops["name"] == "aten::conv2d"].itertuples()
    assert {(row.shapes[0], row.strides[0], row.dtypes[0], row.calls) for row in rows} == {
        (small.shape, small.stride(), "float", 3),
        (large.shape, large.stride(), "float", 1),
    }
    paddings = [(c.concrete[4], c.calls) for c in profile._calls if c.name == "aten::conv2d"]
    assert sorted(paddings) == [("[0, 0]", 1), ("[0, 0]", 1), ("[1, 1]", 2)]
    joined = profile.by("bytes").ops.set_index("name").loc["aten::cat"]
    assert joined["shapes"][0] == ((1, 4, 8, 8),) * 2 and joined["total"] == 2 * 4 * 8 * 8 * 4


def test_ops_match_the_averages_of_torch_profiler(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(torch.randn(8, 16)).square().sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    ours = labkit.read_profile(tmp_path / "trace.json").ops.groupby("name").sum(numeric_only=True)
    theirs = {average.key: average for average in profiler.key_averages()}
    assert dict(ours["self"]) == pytest.approx(
        {name: average.self_cpu_time_total for name, average in theirs.items()}, abs=0.1
    )
    for name in ("aten::linear", "aten::addmm", "aten::mm", "aten::gelu"):
        assert ours["calls"][name] == theirs[name].count
        assert ours["total"][name] == pytest.approx(theirs[name].cpu_time_total, abs=0.1)


def test_an_op_inside_one_of_its_name_is_part_of_that_call(tmp_path):
    events = [
        op("f", 0, 100, [2]),
        op("g", 10, 50, [3]),
        op("f", 20, 30, [4]),
        op("f", 200, 5, [4]),
    ]
    (tmp_path / "t.json").write_text(json.dumps(events))
    ops = labkit.read_profile(tmp_path / "t.json").ops
    assert ops[["name", "shapes", "calls", "self", "total"]].values.tolist() == [
        ["f", ((2,),), 1, 80, 100],
        ["g", ((3,),), 1, 20, 50],
        ["f", ((4,),), 1, 5, 5],
    ]


def test_the_ops_of_a_gpu_trace_hold_its_kernels():
    profile = labkit.read_profile(public_file("traces/kineto_rocm_mi250_train.json.gz"))
    assert profile.ops["self"].sum() == pytest.approx(110.881 + 38.161)
    assert profile.ops["shapes"].map(len).any()
    for weight in profile.weights:
        totals, frames = Counter(), profile.by(weight).frames.set_index("name")["total"]
        for each in profile._calls:
            totals[each.name] += each.total[weight]
        assert totals == pytest.approx({name: frames.get(name, 0) for name in totals})


def test_a_trace_without_shapes_or_ops_says_why(tmp_path):
    profile = labkit.read_profile(public_file("traces/kineto_cuda_a100_alexnet.json.gz"))
    with pytest.warns(UserWarning, match="record_shapes=True"):
        ops = profile.ops
    assert set(ops["shapes"]) == {()} and ops["self"].sum() == 10692 + 55511
    for text in ("a;b 1\n", '[{"ph": "X", "name": "a", "ts": 0, "dur": 1}]'):
        (tmp_path / "t").write_text(text)
        with pytest.warns(UserWarning, match="has no ops"):
            assert labkit.read_profile(tmp_path / "t").ops.empty


def test_the_profiled_function_stays_in_its_process():
    def call():
        return torch.ones(3) + 1

    profile = labkit.profile(call, "cpu")
    assert profile._source == profile.by("bytes")._source == (call, torch.device("cpu"))
    sent = pickle.loads(pickle.dumps(profile))
    assert sent._source is None and sent._calls == profile._calls
