"""Convolution, in space alone or over time too."""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import causal, rms_norm
from labkit.ops.conv import select
from labkit.ops.conv.problem import FINISHES, Problem
from labkit.ops.epilogue import Epilogue, Prologue, Sum
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, Window, Windows
from labkit.vae.graph.ops.frames import ZEROS_BEFORE, Ends, StackFrames, SumTaps
from labkit.vae.graph.ops.pad import PadChannels
from labkit.vae.graph.ops.product import Product
from labkit.vae.graph.ops.to_image import MAX_OUTPUTS, AddTaps, MultiplyTaps

_ALIGNED_CHANNELS = 8  # 16 bytes in half precision, which the fast kernels need of every pixel
_MAX_SITES = 256
_SAME_3 = Window(3, before=1, after=1)
_FEW_OUTPUTS = 16  # with fewer, a convolution is bound by its reads


@dataclass(eq=False)
class Conv(Product):
    """The weight is [out, in, k, k], or over time, [out, in, frames, k, k]."""

    padding: int = 0  # on all four sides
    stride: int = 1
    time_stride: int = 1
    padding_mode: str = "zeros"  # or "replicate" or "reflect"
    ends: Ends = ZEROS_BEFORE
    # A clip's first frame goes through unchanged, and does not enter the past. If the channels
    # grow it is repeated over them, and if they shrink its last ones are taken.
    skips_first_frame: bool = False
    upsample: bool = False  # nearest 2× comes first. Only fusion sets it
    prologue: Prologue | None = None  # only `with_prologues` sets it
    applies_norm: bool = False  # then its last input is a GroupNorm's summary, and SiLU follows

    @functools.cached_property
    def taps(self) -> int:
        return self.weight.shape[2] if self.weight.ndim == 5 else 1

    @functools.cached_property
    def windows(self) -> Windows:
        size, scale = self.weight.shape[-1], 2 if self.upsample else 1
        side = Window(size, self.stride, self.padding, self.padding, scale)
        ahead = self.ends.ahead if self.taps > 1 else 0
        return Windows(Window(self.taps, self.time_stride, after=ahead), side, side)

    @property
    def border(self) -> str:
        return self.padding_mode

    @property
    def repeats_frames(self) -> bool:
        return self.taps > 1 and self.ends.repeats

    @property
    def whole_inputs(self) -> tuple[int, ...]:
        return (1 + self.fused.adds,) if self.applies_norm else ()

    @functools.cached_property
    def finishes(self) -> bool:
        return self.taps > 1 or super().finishes

    @property
    def products_per_pixel(self) -> float:
        return self.weight.numel() * (4 / 9 if self.upsample else 1)  # solvers fold the two

    def workspace(self, site: Site) -> Shape | None:
        """That of the solver which the prologue is for. It is also a bare product's place."""
        product = super().workspace(site)
        if self.prologue is None or (convolution := self.convolution(site)) is None:
            return product
        size_bytes = max(select.fusing_bytes(convolution[0]), product.size_bytes if product else 0)
        dtype = site.outputs[0].dtype
        return Shape(1, 1, 1, size_bytes // dtype.itemsize, dtype)

    def convolution(self, site: Site) -> tuple[Problem, Tensor] | None:
        """Remembered, since describing a convolution takes about as long as launching it."""
        if self.skips_first_frame and site.mode.is_first:
            return None
        device, is_fp32 = site.mode.device, site.inputs[0].dtype == torch.float32
        rounds = is_fp32 and devices.rounds_fp32(device, "conv")
        key = site, rounds, devices.rounds_fp32(device, "matmul")
        if (problem := self._problems.get(key)) is None:
            if len(self._problems) == _MAX_SITES:
                self._problems.clear()
            problem = self._problems[key] = self._problem(site)
        return problem, self.weight

    @functools.cached_property
    def _problems(self) -> dict[object, Problem]:
        return {}

    def _problem(self, site: Site) -> Problem:
        mode, x, fused, size = site.mode, site.inputs[0], self.fused, self.weight.shape[-1]
        # Without Triton nothing is fused, and an epilogue would make several problems of one.
        epilogue, shortcut = "rms" if self.finishes else "none", 0
        if devices.runs_triton(mode.device):
            shortcut = 0 if fused.shortcut is None else fused.shortcut.shape[1]
            if self.finishes:
                epilogue = FINISHES[fused.adds]
            elif fused.adds or site.summarizes:
                epilogue = "residual" if fused.adds else "norm"
        return Problem(
            device=mode.device,
            dtype=x.dtype,
            batch=x.frames,
            height=x.height,
            width=x.width,
            inputs=x.channels,
            outputs=len(self.weight),
            filter=(size, size),
            padding=(0 if mode.is_strip else self.padding, self.padding),
            padding_mode=self.padding_mode,
            stride=(self.stride, self.stride),
            upsample=self.upsample,
            into=site.into or self.finishes,
            prologue="none" if self.prologue is None else "norm" if self.applies_norm else "normed",
            epilogue=epilogue,
            shortcut=shortcut,
            taps=self.taps,
            half_sums=mode.half_sums and x.dtype == torch.float16,
        )

    def multiply(self, call: Call, epilogue: Epilogue, out: Tensor | None) -> Sum:
        x = call.inputs[0]
        if (convolution := self.convolution(call.site)) is None:
            return self._passed(x, epilogue, call.out() if out is None else out)
        prologue = self.prologue
        if prologue is not None:
            affine = call.inputs[-1] if self.applies_norm else None
            prologue = Prologue(prologue.most_rms, affine, call.workspace)
        value = call.convolver(convolution[0], call.past, x, self.weight, prologue, epilogue, out)
        if call.past is not None:
            causal.carry(call.past, x)
        return value

    def _passed(self, x: Tensor, epilogue: Epilogue, out: Tensor) -> Sum:
        assert self.bias is not None and not self.fused.defers_bias
        channels = min(x.shape[3], out.shape[3])
        out.unflatten(3, (-1, channels)).copy_(x[..., None, -channels:])
        if epilogue.adds or epilogue.gain is not None:
            rms_norm.finish(out, epilogue._replace(bias=torch.zeros_like(self.bias)), out)
        return Sum(out)

    def makes_image(self, device: torch.device) -> bool:
        """Whether the kernels for a few outputs could do it."""
        is_plain = self.windows == Windows(height=_SAME_3, width=_SAME_3) and self.weight.ndim == 4
        is_plain = is_plain and self.padding_mode == "zeros" and not self.fused.adds
        return is_plain and len(self.weight) <= MAX_OUTPUTS and devices.runs_triton(device)

    def still(self) -> Op | None:
        if self.skips_first_frame:
            return None
        if self.repeats_frames:
            weight = self.weight.sum(2, keepdim=True, dtype=torch.float32)
            return replace(self, weight=weight, time_stride=1, ends=ZEROS_BEFORE)
        return replace(self, weight=self.weight[:, :, -1:]) if self.taps > 1 else self

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        (x,), weight, taps = inputs, self.weight.to(graph.device), self.taps
        bias, (outputs, channels) = self.packed_bias(graph.device), weight.shape[:2]
        # After a GroupNorm, fusion does this instead, and merges the norm in.
        if graph.is_last_product and not graph.has_statistics and self.makes_image(graph.device):
            y = graph.add(MultiplyTaps(_laid_out(weight, graph.dtype)), x)
            return graph.add(AddTaps(bias, graph.dtype), y)
        if weight.ndim == 5 and graph.is_last_product and outputs < _FEW_OUTPUTS:
            # All its taps in time run as one 2-D convolution, which reads a third as much.
            weight = weight.movedim(2, 0).flatten(0, 1)
            weight = F.pad(weight, (*[0] * 7, -len(weight) % _ALIGNED_CHANNELS))
            y = graph.add(replace(self, weight=_laid_out(weight, graph.dtype), bias=None), x)
            return graph.add(SumTaps(bias, taps, self.ends), y)
        # A picture's colours would leave most of each matrix instruction empty.
        is_narrow = channels % _ALIGNED_CHANNELS and not graph.is_coarsest
        is_narrow = is_narrow and graph.dtype.itemsize == 2 and devices.runs_triton(graph.device)
        if self.time_stride > 1 or (is_narrow and taps > 1):
            x = graph.add(StackFrames(taps, self.time_stride, self.ends), x)
            weight = weight.transpose(1, 2).flatten(1, 2)
        elif weight.ndim == 5 and taps == 1:
            weight = weight[:, :, 0]
        if is_narrow and (spare := -weight.shape[1] % _ALIGNED_CHANNELS):
            x = graph.add(PadChannels(weight.shape[1] + spare), x)
            weight = F.pad(weight, (0, 0, 0, 0, 0, spare))
        # A solver that folds an upsampling in adds weights up, and should round them only then.
        is_folded = graph.follows_folded_upsampling(x)
        weight = _laid_out(weight, weight.dtype if is_folded else graph.dtype)
        return graph.add(replace(self, weight=weight, bias=bias, time_stride=1), x)


def _laid_out(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in the order that this device's usual solvers want, so that they need no other."""
    order: tuple[int, ...] = (0, 2, 3, 1)
    if weight.ndim == 5:
        is_stacked = weight.device.type != "cuda" or devices.is_rocm()
        order = (0, 3, 4, 2, 1) if is_stacked else (0, 2, 3, 4, 1)
    return torch.empty_permuted(weight.shape, order, dtype=dtype, device=weight.device).copy_(
        weight
    )
