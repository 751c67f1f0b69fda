"""Run as a script: compile every kernel that labkit can launch, for a GPU that is not there.

Triton's own launcher does the specializing and caching, against a driver that only names its
target. Prints how many kernels had been compiled after each decode, by dtype.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import labkit
from labkit import devices
from labkit.ops import attention
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.interpolate import tiling
from labkit.ops.interpolate.axes import dense
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.run import finite

TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (86, 89, 90, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
}
SHARED_BYTES = {
    **dict.fromkeys(["sm_86", "sm_89", "sm_120"], 99 * 1024),  # the GeForce 30, 40 and 50 series
    "sm_90": 227 * 1024,
    **dict.fromkeys(["gfx942", "gfx1151"], 64 * 1024),
}
# Sides and pixel counts of 1, of multiples of 16 and of neither: what Triton specializes on.
SHAPES = [(1, 4, 6, 5), (1, 4, 1, 1), (2, 4, 16, 16), (3, 4, 7, 1), (1, 4, 1, 32)]
LAYERS = [
    {"inputs": 96, "outputs": 3},
    {"inputs": 128, "outputs": 128, "epilogue": "residual"},
    {"inputs": 32, "outputs": 32, "epilogue": "norm", "upsample": True},
]
WINOGRAD_LAYERS = [
    {"inputs": 32, "outputs": 80, "prologue": "norm", "epilogue": "residual"},
    {"inputs": 16, "outputs": 384, "prologue": "normed", "epilogue": "rms", "taps": 3},
]
LARGE_TILES = ("triton, tall", "triton, wide")  # which not every card has the memory for
HOPPER_LAYERS = [
    {"inputs": 128, "outputs": 128, "epilogue": "norm", "upsample": True},
    {"inputs": 64, "outputs": 32, "epilogue": "residual", "shortcut": 24},
]
DC_AE = {
    "latent_channels": 4, "attention_head_dim": 16, "decoder_layers_per_block": (1, 1),
    "decoder_block_types": ("ResBlock", "EfficientViTBlock"),
    "decoder_block_out_channels": (32, 32), "decoder_qkv_multiscales": ((), (5,)),
    "encoder_block_out_channels": (8,), "encoder_layers_per_block": (1,),
}  # fmt: skip


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def convolve(solver, dtype, shape, **layer):
    batch, _, height, width = shape
    sizes = {"batch": batch, "height": height, "width": width}
    problem = Problem(device=torch.device("cpu"), dtype=devices.DTYPES[dtype], **sizes, **layer)
    if solver not in LARGE_TILES or SOLVERS[solver].is_applicable(problem):
        Operands(problem).bind(SOLVERS[solver])()


def resize(mode, shape, scale, dtype, last=False):
    x = dense(torch.randn(shape, dtype=devices.DTYPES[dtype]), last=last).requires_grad_()
    y = labkit.interpolate(x, scale_factor=scale, mode=mode)
    y.backward(dense(y.detach(), last=last))


def check_resizes(compiled):
    """Every branch of the one kernel."""
    resize("bicubic", (2, 8, 6, 5), 1.5, "bf16")
    for kernel in compiled.values():
        if kernel.name == "_resize_kernel":  # with its threads across planes, it would crawl
            assert set(re.findall(r"threadsPerWarp = \[\d+, (\d+)", kernel.asm["ttgir"])) == {"1"}
    before = len(compiled)
    resize("bicubic", (1, 16, 32, 33), 1.5, "bf16")
    assert len(compiled) <= before + 1  # an even width has wider stores
    resize("linear", (2, 8, 6), 2, "fp16", last=True)
    signal = list(compiled.values())[-1].asm  # 16 bytes a load
    assert "ld.global.v4" in signal["ptx"] if "ptx" in signal else "amdgcn" in signal
    resize("trilinear", (2, 8, 3, 6, 5), 4, "fp32", last=True)
    with mock.patch.multiple(tiling, _NARROW_ELEMENTS=1, _FP32_SIDE=1):
        resize("nearest", (2, 8, 6, 5), 2, "bf16")


def check_hopper_kernel(kernel):
    """Harmless-looking edits break either of these, and then cost a third of the time."""
    is_alone = kernel.metadata.num_warps == 8 or kernel.name == "_products_kernel"
    assert is_alone or kernel.metadata.shared < 113 * 1024  # two must fit a multiprocessor
    products = [line for line in kernel.asm["sass"].splitlines() if "HGMMA" in line]
    is_serial = len(products) > 1 and all("gsb0" in line for line in products)
    assert not is_serial, f"ptxas waits after each product of {kernel.src.signature}"


def main(target, *dtypes):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    devices.runs_triton = lambda device: True
    is_nvidia = target.startswith("sm_")
    devices.is_rocm = lambda: not is_nvidia
    devices.runs_ptx = lambda device: is_nvidia
    devices.runs_tma = lambda device: target == "sm_90"
    devices.flops_per_byte = lambda device: 230
    devices.is_before_ampere = lambda device: False
    if is_nvidia:
        devices.shared_bytes = lambda device: SHARED_BYTES[target]
    finite.mend = lambda *arguments: []  # no kernel runs, so an image holds whatever was there
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin" if is_nvidia else "hsaco"]
        assert kernel.metadata.shared <= SHARED_BYTES[target]
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    counts = {}
    levels = {"dim_mult": [1, 1], "temperal_downsample": [True], "num_res_blocks": 0}
    wan = seeded_family("Wan 2.1", base_dim=32, **levels)
    causal, encoder = labkit.Decoder(wan, dtypes[0]), labkit.Encoder(wan, dtypes[0])
    dc_ae = labkit.Decoder(seeded_family("DC-AE", **DC_AE), dtypes[0])
    for dtype in dtypes:
        vae = seeded_vae((32, 64), layers_per_block=1).to(devices.DTYPES[dtype])
        decoder = labkit.Decoder(vae)
        for shape in SHAPES:
            decoder(latent := torch.randn(shape))
            engine = decoder._runner.engine
            engine.run(latent, engine.planner.named("tile", 4, latent.shape, 2**30))
            for layer in LAYERS:
                convolve("triton", dtype, shape, **layer)
            if target == "sm_90" and dtype != "fp32":
                for layer in HOPPER_LAYERS:
                    convolve("triton, TMA", dtype, shape, **layer)
            if dtype == dtypes[0]:
                for layer in WINOGRAD_LAYERS:
                    convolve("winograd, fp16", dtype, shape, **layer)
                sides = [2 * side + 1 for side in shape[2:]]
                labkit.Encoder(vae)(torch.randn(shape[0], 3, *sides))
                for frames in (1, 2):
                    causal(torch.randn(shape[0], 16, frames, *shape[2:]))
                    encoder(torch.randn(shape[0], 3, 4 * frames - 3, *sides))
                dc_ae(torch.randn(shape))
            counts.setdefault(dtype, []).append(len(compiled))
    for name in (*LARGE_TILES, "triton, one size"):
        convolve(name, dtypes[0], SHAPES[0], inputs=256, outputs=256, epilogue="residual")
    convolve("winograd, fp16", dtypes[0], SHAPES[0], **WINOGRAD_LAYERS[1], padding_mode="reflect")
    convolve("triton", "fp16", SHAPES[0], **LAYERS[1], half_sums=True)
    devices.rounds_fp32 = lambda device, op: op == "conv"  # as a GPU does by default
    convolve("triton", "fp32", SHAPES[0], **LAYERS[1])
    tokens = torch.randn(1, 5, 8, dtype=devices.DTYPES[dtypes[0]])  # too narrow to be fused
    attention.attend(tokens, tokens, tokens.clone(), 5)
    check_resizes(compiled)
    if target == "sm_90":
        for inputs in (64, 1024):
            layer = WINOGRAD_LAYERS[1] | {"inputs": inputs, "outputs": 256}
            convolve("winograd, fp16", dtypes[0], SHAPES[1], **layer)
        for outputs in (64, 128, 144, 192, 256, 288, 384):
            convolve(
                "triton, TMA, frames",
                dtypes[0],
                (1, 0, 32, 32),
                inputs=64,
                outputs=outputs,
                epilogue="rms",
            )
        for kernel in compiled.values():
            if kernel.name in (
                "_tma_kernel",
                "_frames_kernel",
                "_weights_kernel",
                "_products_kernel",
            ):
                check_hopper_kernel(kernel)
        from labkit.timing.gpu.clock_kernel import _stamp_kernel

        _stamp_kernel[(1,)](torch.zeros(3, dtype=torch.int64), num_warps=1)
    print(json.dumps({"counts": counts, "kernels": sorted({k.name for k in compiled.values()})}))
    return compiled


if __name__ == "__main__":
    main(*sys.argv[1:])
