"""`profile.memory`: what PyTorch's allocator held over time, and at its peak."""

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit import units
from labkit.errors import InputError
from labkit.profiles import flame_page
from labkit.profiles.events import blocks
from labkit.profiles.events.recording import Recording

if TYPE_CHECKING:
    import pandas as pd

_MAX_DEVICES, _MAX_BLOCKS = 16, 200  # in a page
_BLOCK_COLUMNS = ["bytes", "op", "shapes", "module", "allocated_us", "freed_us"]


class Memory:
    """What PyTorch's allocator held over time, as `Profile.memory` returns it.

    As the last line of a notebook cell, it shows an interactive plot. On a CPU, PyTorch counts only
    what it allocates during the profile, so the weights and the inputs are left out.

    Attributes:
        devices: The names of the devices that allocated memory, with GPUs first.
        device: The name of the device that the figures describe. It is the first of `devices`,
            unless `on` chose another.
    """

    def __init__(
        self, title: str, source: Recording | dict[str, Any], device: str | None = None
    ) -> None:
        # `source` may be what `_data` gave, which is all that a store keeps of a large profile.
        self._title, self._source = title, source
        self._events = blocks.by_device(source) if isinstance(source, Recording) else {}
        self.devices = tuple(self._events if isinstance(source, Recording) else source["devices"])
        self.device = device or self.devices[0]

    def on(self, device: object) -> "Memory":
        """Return the same view for another device.

        Args:
            device: One of `devices`, as a string or a `torch.device`. "cuda" means the first GPU
                among them.

        Returns:
            A new `Memory`. This one is not changed.
        """
        for name in self.devices:
            if str(device) in (name, name.partition(":")[0]):
                return Memory(self._title, self._source, name)
        raise InputError(
            f"this profile has the memory of {' and '.join(self.devices)}, not of {device!r}"
        )

    @property
    def peak_bytes(self) -> int:
        """The most bytes that were allocated at once, including `before_bytes`."""
        return self._figures["peak_bytes"]

    @property
    def peak_us(self) -> float:
        """When the peak was first reached, in microseconds from the profile's first event."""
        return self._figures["peak_us"]

    @property
    def before_bytes(self) -> int:
        """The bytes that were already allocated when the profile began."""
        return self._figures["before_bytes"]

    @property
    def at_peak(self) -> "pd.DataFrame":
        """A DataFrame with a row for each block that was allocated at the peak, the largest first.

        The columns are `bytes`, `op` (the outermost op that allocated the block), that op's input
        `shapes`, its `module`, `allocated_us` and `freed_us`. A time is NaN if it lies outside the
        profile.
        """
        import pandas as pd  # here, since `labkit flame` can do without it

        table = pd.DataFrame(self._usage(self.device)["at_peak"], columns=_BLOCK_COLUMNS)
        return table.astype({"allocated_us": float, "freed_us": float})

    @property
    def over_time(self) -> "pd.DataFrame":
        """A DataFrame of the totals at the start, and after each allocation and each free.

        The columns are `time_us`, `allocated_bytes` and `reserved_bytes`, which is NaN on a CPU.
        """
        import pandas as pd

        usage = self._usage(self.device, max_blocks=0)
        return pd.DataFrame(
            {
                "time_us": np.cumsum(usage["steps_ns"], dtype=float) / 1000,
                "allocated_bytes": usage["allocated"],
                "reserved_bytes": usage["reserved"] or np.nan,
            }
        )

    def __repr__(self) -> str:
        return f"<Memory {self._title!r}: {self._summary()}>"

    def _repr_html_(self) -> str:
        view = flame_page.OverTime(memory=self._data(flame_page.MAX_BOXES))
        return flame_page.embedded_alone(self._title, view)

    def _summary(self) -> str:
        return f"the peak on {self.device} is {units.size(self.peak_bytes)}"

    @functools.cached_property
    def _figures(self) -> dict[str, Any]:
        return self._usage(self.device, max_points=0, max_blocks=0)

    def _usage(
        self, device: str, max_points: int = sys.maxsize, max_blocks: int = sys.maxsize
    ) -> dict[str, Any]:
        if isinstance(self._source, Recording):
            return blocks.usage(self._source, self._events[device], max_points, max_blocks)
        return self._source["devices"][device]

    def _data(self, max_boxes: int) -> dict[str, Any]:
        """What a page draws. Stores hold it too, so it may only ever gain keys."""
        shown = list(dict.fromkeys([self.device, *self.devices]))[:_MAX_DEVICES]
        max_points = max_boxes // 4 // len(shown)  # a point's numbers are longer than a box's
        notes = [] if isinstance(self._source, Recording) else self._source["notes"]
        if len(shown) < len(self.devices):
            notes = [f"Only {len(shown)} of {len(self.devices):,} devices are shown."]
        usages = {device: self._usage(device, max_points, _MAX_BLOCKS) for device in shown}
        return {"devices": usages, "notes": notes}
