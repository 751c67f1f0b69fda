"""A convolution to be solved: all that decides which solvers can do it, and how fast."""

import json
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices

Pair = tuple[int, int]  # down, across

# What follows the convolution, and a solver may do on the way: gathering a norm's statistics, or
# adding a bias and a residual and then gathering them.
EPILOGUES = ("none", "norm", "residual")
# Those of a network with RMS norms, as in `rms_norm.finish`: without a residual, and with one.
FINISHES = ("rms", "residual rms")
# What is known of the input: nothing; that it has passed a norm and SiLU; or that it has yet to
# pass a GroupNorm and SiLU, which a solver may apply on the way.
PROLOGUES = ("none", "normed", "norm")
_LATER_FIELDS = {
    "shortcut": 0, "taps": 1, "half_sums": False, "prologue": "none", "padding_mode": "zeros",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Tensors are indexed [batch, height, width, channels], and weights [out, in, down, across].

    A causal one's batch is frames, and its weights are [out, in, taps, down, across].
    """

    device: torch.device
    dtype: torch.dtype
    batch: int = 1
    height: int
    width: int
    inputs: int
    outputs: int
    filter: Pair = (3, 3)
    padding: Pair = (1, 1)
    padding_mode: str = "zeros"  # or "replicate" or "reflect", which only `run_all` takes
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: int = 1
    # Nearest 2× comes first. It goes with a plain 3×3 filter, and a padding of 1 or 0 input pixels.
    upsample: bool = False
    channels_first: bool = False  # in memory, for the input and the output alike
    into: bool = False  # whether the caller provides the output
    prologue: str = "none"
    epilogue: str = "none"
    shortcut: int = 0  # the residual's channels, if it has yet to pass a 1×1 convolution
    taps: int = 1  # the frames that an output reads: 3 if causal, which is plain and finishes
    half_sums: bool = False  # whether fp16 products may be summed in fp16
    # Whether PyTorch's switches let fp32 operands be rounded, as to tf32, when this was made.
    conv_rounds: bool = field(init=False)
    matmul_rounds: bool = field(init=False)

    def __post_init__(self) -> None:
        conv_rounds = self.dtype == torch.float32 and devices.rounds_fp32(self.device, "conv")
        object.__setattr__(self, "conv_rounds", conv_rounds)
        object.__setattr__(self, "matmul_rounds", devices.rounds_fp32(self.device, "matmul"))

    def __str__(self) -> str:
        shape = f"{self.width}×{self.height}, {self.inputs}→{self.outputs}"
        remarks = {
            f"{self.filter[1]}×{self.filter[0]} filter": self.filter != (3, 3),
            f"stride {self.stride[0]}": self.stride[0] > 1,
            "causal": self.taps > 1,
            "upsampling": self.upsample,
            f"{self.padding_mode} padding": self.padding_mode != "zeros",
            "rows unpadded": self.padding == (0, 1),
            f"{self.batch} frames" if self.taps > 1 else f"batch {self.batch}": self.batch > 1,
            "after norm": self.prologue == "norm",
            f"then {self.epilogue}": self.epilogue != "none",
            f"shortcut from {self.shortcut}": self.shortcut,
        }
        return ", ".join([shape, *(remark for remark, holds in remarks.items() if holds)])

    @cached_property
    def key(self) -> str:
        """Its name in the database, which is kept by device."""
        values = {part.name: getattr(self, part.name) for part in fields(self)[1:]}
        for name, usual in _LATER_FIELDS.items():
            if values[name] == usual:  # stored keys do not have it
                del values[name]
        return json.dumps(values, default=str, separators=(",", ":"))

    @cached_property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def finishes(self) -> bool:
        return self.epilogue in FINISHES

    @cached_property
    def is_plain(self) -> bool:
        """As nearly all of a VAE's convolutions are."""
        return (
            self.groups == 1 and self.stride == self.dilation == (1, 1) and not self.channels_first
        )

    @cached_property
    def padded(self) -> "Problem":
        """What a solver takes after the input and its past have been copied with their padding."""
        if self.padding_mode == "zeros":
            return self
        height, width = self.height + 2 * self.padding[0], self.width + 2 * self.padding[1]
        return replace(self, height=height, width=width, padding=(0, 0), padding_mode="zeros")

    @cached_property
    def padded_bytes(self) -> int:
        """Of those copies."""
        if self.padded is self:
            return 0
        frame_bytes = self.padded.in_elements // self.batch * self.dtype.itemsize
        return (self.batch + self.taps - 1) * frame_bytes

    @cached_property
    def scale(self) -> int:
        return 2 if self.upsample else 1

    @cached_property
    def reach(self) -> Pair:
        """The input rows and columns that one output spans."""
        down, across = (d * (f - 1) + 1 for d, f in zip(self.dilation, self.filter, strict=True))
        return down, across

    @cached_property
    def out_height(self) -> int:
        return self._out_size(self.height, 0)

    @cached_property
    def out_width(self) -> int:
        return self._out_size(self.width, 1)

    def _out_size(self, size: int, axis: int) -> int:
        padded = size + 2 * self.padding[axis]
        return ((padded - self.reach[axis]) // self.stride[axis] + 1) * self.scale

    def upsampled(self, x: Tensor) -> Tensor:
        """What the filter passes over before it is padded, with channels-first indices.

        Of an input pixel at an unpadded border, only the inner half is read.
        """
        if not self.upsample:
            return x
        x = F.interpolate(x, scale_factor=2)
        top, left = (1 - padding for padding in self.padding)
        return x[:, :, top : x.shape[2] - top, left : x.shape[3] - left]

    def passed_over(self, x: Tensor) -> Tensor:
        """The same, with its padding."""
        (down, across), mode = self.padding, self.padding_mode.replace("zeros", "constant")
        return F.pad(self.upsampled(x), (across, across, down, down), mode)

    @cached_property
    def in_elements(self) -> int:
        return self.batch * self.height * self.width * self.inputs

    @cached_property
    def out_elements(self) -> int:
        return self.batch * self.out_height * self.out_width * self.outputs

    @cached_property
    def depth(self) -> int:
        """The products in one output."""
        return self.taps * self.filter[0] * self.filter[1] * self.inputs // self.groups

    @cached_property
    def may_use_matmul(self) -> bool:
        """Not where a matmul would round what the vendor's convolution keeps."""
        return self.dtype != torch.float32 or self.conv_rounds or not self.matmul_rounds

    def output(self, given: Tensor | None = None) -> Tensor:
        if given is not None:
            return given
        return self.empty(self.batch, self.out_height, self.out_width, self.outputs)

    def empty(self, batch: int, height: int, width: int, channels: int) -> Tensor:
        """In the problem's layout."""
        flat = torch.empty(batch * height * width * channels, dtype=self.dtype, device=self.device)
        if self.channels_first:
            return flat.view(batch, channels, height, width).permute(0, 2, 3, 1)
        return flat.view(batch, height, width, channels)
