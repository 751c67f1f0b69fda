"""Convolutions on [batch, height, width, channels]. Biases are left to the next pass."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import _device
from labkit.ops import _norm, _strips

# Past 32-bit indices, vendor libraries have few kernels or none. SD gets there at 8.4 megapixels.
_MAX_ELEMENTS = 2**31 - 1
_STRIP_ELEMENTS = 2**28


def conv(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Stride 1 and zero padding that keeps the size. `weight` is [out, in, k, k]."""
    halo = weight.shape[-1] // 2

    def fn(part: Tensor, has_halo: bool) -> Tensor:
        return F.conv2d(part, weight, padding=(0 if has_halo else halo, halo))

    return _convolve(fn, x, out, outputs=weight.shape[0], scale=1, halo=halo)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """On each pixel. `weight` is [out, in]."""
    if out is None:
        return F.linear(x, weight, bias)
    if bias is None:
        torch.mm(x.flatten(0, 2), weight.T, out=out.flatten(0, 2))
    else:
        torch.addmm(bias, x.flatten(0, 2), weight.T, out=out.flatten(0, 2))
    return out


def add_pointwise_conv(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`out += conv(x, weight)` for a 1×1 weight: the matmul does the addition for nothing."""
    out.flatten(0, 2).addmm_(x.flatten(0, 2), weight.flatten(1).T)
    return out


def fold_upsample(weight: Tensor) -> Tensor:
    """The [in, out, 4, 4] weight with which `upsample_conv` is nearest 2× and then this 3×3.

    After nearest upsampling, two of three neighbouring taps read the same pixel. Adding those
    weights leaves 4/9 of the work, and no upsampled tensor.
    """
    padded = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return rows[..., 1:] + rows[..., :-1]


def upsample_conv(x: Tensor, folded_weight: Tensor, out: Tensor | None = None) -> Tensor:
    def fn(part: Tensor, has_halo: bool) -> Tensor:  # here padding crops: two rows for a halo row
        return F.conv_transpose2d(part, folded_weight, stride=2, padding=(1 + 2 * has_halo, 1))

    return _convolve(fn, x, out, outputs=folded_weight.shape[1], scale=2, halo=1)


def norm_silu_conv_to_image(x: Tensor, affine: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Norm, SiLU and a 3×3 convolution to a few channels, as [batch, channels, height, width].

    May overwrite `x`.
    """
    if _device.runs_triton(x.device):
        from labkit.ops import _conv_triton

        if weight.shape[0] <= _conv_triton.MAX_OUT_CHANNELS:
            return _conv_triton.norm_silu_conv_to_image(x, affine, weight, bias)
    y = conv(_norm.apply(x, affine, silu=True, out=x), weight).permute(0, 3, 1, 2)
    return torch.add(y, bias[:, None, None], out=y.new_empty(y.shape))


def _convolve(
    fn: Callable[[Tensor, bool], Tensor],
    x: Tensor,
    out: Tensor | None,
    *,
    outputs: int,
    scale: int,
    halo: int,
) -> Tensor:
    """`fn` is channels-first, and looks `halo` rows up and down. It is told if it is given those.

    Libraries allocate their own result, so `out` is filled in strips. So is a huge result.
    """

    def run(part: Tensor, has_halo: bool = False) -> Tensor:
        return fn(part.permute(0, 3, 1, 2), has_halo).permute(0, 2, 3, 1)

    batch, height, width, inputs = x.shape
    row_elements = batch * width * max(inputs, outputs * scale**2)
    if out is None:
        if height * row_elements <= _MAX_ELEMENTS:
            return run(x).contiguous()
        out = x.new_empty((batch, height * scale, width * scale, outputs))
    rows = max(1, (_STRIP_ELEMENTS if x.is_cuda else _strips.CPU_ELEMENTS) // row_elements)
    for top in range(0, height, rows):
        first, end = max(top - halo, 0), top + rows + halo
        inner = top >= halo and end <= height
        skipped = 0 if inner else (top - first) * scale
        strip = run(x[:, first:end], inner)[:, skipped : skipped + rows * scale]
        out[:, top * scale : (top + rows) * scale] = strip
    return out
