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
    # The first upsamplings that `pack.unfolded` keeps apart. These are the fewest with which the
    # published SDXL VAE stays within its error bound on flat latents.
    unfolded: int = 0
    # The VAE's own precision, if this one has at least its digits and runs in its place.
    stands_for: "Precision | None" = None

    def switches(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        if self.stands_for and torch.backends.cuda.matmul.allow_fp16_accumulation:
            return devices.fp32_sums()  # that switch was not set with such a VAE in mind
        return contextlib.nullcontext() if self.fp32 is None else devices.fp32_as(device, self.fp32)


HOSTS_FP32 = Precision("fp32", torch.float32, torch.float32)  # which follows PyTorch's switches


def resolve(
    name: str, device: torch.device, host_dtype: torch.dtype, *, has_statistics: bool = False
) -> Precision:
    """What a device does not have, or gains nothing by, becomes the next wider precision.

    A network that `has_statistics` magnifies the rounding of flat areas, which bf16 is too coarse
    for wherever Winograd's tiles or a folded upsampling are used.
    """
    wide, half, bf16 = torch.float32, torch.float16, torch.bfloat16
    match name:
        case "auto" if host_dtype == wide and convolves_in_tf32(device):
            own = HOSTS_FP32._replace(unfolded=2)
            return resolve("mixed", device, host_dtype)._replace(stands_for=own)
        case "auto" if host_dtype == bf16 and has_statistics:
            own = Precision("bf16", bf16, bf16, allows_winograd=False, unfolded=2)
            in_fp16 = resolve("fp16", device, host_dtype)._replace(stands_for=own)
            return in_fp16 if has_fast_fp16(device) else own
        case "tf32" if devices.has_tf32(device):
            return Precision(name, wide, wide, "tf32", unfolded=2)
        case "fp32" | "tf32":
            return Precision("fp32", wide, wide, "ieee")
        case "mixed":
            return Precision(name, half, wide, allows_winograd=False, unfolded=2)
        case "fp16-accumulate" if devices.gains_by_half_sums(device):
            return Precision(name, half, half, half_sums=True, unfolded=1)
        case "fp16-accumulate":
            return resolve("fp16", device, host_dtype)
    dtype = devices.DTYPES.get(name, host_dtype)
    return Precision(_BY_DTYPE[dtype], dtype, dtype, unfolded=int(dtype == half))


def has_fast_fp16(device: torch.device) -> bool:
    """Whether it is as fast as bf16. Few CPUs have fp16 arithmetic."""
    return device.type == "cuda"


def convolves_in_tf32(device: torch.device) -> bool:
    """Whether this is a GPU on which PyTorch's switches now have fp32 convolutions do that."""
    return (
        device.type == "cuda" and devices.rounds_fp32(device, "conv") and devices.has_tf32(device)
    )
