"""One resize of one shape, worked out once: whose kernel runs it, and with what arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.interpolate import fallback, gather, pytorch, tiling
from labkit.ops.interpolate.axes import (
    TAPS,
    Resize,
    dense,
    dense_strides,
    has_channels_last,
    result_strides,
)

MOST_PLANS = 4096


class Plan:
    """It holds no memory on the device, so it is safe on any stream and in any graph.

    It is made from the source's shape, strides, dtype and device, and the operator's options.
    """

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        sides: tuple[int, ...],
        scales: tuple[float, ...] | None,
        mode: str,
        align_corners: bool,
        last: bool,
        transposed: bool,
    ) -> None:
        self.options = (sides, scales, mode, align_corners, last, transposed)
        self._dtype, self._device, self._transposed = dtype, device, transposed
        self._batch, self._channels, *own = shape
        inputs, outputs = (sides, tuple(own)) if transposed else (tuple(own), sides)
        self._resize = Resize(inputs, outputs, scales, mode, align_corners, last)
        self._source_last = has_channels_last(shape, strides)
        self._is_dense = tuple(strides) == dense_strides(shape, last=self._source_last)
        self._result_shape = (*shape[:2], *sides)
        self._result_strides = result_strides(self._result_shape, self._source_last, transposed)
        self._on_gpu, self._device_index = device.type == "cuda", device.index
        self._is_short = (
            self._on_gpu and not transposed and fallback.forward_is_short(self._resize, *shape[:2])
        )
        self._compiled: Any = None
        self.pytorch_kernel, self.pytorch_arguments = pytorch.forward_call(
            self._resize, device.type
        )

    def runs_triton(self) -> bool:
        # A CUDA graph pays for the launch only once, so there the shorter kernel always wins.
        if self._is_short and not self._is_capturing():
            return False
        return self._has_triton()

    def backward_falls_back(self) -> bool:
        if self._has_triton():
            return False
        # Trying PyTorch's backward waits for the GPU, which a capture forbids.
        is_tried = "_backward_serves" in self.__dict__
        return (is_tried or not (self._on_gpu and self._is_capturing())) and self._backward_serves

    def run(self, x: Tensor) -> Tensor:
        if self.runs_triton():
            return self._launch(x)
        if not self._transposed:
            # PyTorch's nearest rounds by layout, so a tangent must be laid out as the input was.
            last = self._resize.last
            source = x if self._is_dense and self._source_last == last else dense(x, last=last)
            result = self.pytorch_kernel(source, *self.pytorch_arguments)
        elif self.backward_falls_back():
            result = pytorch.backward(x, self._resize)
        else:
            result = gather.transposed(x, self._resize, last=self._source_last)
        if result.stride() == self._result_strides and result.dtype == self._dtype:
            return result
        return x.new_empty_strided(self._result_shape, self._result_strides).copy_(result)

    def _has_triton(self) -> bool:
        """Asked on every call, since Triton can be turned off at any time."""
        return self._dtype != torch.float64 and devices.runs_triton(self._device)

    def _is_capturing(self) -> bool:
        # The default stream, 0, cannot be captured, and looking for it is the quicker question.
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        return stream != 0 and torch._C._cuda_isCurrentStreamCapturing()

    @functools.cached_property
    def _backward_serves(self) -> bool:
        planes = self._batch * self._channels
        return fallback.backward_serves(self._resize, planes, self._dtype, self._device)

    @functools.cached_property
    def _tiles(self) -> tiling.Launch:
        turns = len(self._result_shape) == 3 and not self._transposed
        layout = "first" if not self._source_last else "turn" if turns else "last"
        return tiling.plan(
            self._batch, self._channels, self._resize.axes(self._device.type),
            taps=TAPS[self._resize.mode], transposed=self._transposed, layout=layout,
            dtype=self._dtype, device=self._device,
        )  # fmt: skip

    def _launch(self, x: Tensor) -> Tensor:
        grid, arguments = self._tiles
        source = x if self._is_dense else dense(x, last=self._source_last)
        if self._source_last and source.data_ptr() % tiling.VECTOR_BYTES:
            source = source.clone()
        result = x.new_empty_strided(self._result_shape, self._result_strides)
        with devices.current(self._device):
            if self._compiled is not None:  # Triton's own lookup takes longer than the launch
                self._compiled(source, result, *arguments)
            else:
                from labkit.ops.interpolate.resize_kernel import _resize_kernel

                kernel = _resize_kernel[grid](
                    source, result, *arguments, num_warps=tiling.WARPS, enable_fp_fusion=True
                )
                self._compiled = kernel[grid] if self._on_gpu else None
        return result


cached_plan = functools.lru_cache(maxsize=MOST_PLANS)(Plan)


def plan_for(x: Tensor, sides: Sequence[int], scales: Sequence[float] | None, *rest: Any) -> Plan:
    options = (tuple(sides), tuple(scales) if scales else None, *rest)
    return cached_plan(x.shape, x.stride(), x.dtype, x.device, *options)
