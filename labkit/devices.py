"""What this device is, and what it can do."""

import contextlib
import contextvars
import functools
import math
import os
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from labkit import fork
from labkit.errors import InputError, one_line, require_choice
from labkit.notices import LabkitWarning

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

DeviceLike = torch.device | str | int | None

_ACHIEVED_BANDWIDTH = 0.85  # of the nominal
_H100_FLOPS_PER_BYTE = 230.0  # few cards have more, so it is a careful guess for an unknown one

_TRITON_IS_ON = contextvars.ContextVar("triton", default=True)
# PyTorch's switches belong to the process. The second lock is held only around a launch.
_SWITCHING, _SUMMING = fork.lock(), fork.lock()


def resolve(device: DeviceLike) -> torch.device:
    """The device that labkit times on: the one named, else the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"{device!r} is not a device; try 'cpu' or 'cuda'") from None
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda":
        raise InputError(f"labkit times on 'cpu' and 'cuda' (which includes ROCm), not '{found}'")
    count = torch.cuda.device_count()
    if (found.index or 0) >= count:
        raise InputError(f"there is no device '{found}': PyTorch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current: Triton, events and graphs all act on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def synchronize_gpus() -> None:
    """Every GPU that this process has used."""
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            torch.cuda.synchronize(index)


def fault(device: torch.device) -> str:
    """Why the device no longer works in this process, as after a kernel's illegal access."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return ""


def has_native_allocator(device: torch.device) -> bool:
    """PyTorch's own GPU allocator, and not cudaMallocAsync."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def is_rocm() -> bool:
    return torch.version.hip is not None


def runs_triton(device: torch.device) -> bool:
    if device.type != "cuda":  # before the environment, which takes microseconds to read
        return False
    return _TRITON_IS_ON.get() and allowed_kernels() != "torch" and has_triton(device)


def allowed_kernels() -> str:
    """`LABKIT_KERNELS`, which lets any card take the paths of a plainer one."""
    if not (allowed := os.environ.get("LABKIT_KERNELS", "").strip().lower()):
        return "auto"
    require_choice("LABKIT_KERNELS", allowed, ("auto", "portable", "torch"))
    return allowed


def kernels(device: torch.device, dtype: torch.dtype) -> str:
    """Those that a decode runs: "hopper", "portable" or "torch"."""
    if allowed_kernels() == "torch" or not runs_triton(device):
        return "torch"
    return "hopper" if dtype.itemsize == 2 and runs_tma(device) else "portable"


def runs_ptx(device: torch.device) -> bool:
    """Whether a kernel may hold NVIDIA's assembly, which Triton's interpreter cannot run."""
    return device.type == "cuda" and not is_rocm()


def runs_tma(device: torch.device) -> bool:
    """Whether the kernels for Hopper run: there, and under Triton's interpreter."""
    if not runs_triton(device) or is_rocm() or allowed_kernels() == "portable":
        return False
    return device.type != "cuda" or is_hopper(device)


def is_before_ampere(device: torch.device) -> bool:
    """Such as the GeForce 10 and 20 series, which have no Triton, tf32 or bf16 arithmetic."""
    return runs_ptx(device) and torch.cuda.get_device_capability(device) < (8, 0)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """For Triton's interpreter, a few."""
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def flops_per_byte(device: torch.device) -> float:
    """About how many half-precision FLOPs of a matmul take as long as moving one byte."""
    card: Any = torch.cuda.get_device_properties(device) if runs_ptx(device) else None
    if not (card and getattr(card, "memory_clock_rate", 0) and card.memory_bus_width):
        return _H100_FLOPS_PER_BYTE
    # For each multiprocessor and clock tick. The largest chips get about 60% of their nominal rate,
    # since power limits their clock. GeForce cards sum in fp32 at half the rate of their siblings.
    usual = 512 if "GeForce" in card.name else 800
    flops = {(8, 0): 1600, (9, 0): 2500, (10, 0): 5000, (10, 3): 5000}.get(
        (card.major, card.minor), usual
    )
    bytes_per_tick = 2 * card.memory_bus_width / 8 * _ACHIEVED_BANDWIDTH
    return (flops * card.multi_processor_count * card.clock_rate) / (
        bytes_per_tick * card.memory_clock_rate
    )


