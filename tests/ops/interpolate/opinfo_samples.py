"""Run as a script: PyTorch's OpInfo samples, forward and backward. Prints how many passed."""

import collections
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

import labkit
from labkit import devices
from labkit.ops.interpolate import fallback
from labkit.ops.interpolate.axes import TAPS

sys.path.insert(0, str(Path(__file__).parents[2]))
import interpreter


def check(sample, name):
    x = sample.input.detach().requires_grad_()
    if sample.kwargs.get("antialias"):
        both = (fn(x, *sample.args, **sample.kwargs) for fn in (labkit.interpolate, F.interpolate))
        assert torch.equal(*both)
        return
    wide = x.detach().float().requires_grad_()  # PyTorch's backward sums in the tensor's dtype
    ours, theirs = (
        fn(each, *sample.args, **sample.kwargs)
        for fn, each in [(labkit.interpolate, x), (F.interpolate, wide)]
    )
    grad = torch.randn_like(ours)
    # Samples reach ±9, and on a CPU PyTorch's forward also rounds its weights to the dtype.
    atol = {torch.float32: 2e-5, torch.float16: 2e-2, torch.bfloat16: 0.16}[x.dtype]
    atol = 2e-5 if name == "kernel" else atol
    rtol = max(2e-6, torch.finfo(x.dtype).eps)
    torch.testing.assert_close(ours.float(), theirs, rtol=rtol, atol=atol)
    back, expected = (
        torch.autograd.grad(ours, x, grad)[0],
        torch.autograd.grad(theirs, wide, grad)[0],
    )
    torch.testing.assert_close(back.float(), expected, rtol=rtol, atol=2e-5)


def samples(device, dtypes):
    for op in op_db:
        if op.name == "nn.functional.interpolate" and op.variant_test_name in TAPS:
            for dtype in dtypes:
                yield from op.sample_inputs(device, dtype)


def main():
    counts = collections.Counter()
    dtypes = list(devices.DTYPES.values())
    for sample in samples("cpu", dtypes):
        check(sample, "plain")
        counts["plain"] += 1
    fallback.forward_is_short = lambda *arguments: False  # or no sample would reach the kernel
    if not torch.cuda.is_available():
        interpreter.quicken()
        devices.runs_triton, dtypes = lambda device: True, dtypes[:1]
    for sample in samples(devices.resolve(None), dtypes):
        check(sample, "kernel")
        counts["kernel"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
