"""What the device can do: which kernels will run on it, and how its clock is read."""

import contextlib
import math
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

from labkit import devices, units
from labkit.cli.handlers.doctor.finding import Finding
from labkit.cli.handlers.doctor.software import installed_version
from labkit.errors import one_line
from labkit.results.formatting import plural
from labkit.timing.gpu.card import open_card

_GET_PYTORCH = "https://pytorch.org/get-started/locally/"


def findings(name: str | None) -> list[Finding]:
    allowed = devices.allowed_kernels()
    # PyTorch says only in a warning why it cannot use a GPU, such as a driver that is too old.
    with warnings.catch_warnings(record=True, action="always") as reasons:
        device = devices.resolve(name)
    if device.type == "cpu":
        return _of_cpu(" ".join(str(reason.message) for reason in reasons))
    with devices.current(device):
        triton = _triton(device)
        works = triton.status == "ok"
        toolchain = [triton] if devices.is_before_ampere(device) else [triton, _compiler(works)]
        if triton.status == "broken":  # the timer and the engine would still choose its kernels
            return [_gpu(device), *toolchain]
        return [_gpu(device), *toolchain, _kernels(device, allowed, works), _clock(device, works)]


def _of_cpu(why_no_gpu: str) -> list[Finding]:
    cpu = torch.device("cpu")
    threads = plural(torch.get_num_threads(), "thread")
    found = f"{devices.name(cpu)}, {threads}, {torch.backends.cpu.get_cpu_capability()}."
    vae = "labkit runs on PyTorch's own kernels. It gains far less on a CPU than on a GPU."
    if not devices.cpu_has_arithmetic(torch.bfloat16):
        vae += " Use fp32: this CPU has no bf16 arithmetic."
    version = installed_version("triton") or installed_version("triton-windows")
    triton = f"Triton {version} is installed." if version else "Triton is not installed."
    clock = "Times are wall times. A calibration loop detects changes in the CPU's speed."
    return [
        _cpu(found, why_no_gpu),
        Finding("Triton", "ok", f"{triton} A CPU needs neither Triton nor its C compiler."),
        Finding("VAE speed", "limited", vae),
        Finding("Clock", "ok", clock),
    ]


def _cpu(found: str, why_no_gpu: str) -> Finding:
    if torch.cuda.is_available():  # the user asked for the CPU
        return Finding("Device", "ok", found)
    if torch.backends.mps.is_available() or torch.xpu.is_available():
        text = "labkit does not use Apple or Intel GPUs: a VAE on one runs its own decode."
        return Finding("Device", "limited", f"{found} {text}")
    has_gpu_build = bool(torch.version.cuda or torch.version.hip)
    if not (why_no_gpu or _has_nvidia_card()):
        text = "PyTorch finds no GPU." if has_gpu_build else "This PyTorch is built for CPUs only."
        return Finding("Device", "ok", f"{found} {text}")
    if has_gpu_build:
        found += f" PyTorch cannot use this machine's GPU. {why_no_gpu}".rstrip()
        return Finding("Device", "limited", found, "Check the driver, and CUDA_VISIBLE_DEVICES.")
    found += " There is an NVIDIA GPU, but this PyTorch is built for CPUs only."
    return Finding("Device", "limited", found, f"Install a CUDA build: {_GET_PYTORCH}")


def _has_nvidia_card() -> bool:
    with contextlib.suppress(Exception):  # neither the library nor a driver need be there
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0
    return False


def _gpu(device: torch.device) -> Finding:
    memory = units.size(torch.cuda.get_device_properties(device).total_memory)
    runtime = f"ROCm {torch.version.hip}" if devices.is_rocm() else f"CUDA {torch.version.cuda}"
    driver = open_card(device).driver()
    found = f"{devices.name(device)}, {memory}, {runtime}{f', driver {driver}' if driver else ''}."
    if devices.is_rocm():
        found += " labkit's kernels compile for AMD cards, but have not been tested on one."
    return Finding("Device", "ok", found)


def _triton(device: torch.device) -> Finding:
    if devices.is_before_ampere(device):
        return Finding("Triton", "limited", "Triton needs a GeForce 30 series, an A100 or newer.")
    if not (fault := devices.triton_fault()):
        if fault := _launch_fault(device):
            text = f"Triton starts, but cannot run a kernel: {fault}"
            advice = f"Reinstall the Triton that matches PyTorch {torch.__version__}."
            return Finding("Triton", "broken", text, advice)
        version = sys.modules["triton"].__version__
        return Finding("Triton", "ok", f"Triton {version} works.")
    if sys.modules.get("triton") is not None:
        return Finding("Triton", "limited", f"Triton is installed, but fails with {fault}")
    package = "triton-windows" if sys.platform == "win32" else "triton"
    advice = f"Install the {package} that matches PyTorch {torch.__version__}."
    return Finding("Triton", "limited", f"Triton cannot be imported ({fault}).", advice)


def _launch_fault(device: torch.device) -> str:
    """The timer's kernel is the smallest that labkit has. It is for NVIDIA cards only."""
    if devices.is_rocm():
        return ""
    try:
        from labkit.timing.gpu.clock_kernel import Stamps

        Stamps(device)
        devices.synchronize(device)
    except Exception as error:
        return one_line(error)
    return ""


def _compiler(has_triton: bool) -> Finding:
    """Triton builds C extensions for Python, with the first of these that it finds."""
    if has_triton:
        return Finding("C compiler", "ok", "Triton has built what it needs.")
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        text = f"Triton needs a C compiler, and {' or '.join(names)} is not on the PATH."
        return Finding("C compiler", "limited", text, "Install gcc, or name a compiler in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        text = f"{found} is there, but Triton also needs Python's header files."
        return Finding("C compiler", "limited", text, "Install them: on Debian, python3-dev.")
    return Finding("C compiler", "ok", f"{found}, with Python's header files.")


def _kernels(device: torch.device, allowed: str, has_triton: bool) -> Finding:
    dtype = devices.fast_dtype(device)
    kernels = devices.kernels(device, devices.DTYPES[dtype]) if has_triton else "torch"
    advice = "" if allowed == "auto" else f"Unset LABKIT_KERNELS, which is {allowed}."
    if kernels == "torch":
        text = "labkit runs on PyTorch's own kernels, at about half the speed of its Triton ones."
        return Finding("VAE speed", "limited", text, advice)
    which = "Triton kernels for Hopper" if kernels == "hopper" else "portable Triton kernels"
    text = f"labkit runs its {which}. They are fastest in half precision, such as {dtype}."
    return Finding("VAE speed", "limited" if advice else "ok", text, advice)


def _clock(device: torch.device, has_triton: bool) -> Finding:
    if has_triton and not devices.is_rocm():
        return Finding("Clock", "ok", "Each sample's clock rate is counted on the GPU itself.")
    library, package = ("amdsmi", "amdsmi") if devices.is_rocm() else ("NVML", "nvidia-ml-py")
    if math.isfinite(open_card(device).clock_mhz()):
        text = f"The clock rate is {library}'s average, which misses changes within a second."
        return Finding("Clock", "limited", text)
    text = f"{library} cannot read the clock rate, so a change in it during timing goes unnoticed."
    return Finding(
        "Clock", "limited", text, "" if installed_version(package) else f"Install {package}."
    )
