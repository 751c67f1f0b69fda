"""Ops that move numbers along time, or between channels and time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.ops import causal
from labkit.ops.moves import copy_pixels
from labkit.vae.graph.op import Call, Op, Shape, Site, Window, Windows


class Ends(NamedTuple):
    """How a filter over time meets a clip's ends."""

    repeats: bool = False  # the first frame and the last, in place of zeros
    ahead: int = 0  # the frames that it reads after its own. If none, it is causal


ZEROS_BEFORE = Ends()


@dataclass(eq=False)
class Delay(Op):
    """Holds its input back, for a sum with one that has looked so many frames ahead."""

    frames: int

    @property
    def windows(self) -> Windows:
        return Windows(time=Window(1 + self.frames, after=self.frames))

    def still(self) -> None:
        return None

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        assert call.past is not None
        out[: self.frames] = call.past[: len(x)]
        out[self.frames :] = x[: -self.frames]
        causal.carry(call.past, x)
        return [out]


@dataclass(eq=False)
class DepthToTime(Op):
    """Each frame's channels become so many frames. A clip's first gives only the last of them."""

    factor: int

    @property
    def windows(self) -> Windows:
        return Windows(time=Window(scale=self.factor))

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels // self.factor),)

    def still(self) -> None:
        return None  # and so does the convolution that widens its input

    def run(self, call: Call) -> list[Tensor]:
        frames, out = call.inputs[0].unflatten(3, (self.factor, -1)).movedim(3, 1), call.out()
        frames = frames[:, -1:] if call.site.mode.is_first else frames
        copy_pixels(out.view(frames.shape), frames)
        return [out]


@dataclass(eq=False)
class StackFrames(Op):
    """Each window of frames becomes the channels of one frame, the oldest first."""

    size: int
    stride: int
    ends: Ends

    @property
    def windows(self) -> Windows:
        return Windows(time=Window(self.size, self.stride, after=self.ends.ahead))

    @property
    def repeats_frames(self) -> bool:
        return self.ends.repeats

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels * self.size),)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        assert call.past is not None
        parts = out.chunk(self.size, 3)
        if call.site.mode.is_first:
            out.unflatten(3, (self.size, -1))[..., :-1, :] = call.past[-1:, :, :, None]
            parts[-1].copy_(x)
        else:
            for first, part in enumerate(parts, -len(call.past)):
                earlier = call.past[first :: self.stride][: len(part)] if first < 0 else x[:0]
                later = x[first + len(earlier) * self.stride :: self.stride]
                copy_pixels(part[: len(earlier)], earlier)
                copy_pixels(part[len(earlier) :], later[: len(part) - len(earlier)])
        causal.carry(call.past, x)
        return [out]


@dataclass(eq=False)
class SumTaps(Op):
    """The sum in time of a convolution over frames, in fp32.

    Its input has each frame's products with the filter's first frame, then with its second, and
    so on. So its past is those products, and not the convolution's wide input.
    """

    bias: Tensor
    taps: int
    ends: Ends

    @property
    def windows(self) -> Windows:
        return Windows(time=Window(self.taps, after=self.ends.ahead))

    @property
    def repeats_frames(self) -> bool:
        return self.ends.repeats

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=len(self.bias), dtype=torch.float32),)

    def scratch_bytes(self, site: Site) -> float:
        return site.outputs[0].size_bytes if site.mode.device.type == "cpu" else 0  # a term in fp32

    def run(self, call: Call) -> list[Tensor]:
        x, channels, last = call.inputs[0], len(self.bias), self.taps - 1
        parts = x.split(channels, 3)
        total = torch.add(parts[last], self.bias, out=call.out())
        if call.past is not None:
            for tap, earlier in enumerate(call.past.split(channels, 3)[:last]):
                total[: last - tap] += earlier[tap : tap + len(x)]
                total[last - tap :] += parts[tap][: tap - last]
            causal.carry(call.past, x)
        return [total]
