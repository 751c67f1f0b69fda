import gzip
import json

import pytest
from helpers import public_file
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.profiles.formats import trace_events
from labkit.profiles.formats.folded import folded


@pytest.fixture
def read(tmp_path):
    def call(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return labkit.read_profile(tmp_path / "t")

    return call


def span(name, ts, dur, **more):
    return {"ph": "X", "name": name, "ts": ts, "dur": dur, "pid": 1, "tid": 1, **more}


def mark(ph, ts, name=None):
    return {"ph": ph, "ts": ts, "pid": "p", "tid": "t", **({"name": name} if name else {})}


def stacks(profile):
    lines = (line.rpartition(" ") for line in folded(profile._tree, profile.weight))
    return {stack: float(value) for stack, _, value in lines}


@pytest.mark.parametrize(
    ("file", "names", "kernels_us", "copies_us", "largest", "largest_us", "op"),
    [
        ("cuda_a100_alexnet", 16, 10692, 55511, "ampere_sgemm_32x32_sliced1x4_tn", 2621, "addmm"),
        ("rocm_mi250_train", 12, 110.881, 38.161, "Cijk_Alik_Bljk_SB_Bias_AS_SAV", 17.6, "addmm"),
    ],
)
def test_kineto_traces(file, names, kernels_us, copies_us, largest, largest_us, op):
    profile = labkit.read_profile(public_file(f"traces/kineto_{file}.json.gz"))
    assert (profile.unit, profile.weights, profile.warnings) == ("us", ("device", "host"), [])
    frames = profile.frames[profile.frames["self"] > 0]
    kernels = frames[~frames["name"].str.startswith(("Memcpy", "Memset"))]
    assert len(kernels) == names and kernels["self"].sum() == pytest.approx(kernels_us)
    assert profile.total == pytest.approx(kernels_us + copies_us)
    assert kernels["name"].iloc[0].startswith(largest) and kernels["self"].iloc[0] == largest_us
    paths = [stack.split(";") for stack in stacks(profile)]
    assert all(path[-2].startswith("aten::") for path in paths)
    assert {path[-2] for path in paths if path[-1].startswith(largest)} == {f"aten::{op}"}
    assert largest not in " ".join(profile.by("host").frames["name"])


def test_a_public_chrome_trace_is_read():
    profile = labkit.read_profile(public_file("traces/chrome69_begin_end.json"))
    assert profile.frames.set_index("name")["total"]["RasterTask"] == 9865
    assert len(profile.warnings) == 1 and profile.warnings[0].endswith("last event: 5.")


def test_public_folded_stacks_are_read():
    profile = labkit.read_profile(public_file("traces/perf_vertx.folded"))
    assert (profile.unit, profile.total, profile.warnings) == ("samples", 285, [])
    assert tuple(profile.frames.iloc[0][["name", "self"]]) == ("hypercall_page_[k]", 23)
    assert (
        max(len(stack.split(";")) for stack in stacks(profile)) == 69
        and len(stacks(profile)) == 199
    )


@pytest.mark.parametrize(
    ("file", "create_us", "share"),
    [
        ("webnn_mobilenetv2_nchw", 4393, 0.72),
        ("webnn_resnet50v2_nchw", 4215, 0.70),
        ("directml_samples_directmlxsuperresolution", 20364, 0.46),
    ],
)
def test_the_spans_of_gpgmm_captures(file, create_us, share):
    profile = labkit.read_profile(public_file(f"gpgmm/2022-03-04/{file}.json"))
    totals = profile.frames.set_index("name")["total"]
    assert totals["ResourceAllocator.CreateResource"] == create_us
    creating = totals[totals.index.str.endswith(("CreateResourceHeap", "CreateCommittedResource"))]
    assert creating.sum() / create_us == pytest.approx(share, abs=0.005)


def test_self_and_total_count_recursion_once(read):
    frames = read([span("f", 0, 100), span("g", 10, 50), span("f", 20, 30)]).frames
    assert frames.values.tolist() == [["f", 80, 100], ["g", 20, 50]]


def test_unmatched_begin_and_end_events(read):
    events = [
        mark("E", 0),
        *(mark("B", ts, name) for ts, name in [(1, "a"), (2, "b"), (3, "lost its end")]),
        mark("E", 7, "b"),
        {**mark("X", 8, "running"), "dur": None},
        mark("B", 9, "c"),
        mark("E", 12),
        span("no time", None, 1),
        span("backwards", 1, -5),
    ]
    profile = read(events)
    assert stacks(profile) == {
        "a": 2,
        "a;b": 1,
        "a;b;lost its end": 4,
        "a;running": 1,
        "a;running;c": 3,
    }
    counts = {text.split()[0]: text.split()[-1] for text in profile.warnings}
    assert counts == {"Events": "2.", "Ends": "1.", "Spans": "2."}


def test_spans_that_touch_overshoot_or_cross(read):
    late = 1_695_835_542_514_261  # where a float has no room for nanoseconds
    events = [span("a", late, 10), span("over", late + 5, 5.5), span("next", late + 11, 9)]
    events += [span("crosses", late + 15, 20), *[span("instant", late + 12, 0)] * 5000]
    profile = read(events)
    assert stacks(profile) == {"a": 4.5, "a;over": 5.5, "next": 9, "crosses": 20}
    assert "shown beside it: 1." in profile.warnings[0]


def test_threads_do_not_nest_in_each_other(read):
    named = {"ph": "M", "name": "thread_name", "pid": 1, "tid": "1", "args": {"name": "main"}}
    profile = read([span("a", 0, 9), span("b", 1, 2, tid=2), named])
    assert stacks(profile) == {"main;a": 9, "thread 2;b": 2}


def test_where_kernels_are_placed_in_the_call_tree(read):
    def kernel(name, **args):
        return span(name, 500, 3, cat="Kernel", pid=0, tid="stream 7", args=args)

    events = [
        kernel("launched", correlation=1),
        kernel("by op", correlation=77, **{"External id": 4}),
        kernel("replayed", correlation=2),
        kernel("orphan", correlation=99),
        span("op", 0, 50, cat="Operator", args={"External id": 4}),
        span("cudaLaunchKernel", 1, 5, cat="Runtime", args={"correlation": 1}),
        span("cudaGraphLaunch", 9, 5, cat="cuda_runtime", args={"correlation": 2}),
        span("op", 500, 9, cat="gpu_user_annotation", pid=0),
    ]
    assert set(stacks(read(events))) == {
        "op;launched",
        "op;by op",
        "op;cudaGraphLaunch;replayed",
        "(launch not recorded);orphan",
    }
    assert read(events).by("host").total == 50


@st.composite
def calls(draw, start=0, depth=0):
    """Well-nested spans as (path, start, end), and the time at which they end."""
    spans = []
    for name in draw(st.lists(st.sampled_from("abc"), min_size=depth == 0, max_size=3 - depth)):
        inner, end = draw(calls(start + 1, depth + 1))
        end += draw(st.integers(1, 9))
        spans += [(name, start, end), *((f"{name};{path}", a, b) for path, a, b in inner)]
        start = end + draw(st.integers(0, 2))
    return spans, start


@given(calls(), st.randoms(use_true_random=False), st.integers(1, 400))
def test_any_nesting_in_any_order_and_any_chunks(read, monkeypatch, drawn, random, chunk_chars):
    monkeypatch.setattr(trace_events, "_CHUNK_CHARS", chunk_chars)
    expected, events = {}, []
    for path, start, end in drawn[0]:
        parent, _, name = path.rpartition(";")
        expected[path] = expected.get(path, 0) + end - start
        if parent:
            expected[parent] -= end - start
        events.append(span(name, start, end - start, args={"list": [{}, {}], "text": "}, {"}))
    random.shuffle(events)
    profile = read({"version": 1.25e3, "traceEvents": events, "after": [True, "]"]})
    assert stacks(profile) == expected and not profile.warnings
    for name, _, total in profile.frames.values:
        assert total == sum(own for path, own in expected.items() if name in path)


def test_a_file_cut_anywhere_keeps_its_whole_events(read):
    events = [span('é"\\', 10 * i, 1.5, args={"on": True}) for i in range(3)]
    text = json.dumps({"traceEvents": events}, indent=1)
    for end in range(text.index("},") + 1, len(text)):
        profile = read(text[:end])
        assert profile.total == 1.5 * text[:end].count("\n  }") and "cut off" in profile.warnings[0]
    packed = gzip.compress(json.dumps([span(str(i), i, 1) for i in range(2000)]).encode())
    profile = read(packed[: len(packed) // 2])
    assert 500 < profile.total < 1500 and "cut off" in profile.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_as_windows_saves_them(read, encoding, pack):
    trace = '\r\n[{"ph":"X","name":"[µ] x","ts":"1","dur":"2"},\r\n]\r\n'
    for text in (trace, "# perf 6\r\n\r\n[µ] x\t1.5 \r[µ] x  .5"):
        profile = read(pack(text.encode(encoding)))
        assert stacks(profile) == {"[µ] x": 2} and not profile.warnings


def test_the_sampled_profiles_of_speedscope():
    profile = labkit.read_profile(public_file("peers/two_sampled.speedscope.json"))
    own = {"a;b": 5e6, "a;b;c": 5e6, "a;b;d": 4e6}
    assert stacks(profile) == {
        f"{name};{k}": us for name in ("one", "two") for k, us in own.items()
    }
    assert (profile.weight, profile.total) == ("host", 28e6)


@pytest.mark.parametrize("ending", [".json", ".folded"])
@pytest.mark.parametrize("root", ["# step 1", "#", "[]", '{"a": 1}', "main"])
def test_what_is_saved_reads_back(read, tmp_path, root, ending):
    profile = read([span(root, 0, 9.5), span("# inner 2", 1, 4)])
    profile.save(path := tmp_path / f"saved{ending}")
    assert labkit.read_profile(path).frames.equals(profile.frames)


def test_device_time_reads_back_as_device_time(tmp_path):
    profile = labkit.read_profile(public_file("traces/kineto_rocm_mi250_train.json.gz"))
    profile.save(tmp_path / "saved.json")
    again = labkit.read_profile(tmp_path / "saved.json")
    assert (again.weight, again.total) == ("device", pytest.approx(profile.total))


def speedscope(**profile):
    common = {"type": "sampled", "unit": "none", "samples": [[0]], "weights": [1], "startValue": 0}
    return {"shared": {"frames": [{"name": "a"}]}, "profiles": [common | profile]}


def test_odd_folded_files_give_a_warning(read):
    assert "Line 2 is cut off" in read("a;b 1\na;c").warnings[0]
    assert "two numbers" in read("a;b 1 2\na;c 3 4\n").warnings[0]
    assert stacks(read(b"caf\xe9 1\n#0 main 2\n")) == {"caf\\xe9": 1, "#0 main": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "it is empty"),
        (b"\x89PNG\0\0\1", "not a text file"),
        (b"\x1f\x8bnot gzip at all", "cannot read"),
        ("[]", "no calls"),
        ('{"nodes": []}', "no list of traceEvents"),
        ('{"traceEvents": [{"ph', "cut off before"),
        ('[{"ph": "X"},\n{"ph": oops, "name": "far from the end"}]', "damaged on line 2"),
        ('[{"ph": "X"}, 3]', "not an object"),
        ("[]\n[]", "more follows"),
        (speedscope(samples=[[-1]]), "speedscope file: -1 is missing or unknown"),
        (speedscope(weights=[-1]), "a weight or a step in time is '-1'"),
        (speedscope(unit="years"), "'years' is missing or unknown"),
        (speedscope(type="evented", events=[{"type": "C", "frame": 0, "at": 1}]), "not the open"),
        ("a;b 1\na;c many\n", "line 2 is not a folded stack"),
        ("a;b -1\n", "no Chrome trace"),
        ("a;b nan\n", "line 1"),
        pytest.param('[{"a":' + "[" * 10**6, "nests too deeply", id="deep JSON"),
        pytest.param("a;" * 10**5 + " 1", "limit of 4096", id="deep stack"),
        pytest.param([mark("B", i, "f") for i in range(5000)], "limit of 4096", id="deep spans"),
    ],
)
def test_bad_files_name_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_the_size_limit_counts_what_gzip_unpacks_to(read, tmp_path, monkeypatch):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match=r"larger than the limit of 1 GiB$"):
        labkit.read_profile(tmp_path / "sparse")
    monkeypatch.setattr(trace_events, "MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="1 MiB once unpacked"):
        read(gzip.compress(b"a 1\n" * 2**16) * 5)


ODD = st.sampled_from(
    [None, True, -1, 0, 3, 2.5, 1e308, 10**400, float("nan"), "", "7", "x", [], [1], {}, {"a": 1}]
)
ARGS = ["Bytes", "Addr", "Total Allocated", "Device Type", "correlation", "External id", "name"]
ARGS += ["Input Dims", "Input type"]


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "ph": st.sampled_from(["X", "B", "E", "i", "M", ["X"]]),
                "ts": st.integers(0, 9) | ODD,
            },
            optional={
                "name": st.sampled_from(["f", "[memory]", "thread_name"]) | ODD,
                "cat": st.sampled_from(["kernel", "cpu_op", "cuda_runtime"]) | ODD,
                "args": st.dictionaries(st.sampled_from(ARGS), ODD) | ODD,
                **dict.fromkeys(["dur", "pid", "tid"], st.integers(0, 2) | ODD),
            },
        )
    )
)
def test_no_field_of_any_type_crashes_the_reader(read, tmp_path, events):
    profile = read([span("sound", 0, 5, tid="own"), *events])
    assert profile.by("host").frames.set_index("name")["total"]["sound"] == 5
    assert "sound" in profile._repr_html_() and all(each.calls for each in profile._calls)
    profile.save(tmp_path / "again.trace")
    assert labkit.read_profile(tmp_path / "again.trace").weights == profile.weights
