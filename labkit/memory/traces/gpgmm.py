"""GPGMM's captures: Chrome traces of a Direct3D 12 allocator's requests and objects."""

from collections.abc import Iterable
from typing import Any

from labkit.errors import InputError, one_line
from labkit.memory.planner import Buffer, peak_live_bytes
from labkit.memory.traces.trace import Trace, check_count, check_size
from labkit.profiles.formats.trace_events import Event

_REQUEST = "ResourceAllocator.CreateResource"  # log messages have this name too
_ALLOCATIONS = ("ResourceAllocation", "GPUMemoryAllocation")
_HEAPS = ("Heap", "GPUMemoryBlock")
_ALIGNMENT_BYTES = 2**16  # Direct3D's default
_BUFFER, _VOLUME = 1, 4  # values of Dimension
# Bytes per pixel, and the values of DXGI_FORMAT that have them.
_FORMATS = {
    16: range(1, 5),
    12: range(5, 9),
    8: range(9, 23),
    4: (*range(23, 48), 67, *range(87, 94)),
    2: (*range(48, 60), 85, 86, 115),
    1: range(60, 66),
}


class _Objects:
    """Lifetimes by place in the file. Ids are addresses, and get reused."""

    def __init__(self) -> None:
        self.lifetimes: list[list[int]] = []  # lower, upper or 0, size
        self.alive: dict[str, list[int]] = {}

    def create(self, key: str, place: int, size_bytes: int) -> None:
        self.destroy(key, place)
        self.alive[key] = [place, 0, size_bytes]
        self.lifetimes.append(self.alive[key])
        check_count(len(self.lifetimes))

    def destroy(self, key: str, place: int) -> None:
        if key in self.alive:
            self.alive.pop(key)[1] = place

    def buffers(self, end: int) -> list[Buffer]:
        return [Buffer(lower, upper or end, size) for lower, upper, size in self.lifetimes]


def read_gpgmm(events: Iterable[Event]) -> Trace:
    allocations, heaps, kinds = _Objects(), _Objects(), []
    request, place, unasked = None, 0, 0
    for place, event in enumerate(events, 1):
        phase, name, key = event.get("ph"), event.get("name"), str(event.get("id"))
        try:
            args = event.get("args") or {}
            if phase == "i" and name == _REQUEST and "resourceDescriptor" in args:
                kind = int(args.get("allocationDescriptor", {}).get("HeapType", 1))
                request = _size_bytes(args["resourceDescriptor"]), kind
            elif phase == "N" and name in _ALLOCATIONS:
                if request is None:
                    unasked += 1
                else:
                    allocations.create(key, place, request[0])
                    kinds.append(request[1])
                    request = None
            elif phase == "N" and name in _HEAPS:
                heaps.create(key, place, 0)
            elif phase == "O" and name in _HEAPS and key in heaps.alive:
                heaps.alive[key][2] = int(args["snapshot"].get("SizeInBytes", heaps.alive[key][2]))
            elif phase == "D" and name in _ALLOCATIONS + _HEAPS:
                (heaps if name in _HEAPS else allocations).destroy(key, place)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"event {place}: {one_line(error)}") from None
    warnings = [f"Allocations with no request are left out: {unasked}."] if unasked else []
    made = heaps.buffers(place + 1)
    recorded = (len(made), peak_live_bytes(made)) if made else None
    return Trace(allocations.buffers(place + 1), kinds, _ALIGNMENT_BYTES, warnings, recorded)


def _size_bytes(resource: dict[str, Any]) -> int:
    size_bytes = width = int(resource["Width"])
    if resource["Dimension"] != _BUFFER:
        pixel_bytes = next((n for n, of in _FORMATS.items() if resource["Format"] in of), None)
        if pixel_bytes is None:
            raise InputError(f"the size of a texture in format {resource['Format']} is not known")
        height, depth = int(resource["Height"]), int(resource.get("DepthOrArraySize", 1))
        whole_chain = max(width, height).bit_length()
        size_bytes = sum(
            max(width >> level, 1)
            * max(height >> level, 1)
            * (max(depth >> level, 1) if resource["Dimension"] == _VOLUME else depth)
            for level in range(
                min(int(resource.get("MipLevels", 1)) or whole_chain, whole_chain, 64)
            )
        )
        size_bytes *= pixel_bytes * int(resource.get("SampleDesc", {}).get("Count", 1))
    check_size(size_bytes)
    return size_bytes
