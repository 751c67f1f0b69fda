"""What the vendor's library says about a card. It only ever reads.

These libraries are optional, and containers and virtual machines often refuse single queries. So
whatever cannot be read is simply unknown.
"""

import contextlib
import functools
import math
from typing import Any

import torch

from labkit import devices

# NVML's clock event reasons. Idle, application clocks and sync boost are not throttling.
_NVML_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}


class Card:
    """A card about which nothing can be read."""

    def clock_mhz(self) -> float:
        return math.nan

    def throttle_reasons(self) -> tuple[str, ...]:
        return ()

    def driver(self) -> str | None:
        return None


class NvidiaCard(Card):
    def __init__(self, uuid: str) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def clock_mhz(self) -> float:
        with contextlib.suppress(self._nvml.NVMLError):
            return float(self._nvml.nvmlDeviceGetClockInfo(self._handle, self._nvml.NVML_CLOCK_SM))
        return math.nan

    def throttle_reasons(self) -> tuple[str, ...]:
        with contextlib.suppress(self._nvml.NVMLError):
            bits = self._nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            return tuple(reason for mask, reason in _NVML_THROTTLES.items() if bits & mask)
        return ()

    def driver(self) -> str | None:
        with contextlib.suppress(self._nvml.NVMLError):
            return str(self._nvml.nvmlSystemGetDriverVersion())
        return None


class AmdCard(Card):
    def __init__(self, pci_address: str) -> None:
        import amdsmi

        amdsmi.amdsmi_init()
        self._smi = amdsmi
        self._handle = amdsmi.amdsmi_get_processor_handle_from_bdf(pci_address)

    def clock_mhz(self) -> float:
        # The key has had both names, and its value can be "N/A".
        with contextlib.suppress(self._smi.AmdSmiException, TypeError, ValueError):
            info = self._smi.amdsmi_get_clock_info(self._handle, self._smi.AmdSmiClkType.GFX)
            return float(info.get("clk", info.get("cur_clk"))) or math.nan
        return math.nan

    def driver(self) -> str | None:
        with contextlib.suppress(self._smi.AmdSmiException, KeyError):
            return str(self._smi.amdsmi_get_gpu_driver_info(self._handle)["driver_version"])
        return None


@functools.cache
def open_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    # By address, not index: the libraries do not follow CUDA_VISIBLE_DEVICES.
    info: Any = torch.cuda.get_device_properties(device)
    try:
        if devices.is_rocm():
            return AmdCard(
                f"{info.pci_domain_id:04x}:{info.pci_bus_id:02x}:{info.pci_device_id:02x}.0"
            )
        return NvidiaCard(str(info.uuid))
    except Exception:  # each library has exceptions of its own, and may not be installed
        return Card()
