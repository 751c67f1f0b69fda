"""An op that the engine has never heard of, as docs/reference/development.md adds one."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from labkit.vae.direction import DECODE
from labkit.vae.families.lookup import Lowered
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Op, Window, Windows
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add
from labkit.vae.graph.ops.resample import Nearest
from labkit.vae.runner import Runner


@dataclass(eq=False)
class Blur(Op):
    """The mean of 5×5 pixels."""

    @property
    def windows(self):
        side = Window(5, before=2, after=2)
        return Windows(height=side, width=side)

    def scratch_bytes(self, site):
        return 2 * site.inputs[0].size_bytes

    def run(self, call):
        padding = 0 if call.site.mode.is_strip else 2, 2
        y = F.avg_pool2d(call.inputs[0].movedim(3, 1), 5, 1, padding)
        return [call.out().copy_(y.movedim(1, 3))]


@pytest.mark.parametrize("frames", [1, 4])
def test_it_runs_whole_in_strips_and_in_tiles(frames):
    weight, bias, builder = torch.randn(32, 2, 3, 3, 3) / 7, torch.randn(32), Builder()
    y = builder.chain(INPUT, Conv(weight, bias, padding=1), Nearest())
    builder.add(Add(), builder.chain(y, Blur(), Blur()), y)
    graph = Graph(builder.nodes, 2, has_time=True)
    lowered = Lowered(graph, *graph.flattened(), torch.device("cpu"), torch.float32, True)

    x = torch.randn(1, 2, frames, 40, 50)
    y = F.interpolate(F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), weight, bias), scale_factor=(1, 2, 2))
    blur = functools.partial(F.avg_pool2d, kernel_size=5, stride=1, padding=2)
    expected = y + blur(blur(y[0]))

    runner = Runner(DECODE)
    for budget in (None, "2.5MiB"):
        runner.configure("auto", budget, graphs=False)
        assert (runner.run(lambda: lowered, x) - expected).abs().max() < 1e-5
        assert bool(runner.stats()["plan"]["tile"]) == bool(budget)
