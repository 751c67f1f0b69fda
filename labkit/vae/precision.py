"""The precisions by name, and what each comes to on a device."""

import contextlib
from typing import NamedTuple

import torch

from labkit import devices

NAMES = ("auto", "fp32", "tf32", "bf16", "fp16", "mixed", "fp16-accumulate")

_BY_DTYPE = {dtype: name for name, dtype in devices.DTYPES.items()}


class Precision(NamedTuple):
    name: str  # what it came to
    dtype: torch.dtype
    latent_dtype: torch.dtype  # of the ops at the latent's resolution, and at the two ends
    fp32: str | None = None  # "ieee" or "tf32"; None leaves it to PyTorch's switches
    half_sums: bool = False
    # Winograd in fp16 about doubles the error of fp16, and adds next to nothing to that of bf16.
    allows_winograd: bool = True
    # Whether it stands in for fp32 with tf32 convolutions, whose operands have fp16's digits.
    stands_in: bool = False

    def switches(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        if self.stands_in and torch.backends.cuda.matmul.allow_fp16_accumulation:
            return devices.fp32_sums()  # that switch was not set with an fp32 VAE in mind
        return contextlib.nullcontext() if self.fp32 is None else devices.fp32_as(device, self.fp32)


HOSTS_FP32 = Precision("fp32", torch.float32, torch.float32)  # which follows PyTorch's switches


def resolve(name: str, device: torch.device, host_dtype: torch.dtype) -> Precision:
    """What a device does not have, or gains nothing by, becomes the next wider precision."""
    wide, half = torch.float32, torch.float16
    match name:
        case "auto" if host_dtype == wide and convolves_in_tf32(device):
            return resolve("mixed", device, host_dtype)._replace(stands_in=True)
        case "tf32" if devices.has_tf32(device):
            return Precision(name, wide, wide, "tf32")
        case "fp32" | "tf32":
            return Precision("fp32", wide, wide, "ieee")
        case "mixed":
            return Precision(name, half, wide, allows_winograd=False)
        case "fp16-accumulate" if devices.gains_by_half_sums(device):
            return Precision(name, half, half, half_sums=True)
        case "fp16-accumulate":
            return Precision("fp16", half, half)
    dtype = devices.DTYPES.get(name, host_dtype)
    return Precision(_BY_DTYPE[dtype], dtype, dtype)


def convolves_in_tf32(device: torch.device) -> bool:
    """Whether this is a GPU on which PyTorch's switches now have fp32 convolutions do that."""
    return (
        device.type == "cuda" and devices.rounds_fp32(device, "conv") and devices.has_tf32(device)
    )
