"""The `memory` suite: allocation traces against each of the pool's policies, and PyTorch."""

from collections.abc import Callable

from torch import Tensor

from labkit import devices
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.memory.traces.play import POLICIES, Player
from labkit.memory.traces.read import read_trace
from labkit.suites import suite_options

_SLOW_ON_A_CPU = ("esrgan", "sd-decoder")  # gigabytes of page faults in every sample
_NOTE = (
    "A whole trace from cold: making the allocator, then allocating, touching and releasing each "
    "tensor, and giving all back."
)


@reproducible
def memory(
    *,
    traces: suite_options.Traces | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares the options of `Pool` with PyTorch's allocator.

    Each case replays a recorded sequence of allocations, called a trace, and measures its wall
    time.

    Args:
        traces: One trace or a list of traces. Each is the path of a minimalloc CSV or a GPGMM
            capture, or the name of a shipped trace ("mobilenetv2", "resnet50v2", "esrgan" or
            "sd-decoder"). None means all the shipped traces on a GPU, and the first two on a CPU.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, timing is brief, and the default is "mobilenetv2" alone.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    names = suite_options.trace_names(traces, quick=quick)
    if traces is None and where.type == "cpu":
        names = [name for name in names if name not in _SLOW_ON_A_CPU]

    def variant(policy: str) -> Callable[[Player], Tensor]:
        return lambda player: player.play(policy).stamps

    return Suite(
        "memory",
        [{"trace": name} for name in names],
        lambda trace: Player(read_trace(trace), where),
        {policy: variant(policy) for policy in POLICIES},
        reference=Player.expected_stamps,
        metric="wall",
        note=_NOTE,
        device=where,
        max_time_s=suite_options.max_time_s(quick) / 2,
    )
