"""Winograd in fp16, against float64. Its kernels need Triton."""

import pytest
import torch
from helpers import relative_error, small_problem
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from labkit import devices
from labkit.ops.conv import select
from labkit.ops.conv.database import Database
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.problem import EPILOGUES, FINISHES
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solvers import half_winograd
from labkit.ops.conv.verify import Verifier
from labkit.ops.epilogue import Epilogue, Prologue
from labkit.profiles.peak_memory import peak_call

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)

SOLVER = SOLVERS["winograd, fp16"]
ERROR = 2.5e-3  # about what rounding the input and the output to bf16 gives


def operands_of(device, **layer):
    usual = {"dtype": torch.float16, "inputs": 16, "outputs": 16, "prologue": "normed"}
    return Operands(small_problem(device=device, **usual | layer))


@st.composite
def layers(draw):
    epilogue = draw(st.sampled_from([*EPILOGUES, *FINISHES]))
    finishes = epilogue in FINISHES
    return {
        "batch": draw(st.integers(1, 3)),
        "height": draw(st.integers(3, 10)),
        "width": draw(st.integers(3, 10)),
        "padding": (draw(st.integers(0, 1)), 1),
        "inputs": draw(st.sampled_from([16, 48])),
        "outputs": draw(st.sampled_from([48, 144])),
        "into": finishes or draw(st.booleans()),
        "epilogue": epilogue,
        "prologue": "normed" if finishes else draw(st.sampled_from(["normed", "norm"])),
        "taps": draw(st.sampled_from([1, 3])) if finishes else 1,
        "padding_mode": draw(st.sampled_from(["zeros", "replicate", "reflect"]))
        if finishes
        else "zeros",
        "shortcut": draw(st.sampled_from([0, 8])) if epilogue == "residual" else 0,
    }


@settings(max_examples=25, phases=[Phase.generate])  # shrinking takes minutes here
@given(layers(), st.sampled_from([2**17, 2**30]), st.sampled_from([0, 2**30]))
def test_any_layer_in_pieces_and_with_weights_kept_or_not(
    device, monkeypatch, layer, most_bytes, most_kept_bytes
):
    monkeypatch.setattr(half_winograd, "_MOST_BYTES", most_bytes)
    monkeypatch.setattr(half_winograd, "_MOST_KEPT_BYTES", most_kept_bytes)
    operands = operands_of(device, **layer)
    problem, expected = operands.problem, operands.exact_output()
    if problem.into:
        operands.out.fill_(torch.nan)
    y, normed = result = operands.bind(SOLVER)()
    assert relative_error(y, expected) < ERROR
    if problem.finishes:
        assert relative_error(normed, operands.exact_activation(expected)) < ERROR
    elif problem.epilogue != "none":
        assert relative_error(normed, operands.exact_affine(y)) < ERROR
    assert not Verifier(operands).why_wrong(result)


@pytest.mark.parametrize("most_kept_bytes", [0, 2**30])
def test_the_stated_workspace_and_weights_are_what_it_takes(device, monkeypatch, most_kept_bytes):
    monkeypatch.setattr(half_winograd, "_MOST_BYTES", 2**15)
    monkeypatch.setattr(half_winograd, "_MOST_KEPT_BYTES", most_kept_bytes)
    operands = operands_of(device, height=9, width=9, batch=2, taps=3, epilogue="rms", into=True)
    problem, packed = operands.problem, SOLVER.pack(operands.problem, operands.weight)
    kept_bytes = 0 if packed.transformed is None else packed.transformed.nbytes
    assert kept_bytes == SOLVER.added_weight_bytes(problem)
    call = operands.bind(SOLVER)
    call()  # a GPU's matmul library keeps what its first call allocates
    used_bytes = peak_call(call, device)[1]
    assert 0 <= used_bytes - SOLVER.workspace_bytes(problem) < 8192


def bare(operands, most_rms):
    problem, prologue = operands.problem, Prologue.of(operands.bias.new_tensor(most_rms))
    packed = SOLVER.pack(problem, operands.weight)
    return SOLVER.run_all(problem, None, operands.x, packed, prologue, Epilogue(), None).x


@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1e4, 1e-3), (1e-3, 1e4), (1, 0), (0, 1)])
def test_inputs_and_weights_of_any_magnitude_keep_their_digits(device, x_scale, weight_scale):
    operands = operands_of(device, height=16, width=16)
    operands.x.mul_(x_scale)
    operands.weight.mul_(weight_scale)[0] *= 0.01
    y, expected = bare(operands, 1.1 * x_scale), operands.exact_convolution()
    errors = (y - expected).flatten(0, 2).norm(dim=0)
    assert (errors <= ERROR * expected.flatten(0, 2).norm(dim=0)).all()


def test_the_worst_input_for_its_bound_does_not_overflow(device):
    """A frame's whole length lies in one patch, along a row of the transform and along a filter."""
    operands = operands_of(device, height=12, width=12)
    row = operands.bias.new_tensor([1, 0, -97 / 36, 0, 1, 0])
    operands.x.zero_()[0, 3:9, 3:9] = row.outer(row)[..., None]
    operands.weight.zero_()[:, :, 0, 0] = 1
    y = bare(operands, operands.x.double().square().mean().sqrt().item())
    assert relative_error(y, operands.exact_convolution()) < 10 * ERROR  # as it magnifies the most


