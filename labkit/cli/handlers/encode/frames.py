"""What the readers of images and videos give."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from labkit.errors import InputError

MAX_PIXELS = 2**26  # 8192×8192, which is 0.75 GiB in fp32


@dataclass
class Frames:
    """Upright arrays of [height, width, 3 or 4]: unsigned integers, or floats from 0 to 1."""

    arrays: Iterator[Any]  # each is read when it is asked for
    count: int | None = None  # if the file says so
    fps: float | None = None
    notes: list[str] = field(default_factory=list)  # for the user


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width}x{height} is more than the limit of {MAX_PIXELS:,} pixels")
