"""Winograd F(4×4, 3×3) on a GPU's matrix units: a transform, a matmul in fp16, and a transform.

A causal convolution's three frames join the matmul's depth. The past is transformed again for each
chunk, since keeping its transform would more than double the cache.

fp16 has the digits for this, where bf16 has not, but little range. So the input must have passed a
norm, which bounds it whatever the data, or else be measured first.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import pointwise, rms_norm
from labkit.ops.conv.pieces import split
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import CausalSolver
from labkit.ops.epilogue import LEAST_RMS, Epilogue, Moments, Prologue, Shortcut, Sum
from labkit.ops.kernels.frames_tile import tile_for

_POINTS, _SIDE, _FP16_BYTES = 36, 4, 2
_GROWTH = _POINTS / _SIDE**2  # of a transformed activation
# For a piece. Each further piece costs about 5%, and larger ones would raise the peak of memory.
_MOST_BYTES = 580 * 2**20
_READS = 1.5  # input frames for each output frame, in a chunk of four
_MARGIN = 1.04  # where the two tie, a direct convolution is closer and needs less memory
# Larger transformed weights are made anew for each call. Wan 2.2's would take 4 GiB, and its
# convolutions last long enough to hide that.
_MOST_KEPT_BYTES = 64 * 2**20
_MOST_WEIGHT_BYTES = 2**30  # of the transformed ones, which then have 32-bit indices
_MAX_SIDE = 2**16  # so have a patch's rows, and a frame's tiles


class _Packed(NamedTuple):
    weight: Tensor  # [outputs, taps, 3, 3, inputs]
    lengths: Tensor  # of each output's filter
    transformed: Tensor | None


class HalfWinograd(CausalSolver):
    name = "winograd, fp16"
    dynamic = True
    may_need_workspace = True
    weight_growth = 2.0
    fuses_prologue = True

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.prologue != "none"
            and problem.dtype.itemsize == 2
            and devices.runs_triton(problem.device)
            and problem.is_plain
            and problem.filter == (3, 3)
            and not problem.upsample
            and problem.inputs % 16 == problem.outputs % 16 == 0
            and _weight_bytes(problem) <= _MOST_WEIGHT_BYTES
            and max(problem.out_height, problem.out_width) <= _MAX_SIDE
            and _tile_bytes(problem) <= _MOST_BYTES
        )

    def workspace_bytes(self, problem: Problem) -> int:
        weight_bytes = 0 if _keeps_weights(problem) else _weight_bytes(problem)
        return weight_bytes + min(_tiles(problem) * _tile_bytes(problem), _MOST_BYTES)

    def added_weight_bytes(self, problem: Problem) -> int:
        if not _keeps_weights(problem):
            return 0
        return _weight_bytes(problem, _frames_at_once(problem))

    def cost(self, problem: Problem) -> float:
        """By a pixel's bytes, and its FLOPs as bytes. A new size must not change the choice."""
        reads = _READS if problem.taps > 1 else 1
        transforms = _FP16_BYTES * (1 + _GROWTH) * (reads * problem.inputs + problem.outputs)
        own = transforms + _matmul_cost(problem, _frames_at_once(problem))
        return _MARGIN * own / _direct_cost(problem)

    def pack(self, problem: Problem, weight: Tensor) -> _Packed:
        weight = (weight if weight.ndim == 5 else weight[:, :, None]).movedim(1, -1)
        weight = weight.to(problem.dtype).contiguous()
        lengths = torch.linalg.vector_norm(weight.flatten(1), dim=1, dtype=torch.float32)
        packed = _Packed(weight, lengths.clamp_(LEAST_RMS), None)
        if not _keeps_weights(problem):
            return packed
        kept = weight.new_empty(_weight_bytes(problem) // _FP16_BYTES, dtype=torch.float16)
        kept = _transformed(packed, kept)
        if _frames_at_once(problem) == 2:
            paddings = (0, problem.inputs), (problem.inputs, 0)
            kept = torch.cat([F.pad(kept.mT, padding) for padding in paddings], 1).mT
        return packed._replace(transformed=kept)

    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: _Packed, out: Tensor
    ) -> None:
        self.run_all(problem, past, x, packed, Prologue(), Epilogue(), out)

    def run_all(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        packed: _Packed,
        prologue: Prologue | None,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        from labkit.ops.kernels import winograd_transforms as transforms

        assert prologue is not None
        if prologue.most_rms is None:
            prologue = prologue._replace(most_rms=_measured(problem, past, x))
        normalizes = epilogue.gain is not None and epilogue.activation.normalizes
        if normalizes and problem.outputs > transforms.WHOLE_PIXEL_CHANNELS:
            y = self.run_all(
                problem, past, x, packed, prologue, epilogue._replace(gain=None), out
            ).x
            rest = Epilogue(gain=epilogue.gain, activation=epilogue.activation)
            return Sum(rms_norm.finish(y if epilogue.total is None else epilogue.total, rest, y))
        out, pieces, pending_bias = problem.output(out), _pieces(problem), None
        if not problem.finishes and not isinstance(epilogue.addend, Tensor):
            pending_bias, shortcut = epilogue[:2]
            if isinstance(shortcut, Shortcut):
                pointwise.linear(shortcut.x, shortcut.weight.flatten(1), None, out)
            epilogue = Epilogue(addend=None if shortcut is None else out)
        runs, moments = [transforms.runs(problem, len(piece)) for piece in pieces], None
        if not problem.finishes:
            moments = Moments.empty(problem.batch, problem.outputs, sum(runs), x.device)
        if (spare := prologue.workspace) is None:
            spare = x.new_empty(self.workspace_bytes(problem) // _FP16_BYTES)
        spare = spare.view(-1).view(torch.float16)
        if (weights := packed.transformed) is None:
            weights = _transformed(packed, spare[-_weight_bytes(problem) // _FP16_BYTES :])
        frames, first_run = problem.batch + problem.taps - 1, 0
        by_frame = _is_one_matmul(problem)
        for piece, count in zip(pieces, runs, strict=True):
            view = functools.partial(_view, spare, len(piece), by_frame=by_frame)
            patches = view(frames, problem.inputs, 0)
            products = view(problem.batch, problem.outputs, patches.numel())
            transforms.inputs(problem, past, x, prologue, piece.start, patches, by_frame=by_frame)
            _multiply(problem, patches, weights, products)
            transforms.outputs(
                problem, products, packed.lengths, prologue, epilogue, piece.start, out, moments,
                first_run, by_frame=by_frame,
            )  # fmt: skip
            first_run += count
        return Sum(out, pending_bias, moments=moments)


def _measured(problem: Problem, past: Tensor | None, x: Tensor) -> Tensor:
    """A frame with this root mean square is as long as a patch that is all at the input's peak."""
    peak = torch.linalg.vector_norm(x, math.inf)
    if past is not None:
        peak = torch.maximum(peak, torch.linalg.vector_norm(past, math.inf))
    share = min(1.0, _POINTS / (problem.height * problem.width))
    return peak.float().mul_(share**0.5).clamp_(LEAST_RMS)


def _view(
    spare: Tensor, tiles: int, frames: int, channels: int, start: int, *, by_frame: bool
) -> Tensor:
    steps = (channels, tiles * channels) if by_frame else (frames * channels, channels)
    strides, size = (tiles * frames * channels, *steps, 1), (_POINTS, tiles, frames, channels)
    return spare.as_strided(size, strides, spare.storage_offset() + start)


def _is_one_matmul(problem: Problem) -> bool:
    """By labkit's own kernel, where its blocks are about full."""
    is_full = problem.inputs % 64 == 0 and (problem.outputs % 128 == 0 or problem.outputs <= 64)
    return problem.taps > 1 and is_full and devices.runs_tma(problem.device)


def _multiply(problem: Problem, patches: Tensor, weights: Tensor, products: Tensor) -> None:
    if _is_one_matmul(problem):
        from labkit.ops.kernels import winograd_products

        winograd_products.multiply(patches.transpose(1, 2), weights.mT, products.transpose(1, 2))
        return
    with devices.fp32_sums():
        if patches.shape[2] == products.shape[2]:
            torch.bmm(patches.flatten(1, 2), weights, out=products.flatten(1, 2))
            return
        # A tile's frames lie side by side, so a run of them is a row of either operand.
        (*_, frames, outputs), inputs = products.shape, patches.shape[3]
        step, past = weights.shape[2] // outputs, patches.shape[2] - frames
        patches, products = patches.flatten(2), products.flatten(2)
        for first in range(0, frames, step):
            count = min(step, frames - first)
            window = patches.narrow(2, first * inputs, (past + count) * inputs)
            into = products.narrow(2, first * outputs, count * outputs)
            torch.bmm(window, weights[:, : window.shape[2], : into.shape[2]], out=into)


def _transformed(packed: _Packed, out: Tensor) -> Tensor:
    """[36, taps × inputs, outputs], in the memory of `out`."""
    from labkit.ops.kernels import winograd_transforms

    winograd_transforms.filters(packed.weight, packed.lengths, out)
    return out.view(_POINTS, len(packed.weight), -1).mT


def _frames_at_once(problem: Problem) -> int:
    """Two frames share two of their three inputs. One matmul for both reads those once, and
    multiplies some zeros, which pays for narrow layers.
    """
    may_pair = problem.taps > 1 and _keeps_weights(problem) and not _is_one_matmul(problem)
    return 2 if may_pair and _matmul_cost(problem, 2) < _matmul_cost(problem, 1) else 1


def _matmul_cost(problem: Problem, frames: int) -> float:
    depth = (problem.taps + frames - 1) * problem.inputs
    reads = _READS * problem.inputs if _is_one_matmul(problem) else depth / frames
    flops, moved_bytes = 2 * depth * problem.outputs, _FP16_BYTES * (reads + problem.outputs)
    return _GROWTH * max(flops / devices.flops_per_byte(problem.device), moved_bytes)


def _direct_cost(problem: Problem) -> float:
    """A direct convolution takes channels in whole blocks, and a norm or padding takes a pass."""
    blocks, slowness = (64, 64), 0.5 if problem.half_sums else 1.0
    if problem.finishes and devices.runs_tma(problem.device):
        tile = tile_for(problem, 0)
        blocks, slowness = (tile.inputs, sum(tile.parts)), tile.slowness
    pairs = zip((problem.inputs, problem.outputs), blocks, strict=True)
    channels = [count + -count % block if count > 64 else count for count, block in pairs]
    flops = 2 * 9 * problem.taps * math.prod(channels) * slowness
    norm_bytes = 2 * _FP16_BYTES * problem.inputs if problem.prologue == "norm" else 0
    padding_bytes = 3 * _FP16_BYTES * problem.inputs * (problem.padding_mode != "zeros")
    return flops / devices.flops_per_byte(problem.device) + norm_bytes + padding_bytes


def _pieces(problem: Problem) -> list[range]:
    """Runs of a frame's tiles, of about one length. Each is taken through all frames at once."""
    tiles = _tiles(problem)
    _, length = split(1, tiles, _MOST_BYTES // _tile_bytes(problem))
    return [range(first, min(first + length, tiles)) for first in range(0, tiles, length)]


def _tiles(problem: Problem) -> int:
    return -(-problem.out_height // _SIDE) * -(-problem.out_width // _SIDE)


def _tile_bytes(problem: Problem) -> int:
    frames = problem.batch + problem.taps - 1
    return _POINTS * _FP16_BYTES * (frames * problem.inputs + problem.batch * problem.outputs)


def _keeps_weights(problem: Problem) -> bool:
    return _weight_bytes(problem) <= _MOST_KEPT_BYTES


def _weight_bytes(problem: Problem, frames: int = 1) -> int:
    depth = (problem.taps + frames - 1) * problem.inputs
    return _POINTS * _FP16_BYTES * depth * frames * problem.outputs


SOLVERS = (HalfWinograd(),)
