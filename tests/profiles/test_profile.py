import json
import threading

import pytest
import torch

import labkit
from labkit.profiles import flame_page


@pytest.fixture
def from_stacks(tmp_path):
    def call(text):
        (tmp_path / "in.folded").write_text(text)
        return labkit.read_profile(tmp_path / "in.folded")

    return call


def model_call(device="cpu"):
    layers = [torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)]
    model = torch.nn.Sequential(*layers).to(device).requires_grad_(False)
    x = torch.randn(8, 64, device=device)

    def forward_pass():
        return model(x)

    return forward_pass


def saved_stacks(profile, folder):
    profile.save(folder / "saved.folded")
    return (folder / "saved.folded").read_text().splitlines()


def test_modules_hold_their_ops_and_bytes_are_the_outputs(tmp_path):
    profile = labkit.profile(model_call(), "cpu")
    assert (profile.unit, profile.weights, profile.warnings) == ("us", ("host", "bytes"), [])
    lines = saved_stacks(profile, tmp_path)
    path = "(profiled call);nn.Module: Sequential;nn.Module: Linear;aten::linear;aten::addmm "
    assert sum(line.startswith(path) for line in lines) == 1  # both layers, in one frame
    assert all(line.startswith("(profiled call)") and ".py" not in line for line in lines)
    allocated = profile.by("bytes").frames.set_index("name")["total"]
    assert allocated["nn.Module: Linear"] == 4 * 8 * (32 + 16)
    assert allocated["nn.Module: ReLU"] == 4 * 8 * 32


def test_python_frames_line_up_between_runs():
    first, second = (labkit.profile(model_call(), "cpu", python=True) for _ in range(2))
    assert first.frames["name"].str.match(r"forward_pass \(.*test_profile.py:\d+\)").any()
    assert set(first.frames["name"]) == set(second.frames["name"])


@pytest.mark.gpu
def test_each_kernel_is_under_its_op(tmp_path):
    profile = labkit.profile(model_call("cuda"))
    assert profile.weights == ("device", "host", "bytes")
    paths = [line.split(";") for line in saved_stacks(profile, tmp_path)]
    assert len(paths) >= 2 and all(path[-2].startswith("aten::") for path in paths)


def test_a_call_that_fails_leaves_no_profiler_running():
    with pytest.raises(ZeroDivisionError):
        labkit.profile(lambda: 1 / 0, "cpu", warmup=0)
    with pytest.raises(ValueError, match="do not nest"):
        labkit.profile(lambda: labkit.profile(int, "cpu"), "cpu", warmup=0)
    assert labkit.profile(int, "cpu").weights == ("host",)


def test_profiling_waits_for_timing():
    order, profiler = [], None

    def timed():
        nonlocal profiler
        if profiler is None:
            profiler = threading.Thread(target=labkit.profile, args=[lambda: order.append("p")])
            profiler.start()
            profiler.join(0.3)
        order.append("t")

    labkit.measure(timed, "cpu", filler="none", max_time_s=0.01)
    profiler.join()
    assert "".join(order).lstrip("t") == "ppp"


def test_a_timing_under_a_profiler_says_so():
    with torch.profiler.profile():
        timing = labkit.measure(int, "cpu", filler="none", max_time_s=0.01)
    assert any("profiler" in warning for warning in timing.warnings)


def test_the_difference_of_two_profiles(from_stacks):
    before, after = from_stacks("m;gone 5\nm;kept 2\n"), from_stacks("m;kept 3\nm;new 2\n")
    frames = before.diff(after).frames
    assert dict(zip(frames["name"], frames["change"], strict=True)) == {
        "gone": -5,
        "new": 2,
        "kept": 1,
        "m": 0,
    }
    assert list(frames["name"]) == ["gone", "new", "kept", "m"]
    with pytest.raises(ValueError, match="share no weight"):
        before.diff(labkit.profile(int, "cpu"))
    with pytest.raises(ValueError, match="by samples, not 'device'"):
        before.by("device")


def test_folded_stacks_read_back(tmp_path):
    profile = labkit.profile(model_call(), "cpu")
    profile.save(tmp_path / "new" / "out.folded")
    again = labkit.read_profile(tmp_path / "new" / "out.folded")
    assert again.frames.equals(profile.frames)


def test_a_name_cannot_add_frames_or_lines_to_folded_stacks(tmp_path):
    (tmp_path / "t.json").write_text('[{"ph":"X","ts":0,"dur":10,"name":"a;b 9\\nc\\ud800"}]')
    labkit.read_profile(tmp_path / "t.json").save(tmp_path / "t.folded")
    assert (tmp_path / "t.folded").read_text() == "a:b 9 c\\ud800 10\n"


def test_speedscope_events_nest_and_add_up(from_stacks, tmp_path):
    from_stacks("a;b 2\na 1\nc;b 4\n").save(tmp_path / "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    (profile,), names = saved["profiles"], [frame["name"] for frame in saved["shared"]["frames"]]
    assert (profile["type"], profile["unit"], profile["endValue"]) == ("evented", "none", 7)
    events = [f"{e['type']}{names[e['frame']]}{e['at']}" for e in profile["events"]]
    assert events == ["Oa0", "Ob1", "Cb3", "Ca3", "Oc3", "Ob3", "Cb7", "Cc7"]


def test_merged_slivers_keep_their_weight_and_their_row(from_stacks, monkeypatch):
    monkeypatch.setattr(flame_page, "_MAX_NODES", 4)
    text = "m;wide 1000\n" + "".join(f"m;thin {i};malloc 1\n" for i in range(500))
    data = flame_page._data(from_stacks(text)._view())
    (side,) = data["weights"]["samples"]["sides"]
    assert len(data["parents"]) <= 8 and sum(side["nodeSelf"]) == 1500
    assert "(499 small frames)" in data["names"]
    assert side["nameSelf"][data["names"].index("malloc")] == 500
