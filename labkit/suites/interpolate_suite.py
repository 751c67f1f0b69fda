"""The `interpolate` suite: labkit against PyTorch on a whole grid, so that no case is picked."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, require_choice, switch
from labkit.ops.interpolate import functional
from labkit.ops.interpolate.axes import RANKS, TAPS, dense, dense_strides
from labkit.results.cases import Case
from labkit.suites import suite_options

Choices = str | float | Sequence[str | float] | None

# Of the larger tensor, by rank. Sides are multiples of 6, which every scale divides, and not of 8,
# which would flatter vector loads.
_SHAPES = {
    "30k": {3: "2x16x942", 4: "2x8x42x42", 5: "1x8x6x18x36"},
    "1M": {3: "4x32x7818", 4: "2x32x102x150", 5: "2x16x18x42x42"},
    "50M": {3: "8x64x97662", 4: "4x64x366x534", 5: "2x32x66x102x114"},
}
_DIRECTIONS, _LAYOUTS = ("forward", "backward"), ("contiguous", "channels-last")
_SCALES = {"0.5": 0.5, "1.5": 1.5, "2": 2}
_QUICK = {"modes": "bilinear bicubic", "dtypes": "fp32", "layouts": "contiguous", "scales": "2"}
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-3, "bf16": 8e-3}  # a rounding or two
_MAX_TIME_S = 0.2  # so that the 1,080 cases take minutes on a GPU, and not hours
_SECTOR_BYTES = 32  # the least that a GPU reads from memory
_FUNCTIONS = {"PyTorch": F.interpolate, "labkit": functional.interpolate}


class InterpolateSuite(Suite):
    """A `Suite` of interpolations, as `labkit.suites.interpolate` returns it."""

    def _extended(self, table: pd.DataFrame) -> pd.DataFrame:
        """Marks where labkit runs PyTorch's own kernel."""
        rows = zip(table["variant"], table["params"], strict=True)
        marks = [name == "labkit" and _is_handed_over(case, self._device) for name, case in rows]
        return table.assign(delegated=marks)


