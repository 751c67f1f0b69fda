"""`labkit.profile`: torch.profiler's trace of one call, read as any other trace is."""

import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from labkit import devices, text_files
from labkit.errors import InputError
from labkit.profiles import kineto
from labkit.profiles.events import blocks
from labkit.profiles.events.chrome import read_events
from labkit.profiles.events.recording import CALL, UNKNOWN, Recording
from labkit.profiles.formats import trace_events
from labkit.profiles.formats.trace_events import Event
from labkit.profiles.profile import Profile, Source
from labkit.timing.timer import QUIET

# The first call compiles and loads, and the second may capture a graph.
_WARMUP_CALLS = 2
# What differs between two runs of the same code, and would keep their frames from lining up.
_INSTANCE = re.compile(r"(?<=^nn\.Module: )(.*)_\d+$")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Turned round, since in a narrow frame the path would hide the name.
_PLACE_FIRST = re.compile(r"^(.*)\((\d+)\): (.*)$")


def profile(
    fn: Callable[[], object],
    device: devices.DeviceLike = None,
    *,
    warmup: int = _WARMUP_CALLS,
    python: bool = False,
) -> Profile:
    """Profile one call of a function, to see where its time and memory go.

    The profile shows modules and ops, with each GPU kernel under the op that launched it. The
    profiler slows the host down, so use `measure` when you need an accurate time.

    Args:
        fn: The function to profile. It is called with no arguments.
        device: The device that the function runs on, such as "cpu", "cuda:1" or a `torch.device`.
            None means the current GPU if there is one, and otherwise the CPU.
        warmup: How many calls to make before the one that is profiled.
        python: If True, the profile also shows Python functions.

    Returns:
        A `Profile`. As the last line of a notebook cell, it shows a flame graph, a timeline and
        memory over time.

    Raises:
        ValueError: If another PyTorch profiler is running.

    Example:
        >>> model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
        >>> profile = labkit.profile(lambda: model(x), "cpu")
        >>> slowest = profile.ops.head()
    """
    if not callable(fn):
        raise InputError(f"profile takes a function of no arguments, not {type(fn).__name__}")
    if type(warmup) is not int or warmup < 0:
        raise InputError(f"warmup is a number of calls from 0 up, not {warmup!r}")
    where = devices.resolve(device)
    with QUIET, devices.current(where), tempfile.TemporaryDirectory() as scratch:
        if torch.autograd._profiler_enabled():
            raise InputError("another PyTorch profiler is running, and profilers do not nest")
        for _ in range(warmup):
            fn()
        path = Path(scratch, "trace.json")
        _trace(fn, where).export_chrome_trace(str(path))
        recording, remarks = read_events(_of_the_call(path, python))
    name = getattr(fn, "__name__", "")
    title = name if str(name).isidentifier() else "profile"
    return Profile(recording.tree, title, remarks, _from_zero_on_cpu(recording), Source(fn, where))


def _trace(fn: Callable[[], object], device: torch.device) -> torch.profiler.profile:
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    # Modules come from its Python tracer. Hooks would change what runs: Decoder falls back on them.
    profiler = torch.profiler.profile(
        activities=activities, profile_memory=True, record_shapes=True, with_stack=True
    )
    devices.synchronize(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # of schedules, unused here
        with kineto.without_logging(profiler):
            # Its first events cost it milliseconds of setting up, which are not the call's.
            with torch.profiler.record_function("warm-up"):
                torch.empty(0, device="cpu")
            with torch.profiler.record_function(CALL):
                fn()
            devices.synchronize(device)
    return profiler


def _of_the_call(path: Path, python: bool) -> Iterator[Event]:
    """Without the profiler's own doings, or what a notebook's other threads did meanwhile."""

    def events() -> Iterator[Event]:
        with text_files.reading(path, trace_events.MAX_BYTES) as text:
            yield from trace_events.Events(text.stream)

    call = next(e for e in events() if (e.get("name"), e.get("cat")) == (CALL, "user_annotation"))
    start_us, end_us = call["ts"], call["ts"] + call["dur"]
    for event in events():
        here = (event.get("pid"), event.get("tid")) == (call["pid"], call["tid"])
        inside = start_us <= event.get("ts", 0) <= end_us - event.get("dur", 0)
        if event.get("cat") == "python_function":
            name, is_module = _INSTANCE.subn(r"\1", event["name"])
            if inside and (is_module or (python and here)):
                yield event | {"name": _PLACE_FIRST.sub(r"\3 (\1:\2)", _ADDRESS.sub("", name))}
        elif inside or not here or event == call or event.get("ph") == "M":
            yield event


def _from_zero_on_cpu(recording: Recording) -> Recording:
    """The CPU's allocator still counts blocks from earlier profiles, even those freed since."""
    events = recording.memory_events
    on_cpu = np.flatnonzero(events["device_type"] == blocks.CPU)
    events["allocated"][on_cpu] = UNKNOWN
    is_old = (events["bytes"][on_cpu] < 0) & (blocks.partners(events[on_cpu]) == blocks.UNPAIRED)
    return recording._replace(memory_events=np.delete(events, on_cpu[is_old]))