def test_nan_stays_within_its_item_or_its_pair_of_frames(device):
    for layer in ({"epilogue": "norm"}, {"taps": 3, "epilogue": "rms", "into": True}):
        operands = operands_of(device, batch=3, **layer)
        expected = operands.exact_output()
        operands.x[2] = torch.nan
        y, normed = operands.bind(SOLVER)()
        assert relative_error(y[:2], expected[:2]) < ERROR and normed[:2].isfinite().all()
        assert y[2].isnan().all() and normed[2].isnan().all()


def test_the_statistics_are_right_despite_a_large_mean(device):
    operands = operands_of(device, height=11, width=13, epilogue="residual")
    operands.bias += 1000
    _, affine = operands.bind(SOLVER)()
    assert relative_error(affine, operands.exact_affine(operands.exact_output())) < ERROR


def test_a_bare_convolution_measures_its_input(device):
    operands = operands_of(device, batch=2, taps=3, epilogue="rms", into=True)
    operands.past *= 1000
    y = operands.run_bare(SOLVER, SOLVER.pack(operands.problem, operands.weight))
    assert relative_error(y, operands.exact_convolution()) < ERROR


@pytest.mark.parametrize(("batch", "sides", "outputs"), [(1, (3, 3), 48), (3, (9, 21), 128)])
def test_hoppers_one_matmul_for_all_frames(device, monkeypatch, batch, sides, outputs):
    if device.type == "cpu":
        monkeypatch.setattr(devices, "runs_tma", lambda _: True)
    monkeypatch.setattr(half_winograd, "_MOST_BYTES", 2**19)
    layer = {"inputs": 64, "outputs": outputs, "taps": 3, "epilogue": "residual rms", "into": True}
    operands = operands_of(device, batch=batch, height=sides[0], width=sides[1], **layer)
    assert relative_error(operands.bind(SOLVER)()[0], operands.exact_output()) < ERROR


def test_pixels_too_wide_for_one_program_are_normalized_afterwards(device, monkeypatch):
    monkeypatch.setattr("labkit.ops.kernels.winograd_transforms.WHOLE_PIXEL_CHANNELS", 512)
    operands = operands_of(device, height=3, width=5, outputs=528, epilogue="rms", into=True)
    expected = operands.exact_activation(operands.exact_output())
    assert relative_error(operands.bind(SOLVER)()[1], expected) < ERROR


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
def test_the_worst_input_for_a_measured_bound_does_not_overflow(device, padding_mode):
    operands = operands_of(device, height=24, width=24, into=True, padding_mode=padding_mode)
    signs = operands.bias.new_tensor([1, 1, -1, -1] * 6).roll(-1)
    operands.x[0] = 100 * signs.outer(signs)[..., None]
    operands.weight.zero_()[:, :, 0, 0] = 1
    packed = SOLVER.pack(operands.problem, operands.weight)
    y = SOLVER.run_all(
        operands.problem, None, operands.x, packed, Prologue(), Epilogue(), operands.out
    )
    assert relative_error(y.x, operands.exact_convolution()) < 10 * ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [96, 384, 1024, 4096])
def test_wide_layers_in_bf16(device, outputs):
    layer = {"inputs": 512, "outputs": outputs, "height": 70, "width": 281, "batch": 2}
    kinds = {"taps": 3, "epilogue": "residual rms"}, {"prologue": "norm", "epilogue": "residual"}
    for kind in kinds:
        operands = operands_of(device, dtype=torch.bfloat16, into=True, **layer, **kind)
        assert not Verifier(operands).why_wrong(operands.bind(SOLVER)())


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "cards"),
    [  # as measured, or for the last two kinds of card, as follows from those times
        (1024, 1024, 3, "H100 H200 portable GeForce"),
        (192, 192, 3, "H100 H200 portable GeForce"),
        (160, 160, 3, "H100 H200 portable GeForce"),
        (96, 96, 3, "H200 portable GeForce"),
        (384, 32, 3, ""),
        (512, 512, 1, "H100 H200 portable GeForce"),
        (256, 256, 1, "H200 portable GeForce"),
        (256, 128, 1, "GeForce"),
    ],
)
def test_the_choice_follows_the_channels_and_the_card_but_not_the_size(
    device, monkeypatch, inputs, outputs, taps, cards
):
    monkeypatch.setattr(devices, "shared_bytes", lambda _: 2**17)
    monkeypatch.setattr(devices, "is_hopper", lambda _: False)
    layer = {"device": torch.device("cuda", 0), "dtype": torch.float16}
    layer |= {"inputs": inputs, "outputs": outputs}
    kind = {"prologue": "normed", "epilogue": "rms"} if taps > 1 else {"prologue": "norm"}
    layer |= {"taps": taps, "into": True, "epilogue": "norm"} | kind
    for card, balance in {"H100": 228, "H200": 160, "portable": 228, "GeForce": 90}.items():
        monkeypatch.setattr(devices, "flops_per_byte", lambda _, balance=balance: balance)
        monkeypatch.setattr(devices, "runs_tma", lambda _, card=card: card[0] == "H")
        for size in ({"height": 1}, {"height": 300, "width": 500, "batch": 4}):
            solver = select.immediate(small_problem(**layer, **size), Database(None))
            assert (solver is SOLVER) == (card in cards), card
