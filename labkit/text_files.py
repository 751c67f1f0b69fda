"""Users' text files: read however they were saved, and written whole or not at all."""

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from labkit import units
from labkit.errors import InputError, shortened

PathLike = str | os.PathLike[str]
KEYWORDS = {"true": True, "false": False, "none": None, "null": None}  # typed in any letter case

_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 2**20
_HEAD_BYTES = 2**16
_QUOTED_CHARS = 60


class Text(NamedTuple):
    stream: TextIO
    head: str  # its start, to tell formats apart by
    cut_off: bool  # whether it is gzipped, and ends before the archive does


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file is named by a path, not by {type(path).__name__}")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def reading(path: Path, max_bytes: int) -> Iterator[Text]:
    """As a stream, gzipped or not, in UTF-8 or UTF-16."""
    with opened(path) as file:
        yield _text(file, max_bytes)


@contextlib.contextmanager
def whole(path: Path, max_bytes: int) -> Iterator[bytes]:
    """All at once, gzipped or not."""
    with opened(path) as file:
        from_start, cut_off = _unpacked(file, max_bytes)
        if cut_off:
            raise InputError("the archive is cut off")
        yield from_start().read()


def decoded(content: bytes) -> str:
    """PowerShell's `>` writes UTF-16, and Excel's plain CSV is in the Windows code page."""
    from bs4 import UnicodeDammit  # here, since ComfyUI's nodes import this module without it

    encodings = [json.detect_encoding(content), "cp1252"]
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """An InputError raised inside gets the file's name put before it."""
    if not os.path.isfile(path):  # a pipe could not be measured first
        exists = os.path.exists(path)
        raise InputError(f"{path} is not a regular file" if exists else f"there is no file {path}")
    with _naming(path), open(path, "rb") as file:
        yield file


@contextlib.contextmanager
def reading_bytes(content: bytes, name: str, max_bytes: int) -> Iterator[Text]:
    """As `reading`, for what was uploaded or pasted."""
    with _naming(name):
        yield _text(io.BufferedReader(io.BytesIO(content)), max_bytes)


@contextlib.contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except (OSError, zlib.error, InputError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {source}: {reason}") from None


def typed(text: str) -> object:
    """As papermill's -p reads a value, except that "false" is not a true string."""
    if text.lower() in KEYWORDS:
        return KEYWORDS[text.lower()]
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def quoted(value: object) -> str:
    """A piece of a file, short enough for an error message."""
    return repr(shortened(str(value).strip(), _QUOTED_CHARS))


def check_writable(folder: Path) -> None:
    """It need not exist yet, and is not made."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {nearest}: it is not a folder that you may write in")


def write(path: Path, pieces: Iterable[str]) -> None:
    with replacing(path) as partial, open(partial, "w", encoding="utf-8", errors="replace") as file:
        file.writelines(pieces)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Whole or not at all, so that a full disk does not cost the file that was there."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _unpacked(
    file: io.BufferedReader, max_bytes: int
) -> tuple[Callable[[], io.BufferedReader], bool]:
    """What opens the content at its start, and whether an archive is cut off."""
    gzipped = file.peek().startswith(_GZIP_MAGIC)
    size_bytes, cut_off = file.seek(0, os.SEEK_END), False
    file.seek(0)
    if gzipped and size_bytes <= max_bytes:
        # The size in gzip's trailer may lie, and unpacking is quick beside parsing.
        unpacked, size_bytes = _Unpacked(file), 0
        while size_bytes <= max_bytes and (block := unpacked.read(_BLOCK_BYTES)):
            size_bytes += len(block)
        cut_off = unpacked.cut_off
    if size_bytes > max_bytes:
        limit = units.size(max_bytes).replace(".00", "").replace(".0 ", " ")
        when = " once unpacked" if gzipped else ""
        raise InputError(f"it is larger than the limit of {limit}{when}")

    def from_start() -> io.BufferedReader:
        file.seek(0)
        return io.BufferedReader(_Unpacked(file)) if gzipped else file

    return from_start, cut_off


def _text(file: io.BufferedReader, max_bytes: int) -> Text:
    from_start, cut_off = _unpacked(file, max_bytes)
    start = from_start().read(_HEAD_BYTES)
    encoding = json.detect_encoding(start)  # which needs only the first bytes of any text
    head = start.decode(encoding, "ignore")
    if "\0" in head.rstrip("\0"):
        raise InputError("it is not a text file")
    if not head.strip() and len(start) < _HEAD_BYTES:
        raise InputError("it is empty")
    # A byte that is not UTF-8 stays visible, and names that differ in it stay apart.
    return Text(io.TextIOWrapper(from_start(), encoding, "backslashreplace"), head, cut_off)


class _Unpacked(io.RawIOBase):
    """All that a gzip file holds, even if its writer was killed."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._gzip = gzip.GzipFile(fileobj=file, mode="rb")
        self.cut_off = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._gzip.readinto1(buffer)  # `read` would drop what came just before the cut
        except EOFError:
            self.cut_off = True
            return 0
