"""A convolution as a suite's case. A case names only what differs from a plain 3×3."""

from typing import Any

import torch

from labkit import devices
from labkit.errors import InputError, require_choice, switch
from labkit.ops.conv.problem import EPILOGUES, PROLOGUES, Pair, Problem
from labkit.results.cases import Case
from labkit.suites import suite_options

_SIZES = ("width", "height", "inputs", "outputs")
_DEFAULTS: Case = {
    "layout": "nhwc",
    "batch": 1,
    "filter": 3,
    "padding": None,  # half the filter
    "stride": 1,
    "dilation": 1,
    "groups": 1,
    "upsample": False,
    "prologue": "none",
    "epilogue": "none",
    "shortcut": 0,
}
_PLAIN_OPTIONS = ("groups", "upsample", "prologue", "epilogue", "shortcut")


def problem_of(case: Case, device: torch.device) -> Problem:
    """Cases are typed by users, so this checks everything."""
    known = (*_SIZES, "dtype", *_DEFAULTS)
    if unknown := [name for name in case if name not in known]:
        raise InputError(f"a convolution has no {unknown[0]!r}; it has {', '.join(known)}")
    case = {**_DEFAULTS, **case}
    require_choice("layout", case["layout"], ("nhwc", "nchw"))
    require_choice("prologue", case["prologue"], PROLOGUES)
    require_choice("epilogue", case["epilogue"], EPILOGUES)
    taps = _pair("filter", case["filter"])
    padding = [side // 2 for side in taps] if case["padding"] is None else case["padding"]
    sizes: dict[str, Any] = {
        name: _whole(name, case[name]) for name in (*_SIZES, "batch", "groups")
    }
    problem = Problem(
        device=device,
        dtype=suite_options.torch_dtype(case["dtype"]),
        **sizes,
        filter=taps,
        padding=_pair("padding", padding, least=0),
        stride=_pair("stride", case["stride"]),
        dilation=_pair("dilation", case["dilation"]),
        upsample=switch("upsample", case["upsample"]),
        channels_first=case["layout"] == "nchw",
        prologue=case["prologue"],
        epilogue=case["epilogue"],
        shortcut=_whole("shortcut", case["shortcut"], least=0),
    )
    _check(problem)
    return problem


def case_of(problem: Problem) -> Case:
    pairs = {name: getattr(problem, name) for name in ("filter", "padding", "stride", "dilation")}
    if problem.padding == tuple(side // 2 for side in problem.filter):
        del pairs["padding"]
    options = {
        "layout": "nchw" if problem.channels_first else "nhwc",
        "batch": problem.batch,
        **{name: a if a == b else [a, b] for name, (a, b) in pairs.items()},
        **{name: getattr(problem, name) for name in _PLAIN_OPTIONS},
    }
    return {
        **{name: getattr(problem, name) for name in _SIZES},
        "dtype": next(name for name, dtype in devices.DTYPES.items() if dtype == problem.dtype),
        **{name: value for name, value in options.items() if value != _DEFAULTS[name]},
    }


def canonical(**case: Any) -> Case:
    return case_of(problem_of(case, torch.device("cpu")))


def _check(problem: Problem) -> None:
    if problem.inputs % problem.groups or problem.outputs % problem.groups:
        raise InputError(
            f"{problem.groups} groups do not divide {problem.inputs} inputs "
            f"and {problem.outputs} outputs"
        )
    if min(problem.out_height, problem.out_width) < 1:
        raise InputError("the filter reaches further than the padded image")
    geometry = problem.filter, problem.padding, problem.stride, problem.dilation, problem.groups
    if problem.upsample and geometry != ((3, 3), (1, 1), (1, 1), (1, 1), 1):
        raise InputError("upsample goes only with a plain 3×3 convolution")
    for name, kind in (("a prologue", problem.prologue), ("an epilogue", problem.epilogue)):
        if problem.channels_first and kind != "none":
            raise InputError(f"{name} goes only with the layout nhwc")
    if problem.shortcut and (problem.epilogue != "residual" or problem.upsample):
        raise InputError("a shortcut goes only with epilogue=residual, and without upsample")


def _whole(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise InputError(f"{name} is a whole number from {least} up, not {value!r}")
    return value


def _pair(name: str, value: object, least: int = 1) -> Pair:
    down, across = value if isinstance(value, list) and len(value) == 2 else (value, value)
    return _whole(name, down, least), _whole(name, across, least)
