"""How long a sweep takes, roughly. That only ranks schedules, which all give the same pixels."""

from typing import NamedTuple

import torch

from labkit import devices
from labkit.vae.plan.program import Step


class Rates(NamedTuple):
    flops_per_s: float
    bytes_per_s: float
    gap_s: float  # that the device loses to each op of a strip, as its kernels start and drain
    launch_s: float  # that the host takes for that op, while the device works on earlier ones
    pinned_bytes_per_s: float = 4.8e10  # across PCIe 5.0, each way
    pageable_bytes_per_s: float = 8e9

    def work_s(self, step: Step) -> tuple[float, float]:
        """The seconds that an op takes on the image, and those that each strip adds."""
        assert step.site is not None
        op, site = step.op, step.site
        moved_bytes = sum(shape.size_bytes for shape in (*site.inputs, *site.outputs))
        reread_bytes = sum(site.inputs[index].size_bytes for index in op.whole_inputs)
        reread_bytes += sum(each.nbytes for each in vars(op).values() if torch.is_tensor(each))
        once_s = max(op.flops(site) / self.flops_per_s, moved_bytes / self.bytes_per_s)
        return once_s, reread_bytes / self.bytes_per_s


def rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """A GPU's are fitted to runs on an H200, and scaled by its multiprocessors."""
    if device.type != "cuda":
        per_thread = 4e10 if devices.cpu_has_arithmetic(dtype) else 2e9
        return Rates(per_thread * torch.get_num_threads(), 5e9, 1e-4, 0)
    count = devices.multiprocessors(device)
    return Rates(count * 1e13 / dtype.itemsize, count * 1.8e10, 6e-6, 1.5e-4)
