"""Videos, read with PyAV a frame at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from labkit.cli.handlers.encode.frames import Frames, check_size
from labkit.errors import InputError

ENDINGS = (
    ".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m",
)  # fmt: skip
# Not playlists, which would make FFmpeg open other files or addresses.
_CONTAINERS = "mov,matroska,avi,flv,mpeg,mpegts,mpegvideo,mxf,ogg,asf,yuv4mpegpipe,gif"
_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_DURATION_SLACK_S = 1.0  # some containers only estimate theirs
_ASPECT_SLACK = 0.01  # rounding a resized frame's sides leaves this much
_DAMAGED = "it is cut off or damaged"


@contextlib.contextmanager
def opened(file: BinaryIO) -> Iterator[Frames]:
    try:
        container = av.open(
            file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError):
        raise InputError("it is not a video that labkit reads, or it is cut off") from None
    with container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError("it holds no video that FFmpeg decodes")
        check_size(stream.width, stream.height)
        stream.thread_type = "AUTO"
        fps = float(stream.average_rate or stream.guessed_rate or 0) or None
        frames = Frames(_arrays(container, stream, fps), stream.frames or None, fps)
        if (shape := stream.sample_aspect_ratio) and abs(shape - 1) > _ASPECT_SLACK:
            frames.notes.append(f"its pixels are not square ({shape}), and are not resampled")
        if stream.codec_context.color_trc in _HDR_TRANSFERS:
            frames.notes.append("it is HDR, and is not tone-mapped")
        yield frames


def _arrays(container: Any, stream: Any, fps: float | None) -> Iterator[np.ndarray]:
    """FFmpeg would paint over damage, and end early without a word."""
    end_s = 0.0
    try:
        for packet in container.demux():  # of every stream, since the sound may be the longest
            if packet.pts is not None:
                end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                if packet.is_corrupt or frame.is_corrupt:
                    raise InputError(f"{_DAMAGED} near {end_s:.1f} s")
                yield _upright(_colours(frame), frame)
    except av.FFmpegError as error:
        raise InputError(f"{_DAMAGED} near {end_s:.1f} s ({error.strerror})") from None
    duration_s = (container.duration or 0) / av.time_base
    last_frame_s = 1 / fps if fps else 0  # which not every container gives
    if end_s and duration_s > end_s + last_frame_s + _DURATION_SLACK_S:
        raise InputError(f"it is cut off at {end_s:.1f} s of {duration_s:.1f} s")


def _colours(frame: Any) -> np.ndarray:
    check_size(frame.width, frame.height)
    parts = frame.format.components
    has_alpha = any(part.is_alpha for part in parts)
    layouts = ("rgb48le", "rgba64le") if parts[0].bits > 8 else ("rgb24", "rgba")
    return frame.to_ndarray(format=layouts[has_alpha], src_color_range=frame.color_range)


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Phones store a frame as the sensor saw it, with a matrix that turns or mirrors it."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    (across, turn_x, _), (turn_y, down, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3)
    if abs(turn_x) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), turn_y, turn_x
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
