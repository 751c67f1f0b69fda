"""Chrome trace events for the tests of timelines and memory views."""

import json

from hypothesis import strategies as st

import labkit


def span(name, ts, dur, cat="cpu_op", tid=1, **args):
    event = {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "pid": 99, "tid": tid}
    return event | {"args": args}


def kernel(name, ts, dur, stream=7, gpu=0, **args):
    return span(name, ts, dur, "kernel", stream, stream=stream, **args) | {"pid": gpu}


def allocation(ts, size, address=None, total=None, gpu=0):
    """A free, if `size` is negative. `gpu=None` is the CPU."""
    args = {
        "Bytes": size,
        "Device Type": int(gpu is not None),
        "Device Id": -1 if gpu is None else gpu,
    }
    known = {"Addr": address, "Total Allocated": total}
    args |= {key: value for key, value in known.items() if value is not None}
    return {"ph": "i", "name": "[memory]", "ts": ts, "pid": 99, "tid": 1, "args": args}


def from_events(folder, events):
    (folder / "trace.json").write_text(json.dumps(events))
    return labkit.read_profile(folder / "trace.json")


def small_step(name="gemm"):
    """1,000 µs in which the GPU waits for the host. `name` is put wherever a name can go."""
    return [
        {"ph": "M", "name": "thread_name", "pid": 99, "tid": 1, "args": {"name": f"{name} thread"}},
        span(f"nn.Module: {name} net", 0, 1000, "python_function"),
        span(f"aten::{name}", 0, 100, **{"Input Dims": [[8, 64], [name]]}),
        span("cudaLaunchKernel", 10, 20, "cuda_runtime", correlation=1),
        kernel(name, 100, 200, correlation=1),
        span(f"load {name}", 320, 460, "user_annotation"),
        span("aten::relu", 780, 20),
        span("cudaLaunchKernel", 785, 10, "cuda_runtime", correlation=2),
        kernel("relu", 800, 100, correlation=2),
        allocation(5, 3 * 2**20, 1, 4 * 2**20),
        allocation(782, 2 * 2**20, 2, 6 * 2**20),
        allocation(900, -3 * 2**20, 1, 3 * 2**20),
        allocation(950, 64, 3, gpu=None),
    ]


@st.composite
def traces(draw):
    """Spans that nest, cross and touch; kernels with and without a launch; and allocations."""
    times, names, ids = st.integers(0, 60), st.sampled_from("abc"), st.integers(1, 4)
    events = [span("first", 0, 1)]
    for _ in range(draw(st.integers(0, 25))):
        name, ts, dur = draw(names), draw(times) * 1.001, draw(times) / 2
        known = {"correlation": draw(ids), "External id": draw(ids)}
        kind = draw(st.sampled_from(["cpu_op", "cuda_runtime", "other", "kernel", "memory"]))
        if kind == "kernel":
            events.append(kernel(name, ts, dur, draw(ids) % 2, **known))
        elif kind == "memory":
            size = draw(st.sampled_from([-8, 8, -24, 24]))
            events.append(allocation(ts, size, gpu=draw(st.sampled_from([None, 0]))))
        else:
            known["Input Dims"] = [[draw(ids)]]
            events.append(span(name, ts, dur, kind, draw(ids) % 2, **known))
    return events
