"""Images and animations, read with Pillow."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from labkit.cli.handlers.encode.frames import Frames, check_size
from labkit.errors import InputError, one_line

# Pillow does not read HEIC or JPEG XL. They are listed so that they fail, and are not passed over.
ENDINGS = (
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".jxl", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "JPEG2000", "PPM", "TGA")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # a JPEG's further pictures are previews or depth maps


@contextlib.contextmanager
def opened(file: BinaryIO) -> Iterator[Frames]:
    notes: list[str] = []
    with _explained(notes):
        Image.init()
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        check_size(*image.size)
        count = getattr(image, "n_frames", 1)
    # An APNG may begin with a still, for viewers that cannot play it.
    first = int(count > 1 and bool(image.info.get("default_image")))
    numbers = range(first, count if image.format in _ANIMATED else 1)
    frames = Frames((_array(image, number, notes) for number in numbers), len(numbers), notes=notes)
    if image.format == "TIFF" and count > 1:
        frames.notes.append(f"only the first of its {count} pages is encoded")
    with image:
        yield frames


def _array(image: Image.Image, number: int, notes: list[str]) -> np.ndarray:
    with _explained(notes):
        image.seek(number)
        check_size(*image.size)  # a GIF's later frames may be larger
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):  # Pillow's conversion would clip these at 255
            return _deep_grey(np.array(upright))
        return np.array(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def _deep_grey(values: np.ndarray) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(f"its values are not all from 0 to {white}")
    return np.repeat((values / white).astype(np.float32)[..., None], 3, 2)


@contextlib.contextmanager
def _explained(notes: list[str]) -> Iterator[None]:
    """Pillow's warnings are about the user's file, such as damaged EXIF, so they become notes."""
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            yield
        notes += (" ".join(str(w.message).split()) for w in warned if w.category is UserWarning)
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError("it is not an image in a format that labkit reads") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"it is too large ({one_line(error)})") from None
    except Exception as error:  # Pillow's plugins raise many kinds
        raise InputError(f"it is cut off or damaged ({one_line(error)})") from None
