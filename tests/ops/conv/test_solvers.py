"""Every solver, whichever there are, against float64 and against what it says of itself."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, relative_error, small_problem
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from labkit import devices
from labkit.ops import strips
from labkit.ops.conv import library, pieces
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.problem import FINISHES
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solver import CausalSolver
from labkit.ops.conv.solvers import winograd
from labkit.ops.conv.verify import Verifier
from labkit.profiles.peak_memory import peak_call

# Their allocations inside the library are not theirs to state.
LIBRARY_CALLS = ("conv2d", "conv_transpose2d")
SPATIAL = [name for name in SOLVERS if not isinstance(SOLVERS[name], CausalSolver)]
ROUNDING_BYTES = 3 * 512  # PyTorch's GPU allocator rounds each tensor up
EXAMPLES = 20 if torch.cuda.is_available() else 120  # there, each geometry compiles kernels


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


GEOMETRIES = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"upsample": st.just(True), "padding": pairs(0, 1)}),
    st.just({"filter": (1, 1), "padding": (0, 0)}),
    st.fixed_dictionaries({"padding": pairs(0, 4)}),
    st.fixed_dictionaries(
        {
            "filter": pairs(1, 4),
            "padding": pairs(0, 3),
            "stride": pairs(1, 3),
            "dilation": pairs(1, 2),
            "groups": st.integers(1, 2),
        }
    ),
)


@st.composite
def problems(draw, device):
    geometry = draw(GEOMETRIES)
    inputs, outputs = (geometry.get("groups", 1) * size for size in draw(pairs(1, 9)))
    height, width = draw(pairs(1, 13))
    problem = small_problem(
        device=device, batch=draw(st.integers(1, 3)), height=height, width=width, inputs=inputs,
        outputs=outputs, channels_first=draw(st.booleans()), into=draw(st.booleans()), **geometry,
    )  # fmt: skip
    assume(problem.out_height > 0 and problem.out_width > 0)
    return problem


@contextlib.contextmanager
def pieces_of(elements):
    with (
        mock.patch.multiple(strips, CPU_ELEMENTS=elements, _GPU_ELEMENTS=elements),
        mock.patch.object(pieces, "_GPU_ELEMENTS", elements),
        mock.patch.multiple(winograd, _CPU_TILES=elements // 100, _GPU_TILES=elements // 100),
    ):
        yield


def applicable(problem):
    return [solver for solver in SOLVERS.values() if solver.is_applicable(problem)]


@settings(max_examples=EXAMPLES)
@given(st.data(), st.sampled_from([1, 300, 900, 10**6]))
def test_any_problem_in_pieces_of_any_size(device, data, elements):
    operands = Operands(data.draw(problems(device)))
    problem, expected, original = operands.problem, operands.exact_convolution(), operands.x.clone()
    for solver in applicable(problem):
        if problem.into:
            operands.out.fill_(torch.nan)
        with pieces_of(elements):
            y, _ = operands.bind(solver)()
        assert (y - expected).abs().max() < 3e-5, solver
        assert y is operands.out or not problem.into
        assert (y.permute(0, 3, 1, 2) if problem.channels_first else y).is_contiguous(), solver
        assert torch.equal(operands.x, original)


@st.composite
def finishing_problems(draw, device):
    causal = [{"taps": 3}, {"taps": 3, "filter": (1, 1), "padding": (0, 0)}]
    (inputs, outputs), (height, width) = draw(pairs(1, 9)), draw(pairs(1, 13))
    return small_problem(
        device=device, batch=draw(st.integers(1, 4)), height=height, width=width, inputs=inputs,
        outputs=outputs + 1, into=True, epilogue=draw(st.sampled_from(FINISHES)),
        **draw(st.sampled_from([*causal, {}, {"upsample": True}])),
    )  # fmt: skip


@settings(max_examples=min(20, EXAMPLES // 2))
@given(st.data(), st.sampled_from([1, 900, 10**6]))
def test_any_problem_of_a_causal_vae(device, data, elements):
    operands = Operands(data.draw(finishing_problems(device)))
    problem, expected = operands.problem, operands.exact_output()
    # cuDNN's way is right on a CPU too, though it takes too much memory there.
    for solver in dict.fromkeys(
        applicable(problem) + [SOLVERS["vendor, 3-D"]] * (problem.taps > 1)
    ):
        with pieces_of(elements):
            if solver.is_applicable(problem):
                slack_bytes = ROUNDING_BYTES if device.type == "cuda" else 0
                stated_bytes = solver.workspace_bytes(problem) + slack_bytes
                assert workspace_used_bytes(solver, operands) <= stated_bytes, solver
            operands.out.fill_(torch.nan)
            y, activated = result = operands.bind(solver)()
        assert (y - expected).abs().max() < 3e-5, solver
        assert relative_error(activated, operands.exact_activation(y)) < 1e-5, solver
    verifier = Verifier(operands)
    assert not verifier.why_wrong(result)
    assert "norm is wrong" in verifier.why_wrong((y, 1.01 * activated))


@pytest.mark.parametrize(
    "layer",
    [
        {"inputs": 40, "outputs": 96, "height": 5, "width": 70, "batch": 3, "taps": 3},
        {"outputs": 96, "upsample": True, "epilogue": "rms"},
        {"outputs": 24, "filter": (1, 1), "padding": (0, 0), "taps": 3},
        {"inputs": 72, "outputs": 192, "height": 19, "width": 17},
        {"outputs": 192, "upsample": True, "batch": 2},
        {"outputs": 256, "height": 17, "width": 16, "taps": 3},
        {"outputs": 384, "height": 17, "width": 16, "epilogue": "rms"},
        {"outputs": 512, "upsample": True},
        {"outputs": 392, "height": 1, "width": 1},
    ],
    ids=str,
)
def test_each_of_hoppers_tiles_for_frames(device, layer, monkeypatch):
    if not devices.runs_tma(device):
        pytest.skip("needs Hopper, or the interpreter")
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 1)  # none would be idle
    options = {"device": device, "dtype": torch.float16, "into": True, "epilogue": "residual rms"}
    operands = Operands(small_problem(**options | layer))
    y, activated = operands.bind(SOLVERS["triton, TMA, frames"])()
    expected = operands.exact_output()
    assert relative_error(y, expected) < TOLERANCES[torch.float16]
    assert (
        relative_error(activated, operands.exact_activation(expected)) < TOLERANCES[torch.float16]
    )


def workspace_used_bytes(solver, operands):
    """By the allocator's own record. The library gives a result and allocates nothing else."""
    problem, packed = operands.problem, solver.pack(operands.problem, operands.weight)

    def bare(name):
        real = getattr(F, name)

        def call(x, weight, *args, **options):
            shape = real(x.to("meta"), weight.to("meta"), *args, **options).shape
            channels_first = problem.channels_first != (solver.name == "vendor, other layout")
            layout = library.memory_format(channels_first)
            return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)

        return call

    def run():
        return operands.run_bare(solver, packed)

    run()  # a GPU's matmul library keeps what its first call allocates
    with (
        mock.patch.multiple(F, **{name: bare(name) for name in LIBRARY_CALLS}),
        mock.patch.object(library, "conv_into", lambda problem, x, weight, out: out),
    ):
        y, peak_bytes = peak_call(run, problem.device)
    return peak_bytes - (0 if problem.into else y.nbytes)


