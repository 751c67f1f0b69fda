"""Record data/traces: every tensor that loading a model and one forward pass allocate.

Needs `pip install timm spandrel`. Sizes and order depend on neither the weights nor the device.
"""

import itertools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from spandrel.architectures.ESRGAN import ESRGAN
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from labkit.vae.files.models import seeded_vae


class Recorder(TorchDispatchMode):
    """Sees the tensors that ops return, and not the workspaces that libraries use inside an op."""

    def __init__(self) -> None:
        super().__init__()
        self.clock = itertools.count()
        self.rows: list[list[int]] = []  # lower, upper, size
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, op: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        self.note(result)
        return result

    def note(self, tensors: object) -> None:
        for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage not in self._seen:
                self._seen.add(storage)
                self.rows.append(row := [next(self.clock), 0, storage.nbytes()])
                weakref.finalize(storage, lambda row=row: row.__setitem__(1, next(self.clock)))


def sd_decoder() -> torch.nn.Module:
    vae = seeded_vae()
    return torch.nn.Sequential(vae.post_quant_conv, vae.decoder)


MODELS = {
    "mobilenetv2": (lambda: timm.create_model("mobilenetv2_100"), (1, 3, 224, 224)),
    "resnet50v2": (lambda: timm.create_model("resnetv2_50"), (1, 3, 224, 224)),
    "esrgan": (ESRGAN, (1, 3, 128, 128)),
    "sd-decoder": (sd_decoder, (1, 4, 64, 64)),
}

for name, (build, shape) in MODELS.items():
    model, recorder = build().eval(), Recorder()
    recorder.note(list(model.state_dict().values()))
    with torch.no_grad(), recorder:
        output = model(torch.randn(shape))
    end = next(recorder.clock)
    lines = [f"{i},{a},{b or end},{size}\n" for i, (a, b, size) in enumerate(recorder.rows)]
    Path(sys.argv[1], f"{name}.csv").write_text("id,lower,upper,size\n" + "".join(lines))
    print(name, len(lines), "allocations")
