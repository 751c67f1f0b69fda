"""PNG and MP4 files, which all appear at the end or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from labkit.errors import InputError, one_line
from labkit.processes import exiting_on_sigterm

# H.264 plays everywhere. Builds of FFmpeg without GPL code lack the first encoder.
_CODECS = {"libx264": {"crf": "17"}, "libopenh264": {"b": "20M"}, "mpeg4": {"b": "20M"}}
_BT709 = 1  # FFmpeg's number for its primaries, transfer and matrix alike
_CHANNELS = {".png": {1: "grey", 3: "RGB", 4: "RGBA"}, ".mp4": {1: "grey", 3: "RGB"}}


class Outputs:
    """Files under hidden names, until the context ends without an error."""

    def __init__(self, path: Path, *, is_many: bool, overwrites: bool) -> None:
        self._path, self._is_many, self._overwrites = path, is_many, overwrites
        self._tag = secrets.token_hex(4)
        self.paths: list[Path] = []

    def check(self, number: int = 1) -> Path:
        """Where that file will be."""
        path = self._path
        if self._is_many:
            path = path.with_stem(f"{path.stem}-{number:04}")
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder")
        if os.path.lexists(path) and not self._overwrites:
            raise InputError(f"{path} exists; give another name, or --force to replace it")
        return path

    def new(self) -> Path:
        self.paths.append(self.check(len(self.paths) + 1))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._partial(len(self.paths))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with exiting_on_sigterm():
            try:
                yield
                numbers = range(1, len(self.paths) + 1)
                for number in numbers:  # again, since a decode may take minutes
                    self.check(number)
                for number, path in zip(numbers, self.paths, strict=True):
                    self._partial(number).replace(path)
            except OSError as error:
                raise InputError(f"cannot write {self._path}: {error.strerror or error}") from None
            finally:
                for number in range(1, len(self.paths) + 1):
                    with contextlib.suppress(OSError):
                        self._partial(number).unlink()

    def _partial(self, number: int) -> Path:
        return self._path.with_name(f".labkit-{self._tag}-{number}.part")


def check_channels(ending: str, channels: int) -> None:
    if channels not in (held := _CHANNELS[ending]):
        kinds = " or ".join(f"{count} ({name})" for count, name in held.items())
        way = "write a .png" if channels in _CHANNELS[".png"] else "labkit.Decoder gives them all"
        raise InputError(f"this VAE gives {channels} channels, and {ending} holds {kinds}; {way}")


def write_png(path: Path, pixels: Any) -> None:
    """From bytes as [height, width, colours]."""
    from PIL import Image

    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path, "PNG")


def write_mp4(path: Path, frames: Iterable[Any], fps: float) -> None:
    """Each frame is encoded as it comes."""
    import av

    codec = next(name for name in _CODECS if name in av.codecs_available)
    try:
        # An absolute path, or FFmpeg would take "name:" at its start for a protocol.
        with av.open(os.path.abspath(path), "w", "mp4", {"movflags": "faststart"}) as container:
            stream: Any = None
            for pixels in frames:
                stream = stream or _stream(container, codec, fps, *pixels.shape[:2])
                colours = pixels[..., [0, 1, 2] if pixels.shape[2] == 3 else [0, 0, 0]]
                frame = av.VideoFrame.from_ndarray(colours, "rgb24")
                container.mux(
                    stream.encode(frame.reformat(format=stream.pix_fmt, dst_colorspace="ITU709"))
                )
            container.mux(stream.encode())
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise InputError(f"cannot encode the video: {one_line(error)}") from None


def _stream(container: Any, codec: str, fps: float, height: int, width: int) -> Any:
    stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), _CODECS[codec])
    stream.height, stream.width = height, width
    stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    # Untagged, players guess the matrix from the frame's size, and shift the colours.
    context = stream.codec_context
    context.colorspace = context.color_primaries = context.color_trc = _BT709
    return stream