@reproducible
def interpolate(
    *,
    modes: Choices = None,
    directions: Choices = None,
    dtypes: Choices = None,
    layouts: Choices = None,
    scales: Choices = None,
    sizes: Choices = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares `labkit.interpolate` with PyTorch's, on up to 1,080 cases.

    The cases are every combination of the first six arguments. Each of those takes one value, a
    list, or text such as "bilinear bicubic". None means all of its values.

    Args:
        modes: Any of "nearest", "nearest-exact", "linear", "bilinear", "bicubic" and "trilinear".
        directions: "forward", "backward" or both.
        dtypes: Any of "fp32", "bf16" and "fp16".
        layouts: "contiguous", "channels-last" or both.
        scales: Any of the scale factors 0.5, 1.5 and 2.
        sizes: Any of "30k", "1M" and "50M", which count the elements of the input or the output,
            whichever is larger.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the arguments that are None select only four small cases between them.

    Returns:
        A `Suite`. Its results have one more column, `delegated`, which marks the rows where labkit
        runs PyTorch's own kernel.
    """
    where, quick = devices.resolve(device), switch("quick", quick)

    def chosen(name: str, given: Choices, choices: Collection[str]) -> list[str]:
        few = _QUICK.get(name, "30k" if name == "sizes" else None) if quick else None
        return _chosen(name, few if given is None else given, choices)

    kinds = [(mode, rank) for mode in chosen("modes", modes, RANKS) for rank in RANKS[mode]]
    grid = itertools.product(
        chosen("sizes", sizes, _SHAPES),
        kinds,
        chosen("directions", directions, _DIRECTIONS),
        chosen("layouts", layouts, _LAYOUTS),
        chosen("dtypes", dtypes, devices.DTYPES),
        chosen("scales", scales, _SCALES),
    )
    cases: list[Case] = [
        {"mode": mode, "rank": f"{rank}-D", "direction": direction, "layout": layout}
        | {"dtype": dtype, "scale": _SCALES[scale], "shape": _SHAPES[size][rank]}
        for size, (mode, rank), direction, layout, dtype, scale in grid
    ]

    def inputs(**case: Any) -> dict[str, Any]:
        shape, options = _input_shape(**case), {"scale_factor": case["scale"], "mode": case["mode"]}
        kind, last = suite_options.torch_dtype(case["dtype"]), case["layout"] == "channels-last"
        x = dense(torch.randn(shape, device=where, dtype=kind), last=last)
        if case["direction"] == "forward":
            return {"x": x, "options": options}
        with torch.enable_grad():
            ys = {name: fn(x.requires_grad_(), **options) for name, fn in _FUNCTIONS.items()}
        grad = dense(torch.randn_like(ys["labkit"]), last=last)
        return {"x": x, "options": options, "ys": ys, "grad": grad}

    def variant(name: str) -> Any:
        fn = _FUNCTIONS[name]

        def call(x: Tensor, options: Case, ys: Any = None, grad: Any = None) -> Tensor:
            if ys is None:
                return fn(x, **options)
            # Waking autograd's own thread would take longer than most of these kernels.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(ys[name], x, grad, retain_graph=True)[0]

        return call

    suite = InterpolateSuite(
        "interpolate",
        cases,
        inputs,
        {name: variant(name) for name in _FUNCTIONS},
        reference=_reference,
        tolerance=lambda dtype, **_: _TOLERANCES[dtype],
        work=_work,
        note="Random data, checked against fp32. A shape is the larger tensor's. Backward runs "
        "through autograd. PyTorch is timed whatever its error.",
        device=where,
        max_time_s=_MAX_TIME_S,
    )
    suite._inexact = frozenset({"PyTorch"})
    suite._like = next((case for case in cases if case["mode"] == "bilinear"), cases[0])
    return suite


def _chosen(name: str, given: Choices, choices: Collection[str]) -> list[str]:
    if given is None:
        return list(choices)
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    known = {choice.lower(): choice for choice in choices}
    found = []
    for value in given if isinstance(given, Sequence) else [given]:
        text = f"{value:g}" if isinstance(value, int | float) else str(value)
        found.append(known.get(text.lower().removesuffix(".0"), text))
        require_choice(f"each of {name}", found[-1], choices)
    return list(dict.fromkeys(found))


def _input_shape(
    mode: str, rank: str, direction: str, layout: str, dtype: str, scale: float, shape: str
) -> list[int]:
    """A typed case is checked here."""
    require_choice("mode", mode, RANKS)
    require_choice("direction", direction, _DIRECTIONS)
    require_choice("layout", layout, _LAYOUTS)
    require_choice(f"the rank of {mode}", rank, [f"{each}-D" for each in RANKS[mode]])
    if not isinstance(scale, int | float) or scale <= 0:
        raise InputError(f"scale must be a positive number, not {scale!r}")
    sides = re.split("[x×]", str(shape))
    if len(sides) != int(rank[0]) or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"rank={rank} needs a shape like {_SHAPES['1M'][int(rank[0])]}")
    batch, channels, *larger = map(int, sides)
    return [batch, channels, *(math.ceil(side / max(scale, 1)) for side in larger)]


def _is_handed_over(case: Case, device: torch.device) -> bool:
    """Asked of the plan that the call itself follows."""
    try:
        shape, kind = torch.Size(_input_shape(**case)), suite_options.torch_dtype(case["dtype"])
    except InputError:  # a typed case that could not run
        return False
    strides = dense_strides(shape, last=case["layout"] == "channels-last")
    plan = functional.plan_call(shape, strides, kind, device, None, case["scale"], case["mode"])
    if plan is None:
        return True
    return plan.backward_falls_back() if case["direction"] == "backward" else not plan.runs_triton()


def _reference(x: Tensor, options: Case, ys: Any = None, grad: Any = None) -> Tensor:
    if grad is None:
        return F.interpolate(x.float(), **options)
    if TAPS[options["mode"]] > 1:
        with torch.enable_grad():
            wide = x.detach().float().requires_grad_()
            return torch.autograd.grad(F.interpolate(wide, **options), wide, grad.float())[0]
    # PyTorch's nearest backward is not always its forward's transpose, so ask the forward.
    places = torch.arange(x[0, 0].numel(), device=x.device).float().view(1, 1, *x.shape[2:])
    chosen = F.interpolate(places, **options).flatten().long()
    total = torch.zeros(x.shape, device=x.device).flatten(2)
    return total.index_add_(2, chosen, grad.float().flatten(2)).view(x.shape)


def _work(**case: Any) -> Work:
    batch, channels, *sides = _input_shape(**case)
    kind, scale = suite_options.torch_dtype(case["dtype"]), case["scale"]
    outputs = [int(side * scale) for side in sides]
    if case["direction"] == "forward":  # what no tap lands on need not be read
        reach = [TAPS[case["mode"]] * side for side in outputs]
        pixel_bytes = kind.itemsize * (channels if case["layout"] == "channels-last" else 1)
        reach[-1] = max(reach[-1], outputs[-1] * _SECTOR_BYTES // pixel_bytes)
        sides = list(map(min, sides, reach))
    return 0, batch * channels * (math.prod(sides) + math.prod(outputs)) * kind.itemsize, kind