@settings(max_examples=EXAMPLES)
@given(st.data(), st.sampled_from([1, 300, 900, 10**6]))
def test_the_flag_and_the_stated_workspace_are_true(device, data, elements):
    operands = Operands(data.draw(problems(device)))
    slack_bytes = ROUNDING_BYTES if device.type == "cuda" else 0
    for solver in applicable(operands.problem):
        with pieces_of(elements):
            stated_bytes = solver.workspace_bytes(operands.problem)
            used_bytes = workspace_used_bytes(solver, operands)
        assert used_bytes <= stated_bytes + slack_bytes, solver
        assert solver.may_need_workspace or stated_bytes == 0, solver


@pytest.mark.parametrize("inputs", [1, 2, 3, 4])
def test_the_workspace_for_upsampling_a_few_channels_is_true(device, inputs):
    sizes = {"height": 16, "width": 16, "inputs": inputs}
    operands = Operands(small_problem(device=device, upsample=True, into=True, **sizes))
    for solver in applicable(operands.problem):
        stated_bytes = solver.workspace_bytes(operands.problem)
        assert workspace_used_bytes(solver, operands) <= stated_bytes + ROUNDING_BYTES, solver


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("inputs", [1, 5])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (32, 32), (32, 33), (67, 1)])
def test_so_is_a_cpus_for_upsampling_a_small_image(height, width, inputs, channels_first):
    sizes = {"height": height, "width": width, "inputs": inputs, "outputs": 1}
    operands = Operands(small_problem(upsample=True, channels_first=channels_first, **sizes))
    for solver in applicable(operands.problem):
        stated_bytes = solver.workspace_bytes(operands.problem)
        assert workspace_used_bytes(solver, operands) <= stated_bytes, solver


@pytest.mark.parametrize("name", [name for name in SPATIAL if SOLVERS[name].may_need_workspace])
def test_a_solver_that_may_need_workspace_uses_all_that_it_states(name):
    sizes = {"height": 20, "width": 20, "into": True}
    solver, problem = SOLVERS[name], small_problem(**sizes, upsample=name == "folded upsample")
    with pieces_of(1000):
        assert (
            workspace_used_bytes(solver, Operands(problem)) == solver.workspace_bytes(problem) > 0
        )


@pytest.mark.parametrize(
    "layer",
    [
        {"inputs": 96, "outputs": 96},
        {"inputs": 128, "outputs": 3},
        {"inputs": 4, "outputs": 264},
        {"inputs": 72, "outputs": 40, "upsample": True},
        {"inputs": 40, "outputs": 24, "filter": (1, 1), "padding": (0, 0)},
    ],
    ids=str,
)
def test_each_precision(device, dtype, layer):
    operands = Operands(small_problem(device=device, dtype=dtype, batch=2, height=13, **layer))
    for solver in applicable(operands.problem):
        y, _ = operands.bind(solver)()
        assert (
            y.dtype == dtype and relative_error(y, operands.exact_convolution()) < TOLERANCES[dtype]
        ), solver


