"""The clock that a span really ran at: cycles counted on the device, over nanoseconds.

NVML averages over up to a second, and reads the full boost clock around kernels that ran below it.
"""

import math
import statistics

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from labkit import devices


class Stamps:
    def __init__(self, device: torch.device) -> None:
        # Each multiprocessor counts its own cycles, and a launch cannot choose where it lands. So
        # stamp on as many as there are, and pair the stamps that share one.
        self._programs = devices.multiprocessors(device)
        self._stamps = torch.zeros((2, self._programs, 3), dtype=torch.int64, device=device)
        self._halves = self._stamps.unbind()
        self.take(0)  # compile now, outside any sample

    def take(self, which: int) -> None:
        """Queue the opening (0) or the closing (1) stamp."""
        _stamp_kernel[(self._programs,)](self._halves[which], num_warps=1, enable_fp_fusion=True)

    def mhz(self) -> float:
        before, after = ({sm: rest for sm, *rest in half} for half in self._stamps.tolist())
        rates = [
            1e3 * (cycles - before[sm][1]) / (ns - before[sm][0])
            for sm, (ns, cycles) in after.items()
            if sm in before and ns > before[sm][0]
        ]
        return statistics.median(rates) if rates else math.nan


@triton.jit(do_not_specialize_on_alignment=["out_ptr"])
def _stamp_kernel(out_ptr: tl.tensor) -> None:
    ns = cuda.globaltimer()
    cycles = tl.inline_asm_elementwise("mov.u64 $0, %clock64;", "=l", [], tl.int64, False, 1)
    out = out_ptr + 3 * tl.program_id(0)
    tl.store(out, cuda.smid())
    tl.store(out + 1, ns)
    tl.store(out + 2, cycles)