@contextlib.contextmanager
def without_triton() -> Iterator[None]:
    """Every op takes its plain PyTorch path, to measure what the kernels gain."""
    token = _TRITON_IS_ON.set(False)
    try:
        yield
    finally:
        _TRITON_IS_ON.reset(token)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """If the card could run it but it does not work, this says so, once."""
    if device.type != "cuda" or is_before_ampere(device):
        return False
    if fault := triton_fault():
        advice = "Install triton, or on Windows triton-windows, for this version of PyTorch."
        text = f"labkit is about half as fast without Triton ({fault}). {advice}"
        warnings.warn(text, LabkitWarning, stacklevel=1)
    return not fault


def triton_fault() -> str:
    """Why Triton cannot use the current GPU, if it cannot."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C stub, if it can
    except Exception as error:  # Windows has no Triton, and slim containers no C compiler
        return one_line(error)
    return ""


def rounds_fp32(device: torch.device, op: str) -> bool:
    """Whether PyTorch's switches let this device's "conv" or "matmul" round fp32 operands."""
    precision = _fp32_switch(device, op).fp32_precision
    if device.type == "cuda":
        return precision == "tf32"
    # Many programs ask for tf32 with a GPU in mind, and most CPUs then do nothing different.
    if precision == "tf32":
        return has_tf32(device)
    return precision == "bf16" and _onednn_takes(torch.bfloat16)


@contextlib.contextmanager
def fp32_as(device: torch.device, precision: str) -> Iterator[None]:
    """Set this device's switches to "ieee" or "tf32", and back."""
    with _SWITCHING, contextlib.ExitStack() as restore:
        for op in ("conv", "matmul"):
            if rounds_fp32(device, op) != (precision == "tf32" and has_tf32(device)):
                switch = _fp32_switch(device, op)
                restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = precision
        yield


def _fp32_switch(device: torch.device, op: str) -> Any:
    backends: Any = torch.backends
    if device.type == "cuda":
        return backends.cudnn.conv if op == "conv" else backends.cuda.matmul
    return getattr(backends.mkldnn, op)


def has_tf32(device: torch.device) -> bool:
    if device.type != "cuda":
        return torch.cpu._is_amx_fp16_supported()
    return not (is_rocm() or is_before_ampere(device))


@contextlib.contextmanager
def fp32_sums() -> Iterator[None]:
    """Have cuBLAS sum fp16 products in fp32, even if a host has allowed it to sum in fp16."""
    matmul = torch.backends.cuda.matmul
    with _SUMMING, contextlib.ExitStack() as restore:
        if matmul.allow_fp16_accumulation:
            restore.callback(setattr, matmul, "allow_fp16_accumulation", True)
            matmul.allow_fp16_accumulation = False
        yield


def gains_by_half_sums(device: torch.device) -> bool:
    """GeForce cards multiply fp16 at half rate if they sum in fp32. Others lose nothing by it."""
    return runs_triton(device) and "GeForce" in name(device)


@functools.cache
def cpu_has_arithmetic(dtype: torch.dtype) -> bool:
    """Without it, PyTorch convolves half precision many times slower than fp32."""
    return dtype.itemsize > 2 or _onednn_takes(dtype)


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    kind = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")()


@functools.cache
def shared_bytes(device: torch.device) -> float:
    """The shared memory that one Triton program may have. Its interpreter sets no limit."""
    if device.type != "cuda":
        return math.inf
    card = torch.cuda.get_device_properties(device)
    return getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block


def fast_dtype(device: torch.device) -> str:
    """The precision that people decode in on this device."""
    if device.type != "cuda":
        return "fp32"
    with current(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


@functools.cache
def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