@pytest.mark.parametrize(
    ("size", "upsample", "epilogue"),
    [  # every pair of values meets
        ((1, 1), False, "norm"),
        ((1, 1), True, "residual"),
        ((8, 16), False, "residual"),
        ((8, 16), True, "norm"),
        ((11, 13), False, "norm"),
        ((11, 13), True, "residual"),
    ],
    ids=str,
)
def test_the_epilogue_gives_the_next_norm_despite_a_large_mean(device, upsample, epilogue, size):
    problem = small_problem(
        device=device, batch=2, height=size[0], width=size[1], outputs=136, upsample=upsample,
        epilogue=epilogue,
    )  # fmt: skip
    operands = Operands(problem)
    operands.bias += 100
    value = (
        operands.exact_convolution()
        + operands.bias
        + (0 if epilogue == "norm" else operands.addend)
    )
    expected = F.group_norm(value.permute(0, 3, 1, 2), operands.groups, eps=1e-6)
    for solver in applicable(problem):
        y, affine = operands.bind(solver)()
        scale, shift = affine.double()[..., None, None].unbind(1)
        assert relative_error(y.permute(0, 3, 1, 2) * scale + shift, expected) < 3e-5, solver


@pytest.mark.parametrize("tile", ["_SMALL", "_LARGE"])
@pytest.mark.parametrize(
    "layer",
    [
        {"height": 1, "width": 1, "epilogue": "norm"},
        {"height": 21, "width": 35, "batch": 2, "outputs": 136, "epilogue": "residual"},
        {"height": 35, "width": 33, "batch": 3, "epilogue": "norm"},
        {"height": 9, "width": 17, "outputs": 256, "epilogue": "norm", "upsample": True},
        {"height": 19, "inputs": 72, "epilogue": "residual", "shortcut": 80},
        {"height": 20, "padding": (0, 1), "into": True},
        {"width": 18, "filter": (2, 3), "padding": (2, 0), "epilogue": "norm"},
    ],
    ids=str,
)
def test_each_of_hoppers_tiles(device, monkeypatch, tile, layer):
    problem = small_problem(device=device, dtype=torch.float16, **{"outputs": 8, **layer})
    if not devices.runs_tma(device):
        pytest.skip("needs Hopper, or the interpreter")
    from labkit.ops.kernels import conv_tma

    monkeypatch.setattr(conv_tma, tile, getattr(conv_tma, tile)._replace(wave_time=0))
    operands = Operands(problem)
    operands.x += 3  # so that a pixel past the edge would spoil the statistics
    y, affine = operands.bind(SOLVERS["triton, TMA"])()
    assert relative_error(y, operands.exact_output()) < TOLERANCES[torch.float16]
    assert affine is None or relative_error(affine, operands.exact_affine(y)) < 2e-3


@pytest.mark.parametrize("name", ["vendor", "folded upsample"])
def test_a_result_too_large_for_the_library_is_made_in_pieces(monkeypatch, name):
    monkeypatch.setattr(library, "MAX_ELEMENTS", 200)
    operands = Operands(small_problem(batch=2, upsample=name != "vendor"))
    with pieces_of(100), mock.patch.object(F, "conv2d", wraps=F.conv2d) as conv2d:
        y, _ = operands.bind(SOLVERS[name])()
    assert all(call.args[0].numel() <= 200 for call in conv2d.call_args_list)
    assert relative_error(y, operands.exact_convolution()) < 1e-6


def test_nan_stays_within_its_item(device):
    operands = Operands(small_problem(device=device, batch=3))
    expected = operands.exact_convolution()
    operands.x[1] = torch.nan
    for solver in applicable(operands.problem):
        assert relative_error(operands.bind(solver)()[0][::2], expected[::2]) < 1e-5, solver


def test_no_matmul_stands_in_for_a_convolution_that_is_more_exact(monkeypatch):
    def names(**changes):
        return {solver.name for solver in applicable(small_problem(**changes))}

    monkeypatch.setattr(devices, "rounds_fp32", lambda device, op: op == "matmul")
    assert names() == names(filter=(1, 1), padding=(0, 0)) == {"vendor", "vendor, other layout"}
    monkeypatch.setattr(devices, "rounds_fp32", lambda device, op: True)
    assert "im2col" in names() and "winograd" not in names()


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_whether_this_cpu_rounds_a_matmul_is_known(precision):
    switches, (a, b) = torch.backends.mkldnn.matmul, torch.randn(2, 256, 256)
    before, switches.fp32_precision = switches.fp32_precision, precision
    try:
        rounded = relative_error(a @ b, a.double() @ b.double()) > 1e-5
        assert rounded <= devices.rounds_fp32(torch.device("cpu"), "matmul")
    finally:
        switches.fp32_precision = before
