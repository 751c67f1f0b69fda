"""A network and a size, as the tuning database knows them. Users' files hold these keys."""

import json
from typing import NamedTuple

import torch

from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.op import Shape
from labkit.vae.graph.ops.attention import Attend
from labkit.vae.graph.ops.conv import Conv


class Subject(NamedTuple):
    device: torch.device
    key: str


def tuning_key(graph: Graph, precision: str, size: torch.Size, budget_bytes: int | None) -> str:
    """For a packed graph. A chunk's length suits clips of any length, and any number of them."""
    layers: list[object]
    if graph.has_statistics:
        side = graph.scales[INPUT]
        shapes = graph.shapes(Shape(1, side, side, graph.channels, torch.float32))
        values = [node.outputs[0] for node in graph.nodes if isinstance(node.op, Conv | Attend)]
        layers = [(graph.scales[value], shapes[value].channels) for value in (INPUT, *values)]
    else:
        layers = [len(node.op.weight) for node in graph.nodes if isinstance(node.op, Conv)]
    sides = list(size if len(size) == 4 else size[-2:])
    key = {"decode": layers, "precision": precision, "shape": sides, "budget_bytes": budget_bytes}
    return json.dumps(key, separators=(",", ":"))
